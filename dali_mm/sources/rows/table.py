"""One file of rows, or a folder of them, as one table."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

from dali_mm.core.media import Blob
from dali_mm.core.sample import Source
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import is_url
from dali_mm.sources.fields import present_fields
from dali_mm.sources.paths import Paths, Several
from dali_mm.sources.row_options import RowOptions, Transform
from dali_mm.sources.rows.arrow_file import ArrowFile
from dali_mm.sources.rows.json_file import JsonFile
from dali_mm.sources.rows.parquet_file import ParquetFile, RowGroups
from dali_mm.sources.rows.sequence import SequenceTable
from dali_mm.sources.rows.tar_file import TarFile
from dali_mm.storage.files import read_blob
from dali_mm.storage.locations import Location, inside, kind_of, names_in, stamp_of
from dali_mm.util.limits import Limit
from dali_mm.util.seeds import digest
from dali_mm.util.threads import Workers

_SAMPLED_BYTES = 1 << 16
_OPENED_AT_ONCE = 16
_SUFFIXES = (".tar", ".parquet", ".arrow", ".jsonl", ".json")
_SHARD_INDEX = re.compile(r"shard-\d{6}\.index")
_CACHE_FILE = re.compile(r"cache-\w+\.arrow")


class RowFile(Protocol):
    @property
    def path(self) -> Location: ...

    @property
    def blocks(self) -> Sequence[int]: ...

    def row(self, number: int) -> Any: ...


class Rows(Protocol):
    @property
    def blocks(self) -> Sequence[int]: ...

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def row(self, number: int) -> AbstractContextManager[Mapping[str, Any]]:
        """The row without its null fields. A ``DataError`` inside the block gains the name of its file."""


class RowSource(Source):
    """A source with a sample for each row of a table."""

    def __init__(self, table: Rows, options: RowOptions, paths: Paths) -> None:
        self.blocks, self.fingerprint = table.blocks, table.fingerprint
        self.reads_whole_blocks = isinstance(table, Table) and table.has_row_groups
        self.has_transform = options.transform is not None
        self._table = transformed(table, options, paths)


class _TransformedRows:
    def __init__(self, rows: Rows, transform: Transform) -> None:
        self._rows, self._transform = rows, transform
        self.blocks, self.fingerprint = rows.blocks, rows.fingerprint

    def __len__(self) -> int:
        return len(self._rows)

    @contextmanager
    def row(self, number: int) -> Iterator[Mapping[str, Any]]:
        with self._rows.row(number) as raw:
            yield self._transform(raw, number)


def transformed(rows: Rows, options: RowOptions, paths: Paths) -> Rows:
    """Returns the rows as the source's ``transform`` gives them."""
    return (
        rows
        if options.transform is None
        else _TransformedRows(rows, Transform(options.transform, paths.where))
    )


class Table:
    def __init__(self, *paths: Location, row_groups: RowGroups | None = None) -> None:
        groups, files = row_groups or RowGroups(), [file for path in paths for file in row_files(path)]
        with Workers(_OPENED_AT_ONCE, "fetcher") as workers:
            self._files = list(workers.in_order(partial(_open_file, groups=groups), files))
            digests = list(workers.in_order(file_digest, files))
        self._starts = [0, *accumulate(sum(file.blocks) for file in self._files)]
        Limit.INDEX_ENTRIES.check(self._starts[-1], paths[0], "rows")
        if not len(self):
            raise DataError(f"{paths[0]}: holds no rows")
        self.blocks: Sequence[int] = [len(self)]  # Any line of JSON is as cheap to read as any other.
        self.has_row_groups = any(isinstance(file, ParquetFile) for file in self._files)
        if self.has_row_groups:
            self.blocks = [block for file in self._files for block in file.blocks if block]
        self.fingerprint = f"{digest(len(self), *digests):016x}"

    def __len__(self) -> int:
        return self._starts[-1]

    @contextmanager
    def row(self, number: int) -> Iterator[Mapping[str, Any]]:
        index = bisect_right(self._starts, number) - 1
        file = self._files[index]
        try:
            yield present_fields(file.row(number - self._starts[index]))
        except DataError as error:
            place = f", row {number - self._starts[index]} of this file" if index else ""
            raise DataError(f"{file.path}{place}: {error}", error.reason) from error.__cause__


def open_rows(path: Any, paths: Paths, key: str = "path") -> Rows:
    """What a recipe gives as rows: files or folders, here or at a URL, or the rows themselves."""
    if names_files(path, paths):
        return Table(*paths.expanded(key, path), row_groups=paths.row_groups)
    return SequenceTable(f"{paths.where}.{key}", path)


def names_files(path: Any, paths: Paths) -> bool:
    """A list of strings may also be rows of text. It names files if every entry looks like a path."""
    if isinstance(path, list | tuple):
        return bool(path) and all(_looks_like_a_path(entry, paths) for entry in path)
    return isinstance(path, Location | Several)


def _looks_like_a_path(entry: object, paths: Paths) -> bool:
    if not isinstance(entry, str):
        return isinstance(entry, os.PathLike)
    if entry.lower().endswith(_SUFFIXES) or is_url(entry):
        return True
    if "/" in entry and not re.search(r"[\s<]", entry):
        return True  # Also if nothing is there, so that a mistyped path is reported and not trained on.
    return bool(entry) and "\0" not in entry and any(map(os.path.isdir, paths.matches(Path(entry))))


def row_files(path: Location) -> list[Location]:
    """A folder's files of one format alone, since those of later formats usually only describe them."""
    if kind_of(path) != "directory":
        return [path]
    names = names_in(path)
    if any(map(_SHARD_INDEX.fullmatch, names)):
        raise DataError(f"{path}: holds prepared shards, but not their prepared.json", Reason.MISSING_FILE)
    if found := of_one_format(names):
        return [inside(path, name) for name in found]
    raise DataError(f"{path}: holds no .tar, .parquet, .arrow, .jsonl or .json file")


def of_one_format(names: Sequence[str]) -> list[str]:
    """The files of rows among the names that have the first format of which there are any."""
    for suffix in _SUFFIXES:
        # What ``datasets`` caches beside its files repeats their rows.
        if found := [n for n in names if n.lower().endswith(suffix) and not _CACHE_FILE.fullmatch(n)]:
            return found
    return []


def _open_file(path: Location, groups: RowGroups) -> RowFile:
    name = str(path).lower()
    if name.endswith((".tar", ".tar.gz", ".tgz")):
        return TarFile(path)
    if name.endswith(".arrow") and isinstance(path, Path):
        return ArrowFile(path)
    if name.endswith(".parquet") or (stamp_of(path)[0] and read_blob(Blob(str(path)), 0, 4) == b"PAR1"):
        return ParquetFile(path, groups)
    return JsonFile(path)


def file_digest(path: Location) -> int:
    """A digest of a file's size and both its ends, which is quick for any size."""
    blob, size = Blob(str(path)), stamp_of(path)[0]
    starts = (0, max(0, size - _SAMPLED_BYTES)) if size else ()
    return digest(size, *(read_blob(blob, at, min(size, _SAMPLED_BYTES)) for at in starts))
