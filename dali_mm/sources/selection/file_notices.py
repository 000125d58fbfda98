"""Notices what the names of a source's files give away: a mix of splits, or shards that are missing."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from dali_mm.core.notice import Notice, mixed_splits
from dali_mm.sources.selection.splits import HELD_OUT_SPLITS, named_for_split
from dali_mm.storage.locations import Location

_SHARD = re.compile(r"(.*?)(\d{1,6})[-_]of[-_](\d{1,6})(?!\d)")


def file_notices(files: Sequence[Location], has_split: bool) -> list[Notice]:
    """Returns the notices about the files that a folder or a pattern stands for."""
    return [*([] if has_split else _mixed_splits(files)), *_missing_shards(files)]


def _mixed_splits(files: Sequence[Location]) -> list[Notice]:
    file_names = [os.path.basename(file) for file in files]
    folders = {os.path.dirname(file) for file in files}
    # The name of a folder that holds the others says nothing about them.
    folder_names = sorted(
        os.path.basename(folder)
        for folder in folders
        if not all(f"{other}/".startswith(f"{folder}/") for other in folders)
    )
    for names in (file_names, folder_names):
        names = list(dict.fromkeys(names))
        training = named_for_split(names, "train")
        held_out = [name for split in HELD_OUT_SPLITS for name in named_for_split(names, split)]
        if not training:  # Without a training file to compare with, "web_dev.json" is no sign of a split.
            held_out = [name for name in held_out if _starts_with_split(name)]
        others = training or sorted(set(names).difference(held_out))
        if held_out and others:
            return [mixed_splits(others[0], held_out[0])]
    return []


def _starts_with_split(name: str) -> bool:
    first_word = re.split(r"[^a-z]", name.lower())[0]
    return any(named_for_split([first_word], split) for split in HELD_OUT_SPLITS)


def _missing_shards(files: Sequence[Location]) -> list[Notice]:
    numbers_by_series: dict[tuple[str, str, str], set[int]] = defaultdict(set)
    for file in files:
        if match := _SHARD.match(os.path.basename(file)):
            numbers_by_series[os.path.dirname(file), match[1], match[3]].add(int(match[2]))
    for (folder, prefix, total), numbers in numbers_by_series.items():
        count = int(total)
        first = 1 if count in numbers and 0 not in numbers else 0
        if len(numbers) < count:
            missing = (number for number in range(first, first + count) if number not in numbers)
            names = [f"{prefix}{number:0{len(total)}}-of-{total}" for number in islice(missing, 3)]
            message = (
                f"The source has only {len(numbers)} of the {count} shards in {folder:.200}. It lacks, for "
                f"example, {', '.join(names):.300}. If the download was interrupted, complete it."
            )
            return [Notice("missing shards", message)]
    return []
