"""Finds the files of a split such as ``train`` by their names, following the Hugging Face Hub's rules."""

import os
import re
from collections.abc import Iterable, Sequence

from dali_mm.errors import RecipeError
from dali_mm.sources.rows.folders import all_rows_among, of_one_format
from dali_mm.sources.selection.paths import folders_among
from dali_mm.storage.locations import Location, folders_in, inside, names_in

HELD_OUT_SPLITS = ("validation", "test")

_SYNONYMS = (
    ("train", "training"),
    ("validation", "valid", "val", "dev"),
    ("test", "testing", "eval", "evaluation"),
)
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
_SEPARATOR = r"[-._ 0-9]"


def named_for_split(names: Iterable[str], split: str) -> list[str]:
    """Returns the names that contain ``split`` as a word.

    Shards such as ``train-00000-of-00002`` take precedence over other names. Synonyms are tried last, so
    ``val`` finds ``validation`` if nothing is called ``val``.
    """
    names = list(names)
    split = split.lower()
    shards = [name for name in names if _is_shard_of(name, split)]
    if shards:
        return shards
    synonyms = next((words for words in _SYNONYMS if split in words), ())
    # A file such as train_val.json holds two splits, and so belongs to neither.
    other_splits = [word for words in _SYNONYMS if synonyms and split not in words for word in words]
    candidates = [name for name in names if not _has_any_word(name, other_splits)]
    exact = [name for name in candidates if _has_any_word(name, [split])]
    return exact or [name for name in candidates if _has_any_word(name, synonyms)]


def paths_of_split(locations: Sequence[Location], split: str, where: str) -> list[Location]:
    """Returns the files among ``locations`` that belong to the split, and the split's part of each folder."""
    folders = folders_among(locations)
    files = [location for location in locations if location not in folders]
    names = set(named_for_split(map(os.path.basename, files), split))
    if not names:
        names = set(named_for_split((os.path.basename(os.path.dirname(file)) for file in files), split))
    chosen: list[Location] = []
    for location in locations:
        if location in folders:
            chosen += _split_of_folder(location, split) or _no_such_split(
                where, split, location, _entries(location)
            )
        elif names & {os.path.basename(location), os.path.basename(os.path.dirname(location))}:
            chosen.append(location)
    return chosen or _no_such_split(where, split, "`path`", [os.path.basename(file) for file in files])


def _split_of_folder(folder: Location, split: str) -> list[Location]:
    """Returns the files that are named for the split, or else the subfolders that are.

    If ``folder`` has neither, its ``data`` subfolder is searched, where the Hub usually keeps the files.
    """
    subfolders = folders_in(folder)
    own_folders = named_for_split(subfolders, split)
    names = all_rows_among(folder, named_for_split(names_in(folder), split), own_folders) or own_folders
    if not names and "data" in subfolders:
        return _split_of_folder(inside(folder, "data"), split)
    return [inside(folder, name) for name in names]


def _entries(folder: Location) -> list[str]:
    subfolders = folders_in(folder)
    below = _entries(inside(folder, "data")) if "data" in subfolders else []
    return [*below, *of_one_format(names_in(folder)), *subfolders]


def _no_such_split(where: str, split: str, location: object, names: Sequence[str]) -> list[Location]:
    raise RecipeError(
        f"{where}.split: no file or folder in {location} has {split!r} in its name; "
        f"it holds {', '.join(names) or 'no rows':.200}"
    )


def _is_shard_of(name: str, split: str) -> bool:
    match = _SHARD.match(name.lower())
    return match is not None and match[1] == split


def _has_any_word(name: str, words: Sequence[str]) -> bool:
    return any(
        re.search(f"(?:^|{_SEPARATOR}){re.escape(word)}(?:$|{_SEPARATOR})", name.lower()) for word in words
    )
