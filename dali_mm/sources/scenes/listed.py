"""Scenes whose rows list their own files, poses and intrinsics."""

import os
from collections.abc import Sized
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from dali_mm.core.media import DepthCoding
from dali_mm.core.sample import Sample, Scene, Turn
from dali_mm.errors import DataError
from dali_mm.sources.fields import field
from dali_mm.sources.matrices import checked_camera, checked_pose
from dali_mm.sources.paths import Paths
from dali_mm.sources.rows.table import Rows
from dali_mm.sources.scenes.frames import FolderFrames, usual_size
from dali_mm.sources.scenes.layout import Listing
from dali_mm.sources.scenes.source import OPEN_SCENES, TASK, Scenes

_LISTS = ("colours", "depths", "poses")


class ListedScenes:
    unframed = Scenes.unframed

    def __init__(self, options: Any, paths: Paths, table: Rows) -> None:
        self._table, self._kind, self._coding = table, options.kind, options.coding(DepthCoding())
        self._folder = paths.existing("media_root", paths.media_roots(options.media_root, options.path)[0])
        self._open = lru_cache(maxsize=OPEN_SCENES)(self._open_row)
        self.blocks, self.fingerprint = table.blocks, table.fingerprint

    def __len__(self) -> int:
        return len(self._table)

    def sample(self, row: int) -> Sample:
        frames = self._open(row)
        return Sample((Turn(None, (TASK, Scene(frames))),), tuple(frames.listing.left_out.values()))

    def _open_row(self, number: int) -> FolderFrames:
        with self._table.row(number) as row:
            name = field(row, "name", str)
            counts = {key: len(row[key]) if isinstance(row.get(key), Sized) else 0 for key in _LISTS}
            if len(set(counts.values())) != 1 or not counts["poses"]:
                raise DataError(f"a scene needs as many colours as depths and poses, not {counts}")
            listing = _listing(name, *(row[key] for key in _LISTS))
            colour_size, depth_size = (usual_size(self._folder, n) for n in (listing.colours, listing.depths))
            depth = checked_camera(row.get("intrinsics", ()), depth_size, "intrinsics")
            colour = depth.resized(colour_size)
            if "colour_intrinsics" in row:
                colour = checked_camera(row["colour_intrinsics"], colour_size, "colour_intrinsics")
        kept = np.arange(len(listing.numbers))
        return FolderFrames(f"{self._kind}/{name}", self._folder, listing, kept, colour, depth, self._coding)


def _listing(name: str, colours: Any, depths: Any, poses: Any) -> Listing:
    usable, left_out = {}, {}
    for number, pose in enumerate(poses):
        try:
            usable[number] = checked_pose(pose, f"{name}, poses[{number}]")
        except DataError as error:
            left_out[number] = (error.reason, str(error))
    if not usable:
        reason, cause = left_out[0]
        raise DataError(f"no usable frame: {cause}", reason)
    names = [
        np.array([os.fsencode(Path(files[n])) for n in usable], np.bytes_) for files in (colours, depths)
    ]
    return Listing(
        np.array(list(usable)), names[0], names[1], np.array([*usable.values()], np.float32), left_out
    )
