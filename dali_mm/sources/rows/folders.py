"""Finds the files of rows in a folder, and refuses a folder in which some would go unread."""

import os
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import is_url
from dali_mm.sources.rows.datasets_files import CONVERTED_SUFFIXES
from dali_mm.sources.rows.members import medium_of
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.storage.files import read_blob
from dali_mm.storage.locations import MANIFEST, Location, folders_in, inside, kind_of, names_in

SUFFIXES = (".tar", ".parquet", ".arrow", ".jsonl", ".json", *CONVERTED_SUFFIXES)
"""The endings of files of rows."""

_SHARD_INDEX = re.compile(r"shard-\d{6}\.index")
_CACHE_FILE = re.compile(r"cache-\w+\.arrow")
"""``datasets`` writes these beside its data, and they repeat its rows."""
_JSON_ROWS = re.compile(rb'\A(?:\xef\xbb\xbf)?\s*\[\s*\{|\}\s*\n\{|"(?:messages|conversations)"\s*:\s*\[')
_HEAD_BYTES = 1 << 16
_NAMES_TRIED, _LOCAL_FOLDERS_TRIED, _REMOTE_FOLDERS_TRIED = 256, 256, 8
_MEDIA_FOLDER = re.compile("(?i)im(?:a?ge?s?)?|videos?|frames?")


def row_files(path: Location) -> list[Location]:
    """Returns the row files in a folder. A file, and a folder of only pictures, is returned as it is."""
    if kind_of(path) != "directory":
        return [path]
    names, subfolders = names_in(path), folders_in(path)
    if any(map(_SHARD_INDEX.fullmatch, names)):
        raise DataError(f"{path}: holds prepared shards, but not their prepared.json", Reason.MISSING_FILE)
    if {"state.json", "dataset_info.json"} <= set(names):
        return _saved_files(path)
    if "dataset_dict.json" in names:
        if len(subfolders) != 1:
            raise DataError(
                f"{path}: holds the splits {', '.join(subfolders):.200}; set `split` to one of them"
            )
        return row_files(inside(path, subfolders[0]))
    if "data" in subfolders and not any(_holds_rows(path, name) for name in names):
        _refuse_rows_below(path, [name for name in subfolders if name != "data"], "data/")
        return row_files(inside(path, "data"))
    if row_names := all_rows_among(path, names, subfolders):
        return [inside(path, name) for name in row_names]
    below = [name for _, names in _folders_below(path, subfolders) for name in names]
    if not is_url(path) and any(medium_of(name) == "image" for name in (*names, *below)):
        _refuse_rows_below(path, subfolders, "pictures", passes="metadata.")
        return [path]
    _refuse_rows_below(path, subfolders, "no rows of its own")
    raise DataError(f"{path}: holds no .tar, .parquet, .arrow, .jsonl, .json, .csv or .tsv file")


def of_one_format(names: Sequence[str]) -> list[str]:
    """Returns the names of the row files in the first format of ``SUFFIXES`` that occurs in ``names``."""
    for suffix in SUFFIXES:
        if matches := [
            name for name in names if name.lower().endswith(suffix) and not _CACHE_FILE.fullmatch(name)
        ]:
            return matches
    return []


def all_rows_among(folder: Location, names: Sequence[str], subfolders: Sequence[str]) -> list[str]:
    """Returns ``of_one_format(names)``. Raises ``DataError`` if other names or subfolders hold rows too."""
    if chosen := of_one_format(names):
        # img2dataset describes each tar in files that begin with its name.
        described = {name[:-4] for name in chosen if name.lower().endswith(".tar")}
        for name in sorted(set(names).difference(chosen)):
            if re.sub(r"(?:_stats|\.tar)?\.\w+$", "", name) not in described and _holds_rows(folder, name):
                raise _unread(folder, chosen[0], inside(folder, name))
        _refuse_rows_below(folder, subfolders, chosen[0])
    return chosen


def _holds_rows(folder: Location, name: str) -> bool:
    """A JSON file may hold settings instead."""
    if not name.lower().endswith(".json"):
        return bool(of_one_format([name]))
    with suppress(DataError):
        return bool(_JSON_ROWS.search(read_blob(Blob(str(inside(folder, name))), 0, _HEAD_BYTES)))
    return False


def _refuse_rows_below(folder: Location, subfolders: Sequence[str], read: str, passes: str = "\0") -> None:
    for below, names in _folders_below(folder, subfolders):
        # Beside pictures there may be a JSON file for each, so only a few are opened.
        for name in islice(sorted(name for name in names if of_one_format([name])), 4):
            if not name.startswith(passes) and _holds_rows(below, name):
                raise _unread(folder, read, inside(below, name))


def _folders_below(folder: Location, subfolders: Sequence[str]) -> list[tuple[Location, list[str]]]:
    """Returns the nearest subfolders with some of their files' names. One may hold millions of pictures."""
    if is_url(folder):
        tried = [inside(folder, name) for name in subfolders if not _MEDIA_FOLDER.fullmatch(name)]
        return [(below, names_in(below)) for below in tried[:_REMOTE_FOLDERS_TRIED]]
    found: list[tuple[Location, list[str]]] = []
    waiting = deque(Path(folder, name) for name in subfolders)
    while waiting and len(found) < _LOCAL_FOLDERS_TRIED:
        below = waiting.popleft()
        with suppress(OSError), os.scandir(below) as listing:
            entries = [entry for entry in islice(listing, _NAMES_TRIED) if not entry.name.startswith(".")]
            if not (below / MANIFEST).exists():
                found.append((below, [entry.name for entry in entries if entry.is_file()]))
                waiting += sorted(Path(entry.path) for entry in entries if entry.is_dir())
    return found


def _unread(folder: Location, read: str, unread: Location) -> DataError:
    return DataError(
        f"{folder}: it holds {read}, and the rows in {unread} would go unread; name the files that you want "
        "in "
        '`path`, as a list or as a pattern such as "FOLDER/**/*.jsonl"'
    )


def _saved_files(folder: Location) -> list[Location]:
    """Returns the files of the latest ``save_to_disk``. Those of an earlier one may lie beside them."""
    state = inside(folder, "state.json")
    try:
        return [
            inside(folder, os.path.basename(entry["filename"])) for entry in read_json(state)["_data_files"]
        ]
    except (LookupError, TypeError):
        raise DataError(f"{state}: it does not list the dataset's files", Reason.BAD_FILE) from None
