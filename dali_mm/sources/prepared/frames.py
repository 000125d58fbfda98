"""Posed frames as records of one length, so that a few of a scene's thousands are read without the rest."""

import json
import os
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob, DepthCoding, DepthRef, Extent, ImageRef
from dali_mm.core.sample import Frame
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.matrices import LARGEST_IN_POSE
from dali_mm.sources.posed import is_depth_scale, scaled

_FIELDS = [
    ("pose", "<f8", 16),
    ("cameras", "<f8", 12),  # fx, fy, cx and cy of the planning, colour and depth cameras
    ("depth_scale", "<f8"),
    ("sizes", "<u4", 10),  # Width and height of those cameras, then of the colour and the depth file
    ("extents", "<u8", 6),  # Start, length and CRC-32 of those files
    ("witness", "<u4", 3),  # With a side of 0 for none
    ("setup", "<u4"),
]


def frames_record(frames: Sequence[Frame | DataError], poses: Floats) -> tuple[dict[str, Any], bytes]:
    """What the frames share, and their table. Their blobs have extents, and their depth no masks."""
    good = {place: frame for place, frame in enumerate(frames) if isinstance(frame, Frame)}
    paths = {p: [one.blob.name for one in (f.colour, f.depth or f.colour)] for p, f in good.items()}
    stem = os.path.commonprefix([path for pair in paths.values() for path in pair])  # noqa: RUF071
    names = {p: json.dumps([good[p].name, *(one[len(stem) :] for one in pair)]) for p, pair in paths.items()}
    width = max(map(len, names.values()), default=1)
    table, setups = np.zeros(len(frames), [*_FIELDS, ("names", f"S{width}")]), dict[str, int]()
    table["pose"] = poses.reshape(-1, 16)
    for place, frame in good.items():
        cameras, depth = (frame.camera, frame.colour_camera, frame.depth_camera), frame.depth
        files = frame.colour, depth or frame.colour
        table[place] = (
            frame.pose,
            [value for one in cameras for value in (one.fx, one.fy, one.cx, one.cy)],
            depth.coding.scale if depth else 0,
            [side for one in (*cameras, *files) for side in one.size],
            [number for one in files if one.blob.extent for number in one.blob.extent[1:]],
            (depth and depth.witness) or 0,
            setups.setdefault(json.dumps(_setup(frame)), len(setups)),
            names[place],
        )
    errors = {p: (one.reason, str(one)) for p, one in enumerate(frames) if isinstance(one, DataError)}
    shared = {"stem": stem, "width": width, "setups": [*map(json.loads, setups)], "errors": errors}
    return shared, table.tobytes()


def _setup(frame: Frame) -> list[Any]:
    depth = frame.depth
    coding = depth and (depth.coding.invalid, depth.coding.far, depth.coding.percentile, depth.coding.form)
    return [frame.colour.upright, astuple(frame.convention), coding, bool(depth and depth.rays)]


class PreparedFrames:
    def __init__(self, tar: str, shared: dict[str, Any], table: NDArray[np.uint8]) -> None:
        self._tar, self._stem = tar, str(shared["stem"])
        self._table = table.view([*_FIELDS, ("names", f"S{int(shared['width'])}")])
        self._setups = [_read_setup(*setup) for setup in shared["setups"]]
        self._errors = {int(p): (str(text), Reason(why)) for p, (why, text) in shared["errors"].items()}
        if not (len(self) and (abs(self._table["pose"]) < LARGEST_IN_POSE).all()):
            raise ValueError("it has no frames, or a pose that is not finite")

    @property
    def poses(self) -> Floats:
        return self._table["pose"].reshape(-1, 4, 4)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, place: int) -> Frame:
        if place in self._errors:
            raise DataError(*self._errors[place])
        record = self._table[place].item()
        try:
            return self._frame(*record)
        except (ValueError, TypeError, IndexError) as error:
            raise DataError(f"{self._tar}: its index is damaged: {error}", Reason.BAD_FILE) from None

    def _frame(self, pose: Any, k: Any, scale: float, *rest: Any) -> Frame:
        (sides, extents, witness), (setup, names) = (one.tolist() for one in rest[:3]), rest[3:]
        upright, convention, coding, has_rays = self._setups[setup]
        name, colour_name, depth_name = json.loads(names)
        k, sizes = k.tolist(), [*map(Size, sides[::2], sides[1::2])]
        if not (all(sides) and all(-1e9 <= value <= 1e9 for value in k) and min(k[::4] + k[1::4]) > 0):
            raise ValueError("a camera is absurd")
        if coding is not None and not is_depth_scale(scale):
            raise ValueError("a scale of depth is absurd")
        camera, colour_camera, depth_camera = map(Camera, k[::4], k[1::4], k[2::4], k[3::4], sizes)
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
                witness=tuple(witness) if witness[2] else None,
            )
        return Frame(
            name, colour, depth, camera, colour_camera, depth_camera, tuple(pose.tolist()), convention
        )


def _read_setup(
    upright: bool, stated: list[Any], coding: list[Any] | None, has_rays: bool
) -> tuple[bool, Convention, DepthCoding | None, bool]:
    values: list[Any] = [tuple(value) if isinstance(value, list) else value for value in stated]
    convention = Convention(*values)
    if convention.intrinsics_size:
        convention = replace(convention, intrinsics_size=Size(*convention.intrinsics_size))
    if coding is None:
        return bool(upright), convention, None, False
    invalid, far, percentile, form = coding
    found = DepthCoding(convention.depth_scale, tuple(map(float, invalid)), float(far), percentile, form)
    return bool(upright), convention, found, has_rays
