"""The frames of a scene as its files state them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.sources.matrices import checked_camera, checked_pose
from dali_mm.sources.scenes.folder import Folder
from dali_mm.storage.cache import cached_array, file_stamp
from dali_mm.util.limits import Limit

_Key = TypeVar("_Key")

UNSTATED = Size(0, 0)
"""The size of a camera whose file does not say which it describes."""

_CACHE_FROM_FILES = 200
_LAST_NUMBER = re.compile(r"([0-9]{1,18})[^0-9]*$")


class Entry(NamedTuple):
    """One frame. Paths start at the scene's folder."""

    colour: str
    depth: str | None
    pose: Floats
    camera: Camera | None = None
    depth_scale: float = 1.0
    """Multiplies the scene's."""
    masks: tuple[str, ...] = ()
    distortion: float = 0.0


@dataclass(frozen=True, slots=True)
class Listing:
    """A scene's whole frames in order, and by frame number why others are not. Arrays, to stay small."""

    numbers: NDArray[np.int64]
    colours: NDArray[np.bytes_]
    depths: NDArray[np.bytes_]
    """Empty for a frame without."""
    masks: NDArray[np.bytes_]
    """[frames, masks], likewise."""
    poses: NDArray[np.floating]
    """[frames, 4, 4]"""
    cameras: Floats
    """fx, fy, cx, cy, width and height: a row for each frame, one for all, or none."""
    depth_scales: NDArray[np.float32]
    distortion: float
    left_out: dict[int, tuple[Reason, str]]

    def camera(self, index: int) -> Camera:
        fx, fy, cx, cy, width, height = self.cameras[index if len(self.cameras) > 1 else 0].tolist()
        return Camera(fx, fy, cx, cy, Size(int(width), int(height)))


def gather(frames: Iterable[tuple[int, _Key]], read: Callable[[_Key], Entry]) -> Listing:
    """From each frame's number and key. One that ``read`` refuses is left out."""
    entries, left_out = {}, {}
    for count, (number, key) in enumerate(frames, 1):
        Limit.FRAMES.check(count, "the scene", "frames or more")
        try:
            entries[number] = read(key)
        except DataError as error:
            left_out[number] = (error.reason, str(error))
    kept = [entries[number] for number in sorted(entries)]
    cameras = [(c.fx, c.fy, c.cx, c.cy, *c.size) for entry in kept if (c := entry.camera)]
    masks = max((len(entry.masks) for entry in kept), default=0)
    poses = np.array([entry.pose.ravel() for entry in kept]).reshape(-1, 4, 4)
    return Listing(
        numbers=np.array(sorted(entries), np.int64),
        colours=_names(entry.colour for entry in kept),
        depths=_names(entry.depth or "" for entry in kept),
        masks=_names(n for e in kept for n in (*e.masks, *[""] * masks)[:masks]).reshape(len(kept), masks),
        # Georeferenced scenes lie far from their origin, where float32 would move a camera by metres.
        poses=poses.astype(np.float32) if np.all(abs(poses) < 1000) else poses,
        cameras=np.array(cameras[:1] if len(set(cameras)) == 1 else cameras, np.float64).reshape(-1, 6),
        depth_scales=np.array([entry.depth_scale for entry in kept], np.float32),
        distortion=max((entry.distortion for entry in kept), default=0.0),
        left_out=left_out,
    )


def numbered_names(names: Sequence[str]) -> list[int]:
    """The last number in each name, without its suffix, if those rise. Else each one's place."""
    found = [_LAST_NUMBER.search(re.sub(r"\.[A-Za-z]\w*$", "", name)) for name in names]
    numbers = [int(one[1]) for one in found if one]
    return (
        numbers if len(numbers) == len(names) and numbers == sorted(set(numbers)) else list(range(len(names)))
    )


def files_of(folder: Folder, key: object, **kinds: Mapping[Any, str]) -> list[str]:
    """A frame's file of each kind."""
    present = [found[key] for found in kinds.values() if key in found]
    if len(present) < len(kinds):
        lacking = " or ".join(kind for kind, found in kinds.items() if key not in found)
        raise DataError(f"{folder.path / present[0]}: frame {key} has no {lacking} file", Reason.MISSING_FILE)
    return present


def file_reader(
    folder: Folder, paths: Iterable[str], read: Callable[[str], Floats], length: int
) -> Callable[[str], Floats]:
    """``read``, which gives ``length`` numbers for one of ``paths``, with a large scene's kept on disk."""
    full = {path: os.path.join(folder.path, path) for path in paths}
    if len(full) < _CACHE_FROM_FILES:
        return lambda path: read(full[path]).ravel()

    def build() -> Iterator[Floats]:
        for file in full.values():
            row = np.full(length, np.nan)
            with suppress(DataError):
                row = read(file)
            yield row

    stamp = [(path, file_stamp(file)) for path, file in full.items()]
    owner = f"{folder.path}: {length} numbers a file"
    rows = dict(
        zip(full, np.array(cached_array(owner, stamp, np.float64, build)).reshape(-1, length), strict=True)
    )
    # The index does not say why a file is bad, so those few are read again.
    return lambda path: rows[path] if rows[path][0] == rows[path][0] else read(full[path]).ravel()


def pose_and_camera(pose: object, k: object, name: str) -> Floats:
    """Checked, as 20 numbers for a ``file_reader``."""
    camera = checked_camera(k, UNSTATED, name)
    return np.array([*checked_pose(pose, name).flat, camera.fx, camera.fy, camera.cx, camera.cy])


def camera_of(numbers: Floats) -> Camera:
    fx, fy, cx, cy = numbers[16:20].tolist()
    return Camera(fx, fy, cx, cy, UNSTATED)


def _names(paths: Iterable[str]) -> NDArray[np.bytes_]:
    return np.array([os.fsencode(path) for path in paths], np.bytes_)
