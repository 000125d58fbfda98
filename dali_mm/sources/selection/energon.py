"""Follows the ``.nv-meta/split.yaml`` of a dataset that was prepared for Megatron-Energon."""

from collections import defaultdict
from itertools import islice
from typing import Any, NamedTuple

from braceexpand import braceexpand

from dali_mm.core.media import Blob
from dali_mm.core.notice import Notice, mixed_splits
from dali_mm.errors import DataError, Reason, RecipeError, StorageError
from dali_mm.recipe.options import as_location
from dali_mm.sources.selection.paths import MAX_EXPANSIONS
from dali_mm.sources.selection.splits import named_for_split
from dali_mm.storage.files import read_blob
from dali_mm.storage.locations import Location, inside, kind_of, locate
from dali_mm.storage.remote import is_http
from dali_mm.util.parsing import parse_yaml


class EnergonSplit(NamedTuple):
    """The shards of a split, and the numbers of the rows that are excluded from each."""

    shards: list[Location]
    excluded: dict[Location, set[int]]
    notices: list[Notice]


def energon_split(folder: Location, split: str | None, where: str) -> EnergonSplit | None:
    """Returns one split or else all, or None if the folder has no such file."""
    file = inside(folder, ".nv-meta/split.yaml")
    try:
        if kind_of(file) != "file":
            return None
    except StorageError:
        if is_http(folder):  # A web server may refuse hidden folders.
            return None
        raise
    document = parse_yaml(read_blob(Blob(str(file))), file)
    try:
        excluded = set(_expanded(document.get("exclude")))
        parts = {
            str(name): [shard for shard in _expanded(shards) if shard not in excluded]
            for name, shards in document["split_parts"].items()
        }
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DataError(
            f"{file}: `split_parts` must list the shards of each split", Reason.BAD_FILE
        ) from None
    parts = {name: shards for name, shards in parts.items() if shards}
    chosen = list(parts) if split is None else named_for_split(parts, split)
    if not chosen:
        raise RecipeError(
            f"{where}.split: {file} has no shards for {split!r}, but for {', '.join(parts):.200}"
        )
    names = sorted({shard for name in chosen for shard in parts[name]})
    shards = {name: as_location(locate(name, [folder])) for name in names}
    rows = defaultdict(set)
    for shard, _, row in (entry.rpartition("/") for entry in excluded):
        if shard in shards:
            if not row.isdecimal():
                raise DataError(f"{file}: `exclude` must name a row by its number, not {row!r:.60}")
            rows[shards[shard]].add(int(row))
    is_mixed = split is None and len(parts) > 1
    notices = [mixed_splits(*(f"the split {name!r}" for name in chosen[:2]))] if is_mixed else []
    return EnergonSplit(list(shards.values()), rows, notices)


def _expanded(patterns: Any) -> list[str]:
    if isinstance(patterns, str):
        raise TypeError
    return [name for pattern in patterns or () for name in islice(braceexpand(pattern), MAX_EXPANSIONS)]
