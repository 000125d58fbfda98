"""Scenes whose rows list their own files, poses and intrinsics."""

import os
from collections.abc import Mapping, Sized
from functools import lru_cache, partial
from typing import Any

from dali_mm.core.sample import Sample
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.rows.fields import field, text_of
from dali_mm.sources.rows.keys import KeyOptions, RowKeys, unread_keys
from dali_mm.sources.rows.table import Rows, RowSource
from dali_mm.sources.scene_qa.source import PosedRowOptions
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_pose
from dali_mm.sources.scenes.frames import FolderFrames
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, Listing, build_listing
from dali_mm.sources.scenes.source import OPEN_SCENES
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.scene_choice import read_scene_names

_ROW_KEYS = ("name", "colours", "depths", "poses", "intrinsics", "colour_intrinsics")


class ListedSceneOptions(PosedRowOptions, KeyOptions):
    """The recipe keys of a registered source whose rows are scenes."""


class ListedScenes(RowSource):
    """A source in which each row is a scene that lists its image files, poses and intrinsics."""

    holds_scenes = True

    def __init__(self, options: Any, paths: Paths, table: Rows) -> None:
        super().__init__(table, options, paths)
        self.has_shared_keys = False
        self._options, self._keys = options, RowKeys(options)
        self._folder = paths.existing("media_root", paths.media_roots(options.media_root, options.path)[0])
        self._open = lru_cache(maxsize=OPEN_SCENES)(self._open_row)

    def sample(self, row: int) -> Sample:
        """Returns the scene that a row describes."""
        frames = self._open(row)
        return frames.sample(tuple(frames.listing.left_out.values()))

    def scene_names(self) -> list[str]:
        """Returns the ``name`` field of each row."""
        return read_scene_names(self, self._scene_of, self._options)

    def _scene_of(self, row: int) -> str:
        with self._table.row(row) as fields:
            return field(self._keys.apply(fields), "name", str)

    def _open_row(self, row: int) -> FolderFrames:
        with self._table.row(row) as stored:
            fields = self._keys.apply(stored)
            name = field(fields, "name", str)
            layout = Layout(
                dataset=f"{self._options.kind}/{name}",
                fits=lambda folder: True,
                list_frames=lambda folder: _listing(name, fields),
                camera=lambda folder, size: checked_camera(fields.get("intrinsics", ()), size, "intrinsics"),
                colour_camera=partial(_colour_camera, fields),
                notices=tuple(unread_keys(fields, "a row", _ROW_KEYS)),
            )
            return FolderFrames.open(Folder(self._folder), layout, self._options)


def _listing(name: str, fields: Mapping[str, Any]) -> Listing:
    keys = ("colours", "depths", "poses") if "depths" in fields else ("colours", "poses")
    counts = {key: len(fields[key]) if isinstance(fields.get(key), Sized) else 0 for key in keys}
    if len(set(counts.values())) != 1 or not counts["poses"]:
        raise DataError(
            "a scene needs at least one pose, and as many colours and depths (if any) as poses, "
            f"but the row has {counts}"
        )

    def entry(index: int) -> Entry:
        depth = _path(fields["depths"][index]) if "depths" in fields else None
        pose = checked_pose(fields["poses"][index], f"{name}, poses[{index}]")
        return Entry(_path(fields["colours"][index]), depth, pose)

    return build_listing(enumerate(range(counts["poses"])), entry)


def _path(value: Any) -> str:
    return text_of(os.fspath(value) if isinstance(value, os.PathLike) else value, "a frame's path")


def _colour_camera(fields: Mapping[str, Any], folder: Folder, size: Size) -> Camera | None:
    key = "colour_intrinsics"
    return checked_camera(fields[key], size, key) if key in fields else None
