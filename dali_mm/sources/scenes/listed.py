"""Scenes whose rows hold their own poses and intrinsics, and their images or the paths of those."""

import os
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from dali_mm.core.media import Blob
from dali_mm.core.sample import Sample
from dali_mm.core.scene import SceneFacts
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Size
from dali_mm.media.in_memory import colour_blob, depth_blob
from dali_mm.sources.rows.fields import field
from dali_mm.sources.rows.keys import KeyOptions, RowKeys, unread_keys
from dali_mm.sources.rows.sequence import SequenceTable
from dali_mm.sources.rows.table import RowSource
from dali_mm.sources.scene_qa.source import PosedRowOptions
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_pose
from dali_mm.sources.scenes.frames import FolderFrames
from dali_mm.sources.scenes.layout import Layout, file_in_folder
from dali_mm.sources.scenes.listing import UNKNOWN_SIZE, Entry, Listing, build_listing
from dali_mm.sources.scenes.source import OPEN_SCENES, UNKNOWN_INTRINSICS
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.scene_choice import read_scene_names

_ROW_KEYS = ("name", "colours", "depths", "poses", "intrinsics", "colour_intrinsics")
_BLOB_OF = {"colours": colour_blob, "depths": depth_blob}
_HELD = "\1"
"""Starts what stands in a listing in place of a path, if the row holds the image itself."""


class ListedSceneOptions(PosedRowOptions, KeyOptions):
    """The recipe keys of a registered source whose rows are scenes."""


class ListedScenes(RowSource):
    """A source in which each row is a scene that lists its images, poses and intrinsics."""

    holds_scenes = True

    def __init__(self, options: Any, paths: Paths, table: SequenceTable) -> None:
        super().__init__(table, options, paths)
        self.has_shared_keys = False
        self._options, self._keys = options, RowKeys(options)
        self._names = None if self.has_transform else table.scene_names
        self._folder = paths.existing("media_root", paths.media_roots(options.media_root, options.path)[0])
        self._opened: Callable[[int], list[FolderFrames]] = lru_cache(maxsize=OPEN_SCENES)(lambda row: [])
        """Holds the frames of recent rows once they are opened, but none of their images."""

    def sample(self, row: int) -> Sample:
        """Returns the scene that a row describes."""
        if not (opened := self._opened(row)) or _holds_images(opened[0].listing):
            with self._table.row(row) as stored:
                fields = self._keys.apply(stored)
                if not opened:
                    opened.append(_with_images(self._open(fields), {}))
            frames = _with_images(opened[0], fields)
        else:
            frames = opened[0]
        return frames.sample(tuple(frames.listing.left_out.values()))

    def scene_names(self) -> list[str]:
        """Returns the ``name`` field of each row."""
        return self._names or read_scene_names(self, self._scene_of, self._options)

    def _scene_of(self, row: int) -> str:
        with self._table.row(row) as fields:
            return field(self._keys.apply(fields), "name", str)

    def _open(self, fields: Mapping[str, Any]) -> FolderFrames:
        name = field(fields, "name", str)
        has_poses, intrinsics = "poses" in fields, fields.get("intrinsics")
        has_intrinsics = has_poses or not (isinstance(intrinsics, str) and intrinsics == UNKNOWN_INTRINSICS)
        if intrinsics is None:
            raise DataError(f"{name} has no 'intrinsics'; without poses, they may be {UNKNOWN_INTRINSICS!r}")
        cameras = {key: fields[key] for key in _ROW_KEYS[-2:] if key in fields and has_intrinsics}
        of_frames = {key: cameras.pop(key) for key in list(cameras) if _is_for_each_frame(cameras[key])}
        listing = _listing(name, {key: fields[key] for key in _ROW_KEYS[1:4] if key in fields} | of_frames)

        def shared(key: str) -> Callable[[Folder, Size], Camera | None]:
            return lambda folder, size: checked_camera(cameras[key], size, key) if key in cameras else None

        layout = Layout(
            dataset=f"{self._options.kind}/{name}",
            fits=lambda folder: True,
            list_frames=lambda folder: listing,
            camera=shared("intrinsics"),
            colour_camera=shared("colour_intrinsics"),
            blob=_blobs_of(fields),
            facts=SceneFacts(has_poses=has_poses, is_ordered=has_poses, has_intrinsics=has_intrinsics),
            notices=tuple(unread_keys(fields, "a row", _ROW_KEYS)),
        )
        return FolderFrames.open(Folder(self._folder), layout, self._options)


def _listing(name: str, lists: Mapping[str, Any]) -> Listing:
    """Returns the frames of a row, given those of its fields that have an entry for each frame."""
    counts = {"colours": 0} | {key: _length(values) for key, values in lists.items()}
    if len(set(counts.values())) != 1 or not counts["colours"]:
        raise DataError(
            "a scene needs at least one frame, and as many depths, poses and cameras (if any) as colours, "
            f"but the row has {counts}"
        )
    # Images are looked at only once they are chosen, since a list may read or decode them on demand.
    has_paths = {key: _is_path(lists[key][0]) for key in _BLOB_OF if key in lists}
    # Each index into a tensor takes microseconds.
    numbers = {key: _as_lists(values) for key, values in lists.items() if key not in _BLOB_OF}

    def path(key: str, index: int) -> str:
        if has_paths[key] and _is_path(value := lists[key][index]):
            return os.fsdecode(value)
        return f"{_HELD}{key} {index}"

    def camera(key: str, index: int) -> Camera | None:
        where = f"{name}, {key}[{index}]"
        return checked_camera(numbers[key][index], UNKNOWN_SIZE, where) if key in numbers else None

    def entry(index: int) -> Entry:
        where = f"{name}, poses[{index}]"
        return Entry(
            path("colours", index),
            path("depths", index) if "depths" in lists else None,
            checked_pose(numbers["poses"][index], where) if "poses" in numbers else np.eye(4),
            camera("intrinsics", index),
            colour_camera=camera("colour_intrinsics", index),
        )

    return build_listing(enumerate(range(counts["colours"])), entry)


def _holds_images(listing: Listing) -> bool:
    return any(np.char.startswith(names, _HELD.encode()).any() for names in (listing.colours, listing.depths))


def _with_images(frames: FolderFrames, fields: Mapping[str, Any]) -> FolderFrames:
    """Returns the frames with their images taken from these fields, and no reference to any others."""
    return replace(frames, layout=replace(frames.layout, blob=_blobs_of(fields)), reopened=None)


def _blobs_of(fields: Mapping[str, Any]) -> Callable[[Path, str], Blob]:
    def blob(folder: Path, path: str) -> Blob:
        if not path.startswith(_HELD):
            return file_in_folder(folder, path)
        key, index = path.removeprefix(_HELD).split()
        if _is_path(value := fields[key][int(index)]):
            return file_in_folder(folder, os.fspath(value))
        return _BLOB_OF[key](f"{fields['name']}, {key}[{index}]", value)

    return blob


def _is_for_each_frame(intrinsics: Any) -> bool:
    """Returns whether intrinsics are a list of matrices or of rows ``fx fy cx cy``, and not one camera."""
    try:
        array = np.asarray(_as_lists(intrinsics), np.float64)
    except (TypeError, ValueError):
        return False
    # The first column of a 3x4 or 4x4 matrix has zeros below fx.
    is_rows = array.shape[1:] == (4,) and not (len(array) in (3, 4) and (abs(array[1:, 0]) < 1e-3).all())
    return array.size > 16 or ((array.ndim == 3 or is_rows) and len(array) > 1)


def _as_lists(values: Any) -> Sequence[Any]:
    lists: Sequence[Any] = values.tolist() if hasattr(values, "tolist") else values
    return lists


def _length(values: object) -> int:
    is_single = isinstance(values, str | bytes) or getattr(values, "ndim", None) == 0
    return len(values) if isinstance(values, Sized) and not is_single else 0


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)
