"""``kind: scenes``: one scene, a folder of scenes, or G2VLM's rows that name them. A scene is one row."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, field_validator

from dali_mm.core.options import unknown
from dali_mm.core.sample import Sample, Scene, Turn
from dali_mm.core.seeds import digest
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Camera
from dali_mm.sources.depth_options import DepthOptions
from dali_mm.sources.fields import field
from dali_mm.sources.paths import Paths
from dali_mm.sources.rows.table import Table
from dali_mm.sources.scenes.frames import FolderFrames, usual_size
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.layouts import LAYOUTS, MAX_FOLDER_DEPTH, find_scenes, recognise
from dali_mm.storage.files import read_text
from dali_mm.storage.places import locate

TASK = "Reconstruct the 3D scene."

_INVALID_LIST = "scannet_recon_invalid_list.json"
OPEN_SCENES = 512
_MAX_FRAMES = 10_000_000

_Focal = Annotated[float, Field(gt=1e-3, le=1e9)]
_Intrinsics = tuple[_Focal, _Focal, float, float]


class SceneOptions(DepthOptions):
    layout: str = "auto"
    media_root: Path | None = None
    invalid_frames: Path | None = None
    intrinsics: _Intrinsics | None = None
    colour_intrinsics: _Intrinsics | None = None

    @field_validator("layout")
    @classmethod
    def _is_known(cls, layout: str) -> str:
        if layout != "auto" and layout not in LAYOUTS:
            raise ValueError(unknown("layout", layout, ["auto", *LAYOUTS]))
        return layout

    @property
    def layouts(self) -> dict[str, Layout]:
        return LAYOUTS if self.layout == "auto" else {self.layout: LAYOUTS[self.layout]}


class Scenes:
    unframed = Sample((Turn(None, (TASK,)),))

    def __init__(self, options: SceneOptions, paths: Paths) -> None:
        self._options = options
        self._path = path = paths.existing("path", options.path)
        self._roots = paths.media_roots(options.media_root, options.path)
        self._open = lru_cache(maxsize=OPEN_SCENES)(partial(_open_scene, options))
        self._invalid = _invalid_frames(options, paths, path)
        self._table = None if path.is_dir() else Table(path)
        self._folders = list(find_scenes(path, options.layouts)) if path.is_dir() else []
        if not len(self):
            raise RecipeError(
                f"{paths.where}.path: no scene of layout {' or '.join(options.layouts)} in {path}, "
                f"nor {MAX_FOLDER_DEPTH} folders deep"
            )
        self.blocks: Sequence[int] = self._table.blocks if self._table else [len(self)]
        rows = self._table.fingerprint if self._table else [str(f.relative_to(path)) for f in self._folders]
        self.fingerprint = f"{digest(rows, sorted(self._invalid.items())):016x}"

    def __len__(self) -> int:
        return len(self._table or self._folders)

    def sample(self, row: int) -> Sample:
        if self._table is None:
            folder = self._folders[row]
            name = folder.name if folder == self._path else str(folder.relative_to(self._path))
            return self._scene(folder, name)
        with self._table.row(row) as fields:
            dataset, count = field(fields, "scene_name", str), field(fields, "num_images", int)
            if dataset != "scannet" and self._options.depth_scale is None:
                raise DataError(f"scene_name is {dataset!r}, not 'scannet'; set `depth_scale` to read it")
            if not 0 < count <= _MAX_FRAMES:
                raise DataError(f"num_images must be from 1 to {_MAX_FRAMES}, not {count}")
            folder = Path(locate(field(fields, "img_dir", str), self._roots))
            return self._scene(folder, field(fields, "seq_name", str), dataset, count)

    def _scene(self, folder: Path, name: str, dataset: str | None = None, count: int | None = None) -> Sample:
        """With ``count``, the scene is frames 0 to ``count - 1``, whatever else lies in its folder."""
        frames = self._open(folder)
        listing, invalid = frames.listing, self._invalid.get(name, self._invalid.get(folder.name, ()))
        wanted, left_out = ~np.isin(listing.numbers, invalid), dict(listing.left_out)
        if count is not None:
            wanted &= listing.numbers < count
            left_out = {number: cause for number, cause in left_out.items() if number < count}
            absent = np.setdiff1d(np.arange(count), [*listing.numbers.tolist(), *left_out, *invalid])
            for number in absent[: len(listing.numbers)].tolist():  # Bounded, should the count be absurd.
                left_out[number] = (Reason.MISSING_FILE, f"{folder}: frame {number} has no files")
        if not wanted.any():
            raise DataError(f"{folder}: the row and the list of invalid frames leave no frame")
        frames = replace(frames, name=f"{dataset or frames.name}/{name}", kept=np.flatnonzero(wanted))
        causes = tuple(left_out[number] for number in sorted(left_out.keys() - set(invalid)))
        return Sample((Turn(None, (TASK, Scene(frames))),), causes)


def _open_scene(options: SceneOptions, folder: Path) -> FolderFrames:
    layout = recognise(folder, options.layouts)
    if layout is None:
        raise DataError(f"{folder}: not a scene of layout {' or '.join(options.layouts)}")
    listing = layout.list_frames(folder)
    if not len(listing.numbers):
        reason, cause = next(iter(listing.left_out.values()), (Reason.BAD_ROW, "it holds none"))
        raise DataError(f"{folder}: no usable frame: {cause}", reason)
    colour_size, depth_size = usual_size(folder, listing.colours), usual_size(folder, listing.depths)
    given, given_colour = options.intrinsics, options.colour_intrinsics
    depth = Camera(*given, depth_size) if given else layout.depth_camera(folder, depth_size)
    colour = Camera(*given_colour, colour_size) if given_colour else layout.colour_camera(folder, colour_size)
    return FolderFrames(
        name=layout.dataset,
        folder=folder,
        listing=listing,
        kept=np.arange(len(listing.numbers)),
        colour_camera=colour or depth.resized(colour_size),
        depth_camera=depth,
        coding=options.coding(layout.coding),
    )


def _invalid_frames(options: SceneOptions, paths: Paths, scenes: Path) -> dict[str, tuple[int, ...]]:
    """The recipe's list, or else G2VLM's if it lies beside the scenes or the recipe."""
    if options.invalid_frames is not None:
        path: Path | None = paths.existing("invalid_frames", options.invalid_frames)
    else:
        usual = (Path(root, _INVALID_LIST) for root in paths.media_roots(None, scenes))
        path = next((path for path in usual if path.exists()), None)
    if path is None:
        return {}
    try:
        lists = json.loads(read_text(path))
        if not all(isinstance(numbers, list) for numbers in lists.values()):
            raise ValueError("a scene's entry is not a list")
        return {name: tuple(map(int, numbers)) for name, numbers in lists.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise DataError(f"{path}: must be JSON that maps scenes to lists of frame numbers: {error}") from None
