"""The list of a scene's frames, with poses and intrinsics still in the convention of its files."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.notice import Notice
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.lens import Lens
from dali_mm.recipe.rasters import RasterKind
from dali_mm.sources.scenes.files.file_reader import CachedFile
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_pose
from dali_mm.sources.scenes.files.scene_video import SceneVideo
from dali_mm.util.limits import Limit

_Key = TypeVar("_Key")

UNKNOWN_SIZE = Size(0, 0)
"""The size given to a camera whose file does not say which image size it describes."""

_LAST_NUMBER = re.compile(r"([0-9]{1,18})[^0-9]*$")


class RasterFile(NamedTuple):
    """The file of a frame's raster, such as ``RasterFile("object", "masks/0.png", "mask")``."""

    name: str
    path: str
    kind: RasterKind


class Entry(NamedTuple):
    """The files, pose and camera of one frame. Paths are relative to the scene's folder."""

    colour: str
    depth: str | None
    pose: Floats
    camera: Camera | None = None
    depth_scale: float = 1.0
    """A factor by which the scene's depth scale is multiplied for this frame."""
    masks: tuple[str, ...] = ()
    """The masks of the depth map, in the order of the layout's ``mask_rules``. An empty path means none."""
    distortion: float = 0.0
    rasters: tuple[RasterFile, ...] = ()
    turn: int = 0
    """The number of anticlockwise quarter turns that make the frame upright."""
    lens: Lens | None = None
    cached: CachedFile | None = None
    """The file of the pose or the camera, if a ``FileReader`` took its numbers from the cache."""
    colour_camera: Camera | None = None
    """The camera of the colour image, if each frame has one that differs from ``camera``."""


@dataclass(frozen=True, slots=True)
class Listing:
    """A scene's usable frames in order, stored as arrays to save memory."""

    numbers: NDArray[np.int64]
    colours: NDArray[np.bytes_]
    depths: NDArray[np.bytes_]
    """The path of each frame's depth map, or an empty string for a frame without depth."""
    masks: NDArray[np.bytes_]
    """The paths of the depth masks as [frames, masks], padded with empty strings."""
    poses: NDArray[np.floating]
    """The poses as the files store them, as [frames, 4, 4]."""
    cameras: Floats
    """Rows of fx, fy, cx, cy, width and height. There is one row for each frame, one row for all frames, or
    no row."""
    depth_scales: NDArray[np.float32]
    distortion: float
    left_out: dict[int, tuple[Reason, str]]
    """The reason and the message for each unusable frame, by frame number."""
    rasters: dict[tuple[str, RasterKind], NDArray[np.bytes_]]
    """For each raster's name and kind, its path in each frame, or an empty string."""
    turns: NDArray[np.uint8]
    lenses: tuple[Lens | None, ...]
    cached_paths: NDArray[np.bytes_]
    """The path of each frame's ``CachedFile``, or an empty string."""
    cached_versions: NDArray[np.int64]
    notices: tuple[Notice, ...] = ()
    colour_cameras: tuple[Camera, ...] = ()
    """The colour camera of each frame, or nothing."""
    video: SceneVideo | None = None
    """The video that holds the colour of all frames, if there is one."""

    def camera(self, index: int) -> Camera:
        """Returns the camera of the frame at ``index``."""
        fx, fy, cx, cy, width, height = self.cameras[index if len(self.cameras) > 1 else 0].tolist()
        return Camera(fx, fy, cx, cy, Size(int(width), int(height)))

    def cached(self, index: int) -> CachedFile | None:
        """Returns the file whose cached numbers gave the frame at ``index`` its pose or camera, if any."""
        path = os.fsdecode(self.cached_paths[index])
        return CachedFile(path, int(self.cached_versions[index])) if path else None


def build_listing(
    frames: Iterable[tuple[int, _Key]], read: Callable[[_Key], Entry], notices: Iterable[Notice] = ()
) -> Listing:
    """Builds a listing from pairs of a frame number and a key, by calling ``read`` with each key.

    A frame for which ``read`` raises ``DataError`` is recorded in ``left_out``.
    """
    entries, left_out = {}, {}
    for count, (number, key) in enumerate(frames, 1):
        Limit.FRAMES.check(count, "the scene", "frames or more")
        try:
            entries[number] = read(key)
        except DataError as error:
            left_out[number] = (error.reason, str(error))
    for number in _of_other_handedness(entries):
        message = f"{entries.pop(number).colour}: its pose is a mirror image of the scene's other poses"
        left_out[number] = (Reason.BAD_FILE, message)
    kept = [entries[number] for number in sorted(entries)]
    cameras = [entry.camera for entry in kept if entry.camera]
    intrinsics = [(camera.fx, camera.fy, camera.cx, camera.cy, *camera.size) for camera in cameras]
    if len(set(intrinsics)) == 1:
        intrinsics = intrinsics[:1]
    max_masks = max((len(entry.masks) for entry in kept), default=0)
    padded_masks = (entry.masks + ("",) * (max_masks - len(entry.masks)) for entry in kept)
    poses = np.array([entry.pose.ravel() for entry in kept]).reshape(-1, 4, 4)
    shared_lenses: dict[Lens | None, Lens | None] = {}
    return Listing(
        numbers=np.array(sorted(entries), np.int64),
        colours=_names(entry.colour for entry in kept),
        depths=_names(entry.depth or "" for entry in kept),
        masks=_names(path for masks in padded_masks for path in masks).reshape(len(kept), max_masks),
        # Georeferenced scenes lie far from their origin, where float32 would move a camera by metres.
        poses=poses.astype(np.float32) if np.all(abs(poses) < 1000) else poses,
        cameras=np.array(intrinsics, np.float64).reshape(-1, 6),
        depth_scales=np.array([entry.depth_scale for entry in kept], np.float32),
        distortion=max((entry.distortion for entry in kept), default=0.0),
        left_out=left_out,
        rasters=_raster_columns(kept),
        turns=np.array([entry.turn % 4 for entry in kept], np.uint8),
        lenses=tuple(shared_lenses.setdefault(entry.lens, entry.lens) for entry in kept),
        cached_paths=_names(entry.cached.path if entry.cached else "" for entry in kept),
        cached_versions=np.array([entry.cached.version if entry.cached else 0 for entry in kept], np.int64),
        notices=tuple(notices),
        colour_cameras=tuple(entry.colour_camera for entry in kept if entry.colour_camera),
    )


def frame_numbers(names: Sequence[str]) -> list[int]:
    """Returns a frame number for each file name.

    It is the last number in the name, ignoring the suffix, if every name has one and they strictly increase.
    Otherwise the names are numbered from 0.
    """
    matches = [_LAST_NUMBER.search(re.sub(r"\.[A-Za-z]\w*$", "", name)) for name in names]
    numbers = [int(match[1]) for match in matches if match]
    if len(numbers) == len(names) and numbers == sorted(set(numbers)):
        return numbers
    return list(range(len(names)))


def files_of(folder: Folder, key: object, **kinds: Mapping[Any, str]) -> list[str]:
    """Returns a frame's file of each kind. Raises ``DataError`` if one of them is missing.

    Each keyword argument maps the keys of frames to their files of that kind.
    """
    present = [files[key] for files in kinds.values() if key in files]
    if len(present) < len(kinds):
        missing = " or ".join(kind for kind, files in kinds.items() if key not in files)
        raise DataError(f"{folder.path / present[0]}: frame {key} has no {missing} file", Reason.MISSING_FILE)
    return present


def pose_and_camera(pose: object, intrinsics: object, name: str) -> Floats:
    """Checks a pose and intrinsics, and returns them as 20 numbers for a ``FileReader``.

    The numbers are the 16 of the pose, then fx, fy, cx and cy.
    """
    camera = checked_camera(intrinsics, UNKNOWN_SIZE, name)
    return np.array([*checked_pose(pose, name).flat, camera.fx, camera.fy, camera.cx, camera.cy])


def camera_of(numbers: Floats) -> Camera:
    """Returns the camera in the numbers that ``pose_and_camera`` gave."""
    fx, fy, cx, cy = numbers[16:20].tolist()
    return Camera(fx, fy, cx, cy, UNKNOWN_SIZE)


def _of_other_handedness(entries: Mapping[int, Entry]) -> list[int]:
    """Returns the numbers of the frames whose worlds are mirrored against that of most frames."""
    poses = np.array([entry.pose.ravel() for entry in entries.values()]).reshape(-1, 4, 4)
    is_reflection = np.linalg.det(poses[:, :3, :3]) < 0
    is_usual = 2 * np.count_nonzero(is_reflection) > len(entries)
    return list(compress(entries, is_reflection != is_usual))


def _raster_columns(entries: Sequence[Entry]) -> dict[tuple[str, RasterKind], NDArray[np.bytes_]]:
    columns: defaultdict[tuple[str, RasterKind], list[str]] = defaultdict(lambda: [""] * len(entries))
    for index, entry in enumerate(entries):
        for raster in entry.rasters:
            columns[raster.name, raster.kind][index] = raster.path
    return {key: _names(paths) for key, paths in columns.items()}


def _names(paths: Iterable[str]) -> NDArray[np.bytes_]:
    return np.array([os.fsencode(path) for path in paths], np.bytes_)
