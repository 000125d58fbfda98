"""Reads one of G2VLM's dataset groups as one source."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from dali_mm.core.sample import Sample, Source
from dali_mm.errors import DataError, RecipeError
from dali_mm.recipe.options import Options
from dali_mm.recipe.sections import ImageOptions
from dali_mm.recipe.sources import Content, SourceOptions
from dali_mm.sources.conversations.source import Conversations
from dali_mm.sources.kinds import KINDS, EntryOfItsOwnKind, Kind
from dali_mm.sources.rows.folders import row_files
from dali_mm.sources.rows.table import Table
from dali_mm.sources.scene_qa.source import SceneQA
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.sources.scenes.source import Scenes
from dali_mm.sources.selection.paths import Paths
from dali_mm.storage.locations import Location
from dali_mm.util.seeds import digest, permute

DATASET_REGISTRY: dict[str, Any] = {"recon": Scenes, "vlm_sft": Conversations, "recon_then_und": SceneQA}
"""The source class that reads each of G2VLM's kinds of dataset."""

_CONTENTS: dict[str, Content] = {"recon": "scenes", "vlm_sft": "conversations", "recon_then_und": "scene_qa"}


class _Dataset(Options):
    """One dataset of a group: its entry of ``DATASET_INFO``, with its ``num_used_data`` as ``used``."""

    name: str
    used: NonNegativeInt
    data_dir: Path | None
    jsonl_path: Path | None
    parquet_info_path: Path | None
    depth_scale: float | None = None


class GroupOptions(SourceOptions):
    """The keys of the source that ``GroupConfig.source`` makes from a group."""

    datasets: tuple[_Dataset, ...]
    """The datasets of the group, in order."""
    shuffle_seed: int | None
    """The seed that chooses which rows of a dataset are used. With None, the first rows are used."""
    images: ImageOptions | None
    """The group's own image settings, which replace the recipe's ``images`` section."""

    def model_dump(self, **arguments: Any) -> dict[str, Any]:
        """Returns the options without the datasets' paths, since data may move between runs."""
        datasets = []
        for dataset in self.datasets:
            scale = [] if dataset.depth_scale is None else [dataset.depth_scale]
            datasets.append([dataset.name, dataset.used, *scale])
        return super().model_dump(**arguments) | {"datasets": datasets}


@dataclass(frozen=True, slots=True)
class _Part:
    """The rows that a group uses of one dataset. ``shuffle`` is the key of their permutation, if any."""

    source: Source
    rows: int
    shuffle: int | None = None

    def source_row(self, row: int) -> int:
        return row if self.shuffle is None else permute(row, len(self.source), self.shuffle)


class Group(Source):
    """A source that concatenates the datasets of a group, each cut to its ``num_used_data``."""

    def __init__(self, options: GroupOptions, paths: Paths) -> None:
        self._images = options.images
        self._parts = [
            _open_dataset(options, dataset, paths.folder) for dataset in options.datasets if dataset.used
        ]
        if not self._parts:
            raise RecipeError(f"{options.name}.num_used_data: every entry is 0, which leaves the group empty")
        self._starts = [0, *accumulate(part.rows for part in self._parts)]
        self.holds_scenes = self._parts[0].source.holds_scenes
        self.blocks = self._starts[-1:]
        self.has_shared_keys = self._parts[0].source.has_shared_keys
        self.contents = digest([(part.source.contents, part.shuffle) for part in self._parts], self._starts)
        if options.name == "recon_then_und":
            self.blocks = [block for part in self._parts for block in part.source.blocks]
        self.fingerprint = f"{digest(*(part.source.fingerprint for part in self._parts)):016x}"

    def scene_names(self) -> list[str] | None:
        names: list[str] = []
        for part in self._parts:
            if (source_names := part.source.scene_names()) is None:
                return None
            names += [source_names[part.source_row(row)] for row in range(part.rows)]
        return names

    def shared_keys(self, row: int) -> Sequence[str]:
        part, row = self._part_of(row)
        return part.source.shared_keys(row)

    def _part_of(self, row: int) -> tuple[_Part, int]:
        index = bisect_right(self._starts, row) - 1
        return self._parts[index], self._parts[index].source_row(row - self._starts[index])

    def sample(self, row: int) -> Sample:
        part, row = self._part_of(row)
        try:
            return replace(part.source.sample(row), images=self._images)
        except DataError as error:
            raise DataError(f"{error} (row {row} of its dataset)", error.reason) from error.__cause__


def _open_dataset(group: GroupOptions, dataset: _Dataset, folder: Path) -> _Part:
    paths = Paths(folder, f"DATASET_INFO[{group.name!r}][{dataset.name!r}]")
    key = "data_dir" if group.name == "recon_then_und" else "jsonl_path"
    if getattr(dataset, key) is None:
        raise RecipeError(f"{paths.where}: has no {key!r}")
    path = paths.existing(key, getattr(dataset, key))
    media_root = (
        paths.existing("data_dir", dataset.data_dir)
        if group.name == "vlm_sft" and dataset.data_dir
        else folder
    )
    content = _CONTENTS[group.name]
    keys: dict[str, Any] = {
        "kind": content,
        "path": path,
        "media_root": [media_root, "/"],
    }  # G2VLM allows any path.
    if dataset.depth_scale is not None:
        keys["depth_scale"] = dataset.depth_scale
    options = KINDS[content].options.parse(keys, paths.where)
    source_class = DATASET_REGISTRY[group.name]
    if group.name == "recon_then_und":
        source = source_class(
            options, paths, Table(*islice(cycle(_parquet_files(path, dataset, paths)), dataset.used))
        )
        return _Part(source, len(source))
    source = source_class(options, paths)
    is_shuffled = group.shuffle_seed is not None and dataset.used < len(source)
    return _Part(source, min(dataset.used, len(source)), digest(group.shuffle_seed) if is_shuffled else None)


def _parquet_files(folder: Path, dataset: _Dataset, paths: Paths) -> list[Location]:
    """Returns the folder's Parquet files that ``parquet_info_path`` lists, or all if there is no such list.

    Files are matched by their base names, so the folder may have moved since the list was written.
    """
    if dataset.parquet_info_path is None:
        return row_files(folder)
    summary = paths.existing("parquet_info_path", dataset.parquet_info_path)
    try:
        listed_names = {os.path.basename(file) for file in read_json(summary)}
    except (ValueError, TypeError) as error:
        raise DataError(f"{summary}: must be JSON that maps files to their row groups: {error}") from None
    if files := [file for file in row_files(folder) if os.path.basename(file) in listed_names]:
        return files
    raise DataError(f"{summary}: lists none of the files in {folder}")


class GroupEntry(EntryOfItsOwnKind):
    """The entry of a recipe's ``sources`` for one group. Its ``kind`` is ``g2vlm`` and the group's name."""

    def own_kind(self) -> Kind:
        return Kind(GroupOptions, Group, _CONTENTS[self.kind.split()[1]])
