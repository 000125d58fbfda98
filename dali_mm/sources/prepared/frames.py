"""Stores posed frames as fixed-length records.

A few frames of a scene can then be read without parsing its thousands of others.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.media import Blob, Extent, ImageRef
from dali_mm.core.raster import RasterRef
from dali_mm.core.scene import Frame, FrameLabel
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.conventions import Convention, axes_matrix
from dali_mm.geometry.lens import Lens
from dali_mm.geometry.turns import QuarterTurn
from dali_mm.sources.scenes.files.matrices import LARGEST_IN_POSE
from dali_mm.sources.scenes.posed import is_depth_scale, scaled

_FIELDS = [
    ("pose", "<f8", 16),
    ("cameras", "<f8", 12),  # fx, fy, cx and cy of the planning, colour and depth cameras
    ("depth_scale", "<f8"),
    ("sizes", "<u4", 10),  # Width and height of those cameras, then of the colour and the depth file
    ("extents", "<u8", 6),  # Start, length and CRC-32 of those files
    ("witness", "<u4", 3),  # Top, left and side of a square of valid depth. A side of 0 means none.
    ("setup", "<u4"),
]
_VERSION_1_CONVENTION = (
    "pose_direction",
    "axes",
    "pose_scale",
    "pixel_centre",
    "intrinsics_size",
    "depth_scale",
    "depth_kind",
    "focal_signs",
)
_VERSION_1_CODING = ("invalid", "far", "percentile", "form")


def frames_record(frames: Sequence[Frame | DataError], poses: Floats) -> tuple[dict[str, Any], bytes]:
    """Returns the JSON values that the frames share, and the bytes of a table with one record per frame.

    The blobs of the frames must have extents, and their depth must have no masks.
    """
    usable = {index: frame for index, frame in enumerate(frames) if isinstance(frame, Frame)}
    paths = {
        index: [ref.blob.name for ref in (frame.colour, frame.depth or frame.colour)]
        for index, frame in usable.items()
    }
    stem = os.path.commonprefix([path for pair in paths.values() for path in pair])  # noqa: RUF071
    names = {
        index: json.dumps(
            [usable[index].name, *(path[len(stem) :] for path in pair), *_extras(usable[index], stem)]
        )
        for index, pair in paths.items()
    }
    width = max(map(len, names.values()), default=1)
    table = np.zeros(len(frames), [*_FIELDS, ("names", f"S{width}")])
    setups: dict[str, int] = {}
    table["pose"] = poses.reshape(-1, 16)
    for index, frame in usable.items():
        cameras = (frame.camera, frame.colour_camera, frame.depth_camera)
        depth = frame.depth
        files = frame.colour, depth or frame.colour
        table[index] = (
            frame.pose,
            [value for camera in cameras for value in (camera.fx, camera.fy, camera.cx, camera.cy)],
            depth.coding.scale if depth else 0,
            [side for camera_or_file in (*cameras, *files) for side in camera_or_file.size],
            [number for ref in files if ref.blob.extent for number in ref.blob.extent[1:]],
            depth.valid_square if depth and depth.valid_square else 0,
            setups.setdefault(json.dumps(_setup(frame)), len(setups)),
            names[index],
        )
    errors = {
        index: (error.reason, str(error))
        for index, error in enumerate(frames)
        if isinstance(error, DataError)
    }
    shared = {"stem": stem, "width": width, "setups": [*map(json.loads, setups)], "errors": errors}
    return shared, table.tobytes()


def _setup(frame: Frame) -> list[Any]:
    """Returns the settings of a frame that many frames share, and that are therefore stored only once."""
    depth = frame.depth
    coding = depth and {key: value for key, value in asdict(depth.coding).items() if key != "scale"}
    return [frame.colour.upright, asdict(frame.convention), coding, bool(depth and depth.rays)]


def _extras(frame: Frame, stem: str) -> list[Any]:
    """Returns the JSON values of a frame's turn, lens and rasters, or none if it has none of them."""
    if not (frame.turn or frame.lens or frame.rasters):
        return []
    lens = frame.lens and {name: value for name, value in asdict(frame.lens).items() if value}
    rasters = []
    for raster in frame.rasters:
        assert raster.blob.extent is not None
        shared = len(os.path.commonprefix([stem, raster.blob.name]))  # noqa: RUF071
        rasters.append([raster.name, raster.axes, shared, raster.blob.name[shared:], *raster.blob.extent[1:]])
    return [frame.turn, lens, rasters]


class PreparedFrames:
    """The frames of a prepared scene, each built from its record on demand."""

    def __init__(self, tar: str, shared: dict[str, Any], table: NDArray[np.uint8]) -> None:
        self._tar, self._stem = tar, str(shared["stem"])
        self._table = table.view([*_FIELDS, ("names", f"S{int(shared['width'])}")])
        self._setups = [_read_setup(*setup) for setup in shared["setups"]]
        self._errors = {
            int(index): (str(message), Reason(reason))
            for index, (reason, message) in shared["errors"].items()
        }
        if not (len(self) and (abs(self._table["pose"]) < LARGEST_IN_POSE).all()):
            raise ValueError("it has no frames, or a pose that is not finite")

    @property
    def poses(self) -> Floats:
        """The camera-to-world matrices of all frames, with shape [frames, 4, 4]."""
        return self._table["pose"].reshape(-1, 4, 4)

    def label(self, index: int) -> FrameLabel:
        """Returns a frame's number and colour path. An unusable frame has neither, so nothing names it."""
        try:
            name, colour_name, *_ = json.loads(self._table["names"][index])
            return FrameLabel(int(name.rpartition("/")[2]), self._stem + colour_name)
        except (ValueError, TypeError, AttributeError):
            return FrameLabel(-1, "")

    def __len__(self) -> int:
        """Returns the number of frames, including the damaged ones."""
        return len(self._table)

    def __getitem__(self, index: int) -> Frame:
        """Returns a frame, or raises ``DataError`` if it was unusable or its record is damaged."""
        if index in self._errors:
            raise DataError(*self._errors[index])
        record = self._table[index].item()
        try:
            return self._frame(*record)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise DataError(f"{self._tar}: its index is damaged: {error}", Reason.BAD_FILE) from None

    def _frame(self, pose: Any, intrinsics: Any, scale: float, *rest: Any) -> Frame:
        sides, extents, witness = (array.tolist() for array in rest[:3])
        setup, names = rest[3:]
        upright, convention, coding, has_rays = self._setups[setup]
        name, colour_name, depth_name, *extras = json.loads(names)
        intrinsics = intrinsics.tolist()
        sizes = [*map(Size, sides[::2], sides[1::2])]
        if not (
            all(sides)
            and all(-1e9 <= value <= 1e9 for value in intrinsics)
            and min(intrinsics[::4] + intrinsics[1::4]) > 0
        ):
            raise ValueError("a camera has an invalid size or invalid intrinsics")
        if coding is not None and not is_depth_scale(scale):
            raise ValueError("a depth scale is out of range")
        camera, colour_camera, depth_camera = map(
            Camera, intrinsics[::4], intrinsics[1::4], intrinsics[2::4], intrinsics[3::4], sizes
        )
        colour = ImageRef(
            Blob(self._stem + colour_name, None, Extent(self._tar, *extents[:3])), sizes[3], upright
        )
        depth = None
        if coding is not None:
            depth = DepthRef(
                Blob(self._stem + depth_name, None, Extent(self._tar, *extents[3:])),
                sizes[4],
                scaled(coding, scale),
                rays=depth_camera if has_rays else None,
                valid_square=tuple(witness) if witness[2] else None,
            )
        frame = Frame(
            name, colour, depth, camera, colour_camera, depth_camera, tuple(pose.tolist()), convention
        )
        return self._with_extras(frame, *extras) if extras else frame

    def _with_extras(self, frame: Frame, turn: int, terms: Any, raster_entries: list[Any]) -> Frame:
        rasters = []
        for name, axes, shared, path, *extent in raster_entries:
            axes_matrix(axes)
            blob = Blob(self._stem[:shared] + path, None, Extent(self._tar, *map(int, extent)))
            rasters.append(RasterRef(str(name), blob, axes))
        lens = None
        if terms is not None:
            model = terms.pop("model")
            lens = Lens.from_terms(terms, self._tar, model)
        return replace(frame, rasters=tuple(rasters), turn=QuarterTurn(turn), lens=lens)


def _read_setup(
    upright: bool, stored_convention: Any, coding: Any, has_rays: bool
) -> tuple[bool, Convention, DepthCoding | None, bool]:
    convention = Convention(**_by_name(stored_convention, _VERSION_1_CONVENTION))
    if convention.intrinsics_size:
        convention = replace(convention, intrinsics_size=Size(*convention.intrinsics_size))
    if coding is None:
        return bool(upright), convention, None, False
    depth_coding = DepthCoding(convention.depth_scale, **_by_name(coding, _VERSION_1_CODING))
    invalid, far = tuple(map(float, depth_coding.invalid)), float(depth_coding.far)
    return bool(upright), convention, replace(depth_coding, invalid=invalid, far=far), has_rays


def _by_name(stored: Any, version_1_names: Sequence[str]) -> dict[str, Any]:
    """Returns stored fields by name, with tuples in place of lists. Version 1 lists only their values."""
    pairs = stored.items() if isinstance(stored, dict) else zip(version_1_names, stored, strict=True)
    return {name: tuple(value) if isinstance(value, list) else value for name, value in pairs}
