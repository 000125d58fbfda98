"""Presents row files, or folders of them, as one table."""

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

from dali_mm.core.media import Blob
from dali_mm.core.sample import Source
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.recipe.options import is_url
from dali_mm.sources.rows.arrow_file import ArrowFile
from dali_mm.sources.rows.datasets_files import CONVERTED_SUFFIXES, ConvertedFile
from dali_mm.sources.rows.fields import present_fields
from dali_mm.sources.rows.file_caches import contents_digest, file_digest
from dali_mm.sources.rows.folders import SUFFIXES, row_files
from dali_mm.sources.rows.json_file import JsonFile
from dali_mm.sources.rows.media_keys import media_key, media_of
from dali_mm.sources.rows.options import RowOptions, Transform
from dali_mm.sources.rows.parquet_file import ParquetFile, RowGroups
from dali_mm.sources.rows.sequence import SequenceTable
from dali_mm.sources.rows.tar_file import TarFile
from dali_mm.sources.selection.paths import Paths, Several
from dali_mm.storage.files import read_blob
from dali_mm.storage.locations import Location, stamp_of
from dali_mm.storage.zip_paths import split_at_zip
from dali_mm.util.limits import Limit
from dali_mm.util.seeds import digest
from dali_mm.util.threads import Workers

_OPENED_AT_ONCE = 16
_MAX_LINE_BREAK_BYTES = 8


class RowFile(Protocol):
    """One file whose rows can be read by number."""

    @property
    def path(self) -> Location:
        """The location of the file."""

    @property
    def blocks(self) -> Sequence[int]:
        """The lengths of the runs of rows that are cheap to read together."""

    def row(self, number: int) -> Any:
        """Returns the row with this number in the file."""


class Rows(Protocol):
    """A table whose rows can be read by number."""

    @property
    def blocks(self) -> Sequence[int]:
        """The lengths of the runs of rows that are cheap to read together."""

    @property
    def fingerprint(self) -> str:
        """A string that changes with the rows, but not with their location. It may be empty."""

    def __len__(self) -> int:
        """Returns the number of rows."""

    def row(self, number: int) -> AbstractContextManager[Mapping[str, Any]]:
        """Yields the row without its null fields. A ``DataError`` in the block gains the file's name."""


class RowSource(Source):
    """A source with a sample for each row of a table."""

    def __init__(self, table: Rows, options: RowOptions, paths: Paths) -> None:
        self.blocks, self.fingerprint = table.blocks, table.fingerprint
        self.reads_whole_blocks = isinstance(table, Table) and table.has_row_groups
        self.has_transform = options.transform is not None
        self._files = table if isinstance(table, Table) else None
        self._table = transformed(table, options, paths)
        self.contents = self._files.contents if self._files else 0
        self.has_shared_keys = isinstance(table, Table | SequenceTable)
        self._columns = getattr(options, "columns", None) or {}
        self._key_roots = paths.media_roots(getattr(options, "media_root", None), options.path)

    @property
    def files(self) -> Sequence[Location]:
        """The files of rows. There are none if the rows are Python objects or in a token store."""
        return self._files.paths if self._files else ()

    def earlier_fingerprints(self, rows: int) -> Iterable[str]:
        """Returns the fingerprints from before rows were appended."""
        return self._files.earlier_fingerprints(rows) if self._files else ()

    def shared_keys(self, row: int) -> list[str]:
        """Returns a name for each picture and video of a row."""
        with self._table.row(row) as fields:
            return [media_key(medium, self._key_roots) for medium in media_of(fields, self._columns)]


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
    if options.transform is None:
        return rows
    return _TransformedRows(rows, Transform(options.transform, paths.where))


class Table:
    """The rows of several files or folders, numbered consecutively."""

    def __init__(
        self,
        *paths: Location,
        row_groups: RowGroups | None = None,
        all_members: bool = False,
        excluded_rows: Mapping[Location, Collection[int]] | None = None,
    ) -> None:
        """With ``all_members``, a tar's row has a key such as ``.npy`` for each unread member."""
        groups = row_groups or RowGroups()
        files = [file for path in paths for file in row_files(path)]
        with Workers(_OPENED_AT_ONCE, "fetcher") as workers:
            self._files = list(
                workers.in_order(partial(_open_file, groups=groups, all_members=all_members), files)
            )
            self._digests, contents = zip(*workers.in_order(_digests, self._files), strict=True)
        self.contents, self._excluded_rows = digest(contents), excluded_rows or {}
        self._starts = [0, *accumulate(sum(file.blocks) for file in self._files)]
        Limit.INDEX_ENTRIES.check(self._starts[-1], paths[0], "rows")
        if not len(self):
            raise DataError(f"{paths[0]}: holds no rows")
        self.blocks: Sequence[int] = [len(self)]  # Outside Parquet, all rows are equally cheap to read.
        self.has_row_groups = any(isinstance(file, ParquetFile) for file in self._files)
        if self.has_row_groups:
            self.blocks = [block for file in self._files for block in file.blocks if block]
        self.fingerprint = f"{digest(len(self), *self._digests):016x}"
        self.paths = files

    def earlier_fingerprints(self, rows: int) -> Iterator[str]:
        """Yields the fingerprints from before files were added, or lines appended, after that many rows."""
        if rows > len(self):
            return
        index = bisect_left(self._starts, rows) - 1
        file, rows_in_file, before = self._files[index], rows - self._starts[index], self._digests[:index]
        if rows == self._starts[index + 1]:
            yield f"{digest(rows, *before, self._digests[index]):016x}"
        if isinstance(file, JsonFile):
            # Whoever appended may have added the line break that the file lacked.
            end = file.offset_of(rows_in_file)
            start = max(0, end - _MAX_LINE_BREAK_BYTES)
            tail = read_blob(Blob(str(file.path)), start, end - start)
            for size in range(end, start + len(tail.rstrip()) - 1, -1):
                yield f"{digest(rows, *before, file_digest(file.path, size)):016x}"

    def __len__(self) -> int:
        """Returns the number of rows in all files."""
        return self._starts[-1]

    @contextmanager
    def row(self, number: int) -> Iterator[Mapping[str, Any]]:
        """Yields the row without its null fields. A ``DataError`` in the block gains the file's name."""
        index = bisect_right(self._starts, number) - 1
        file = self._files[index]
        try:
            if self._excluded_rows and number - self._starts[index] in self._excluded_rows.get(file.path, ()):
                raise DataError("the dataset's split.yaml excludes the row", Reason.FILTERED)
            yield present_fields(file.row(number - self._starts[index]))
        except DataError as error:
            raise DataError(f"{self.location_of(number)}: {error}", error.reason) from error.__cause__
        except RecipeError as error:
            raise RecipeError(f"{file.path}: {error}") from None

    def location_of(self, number: int) -> str:
        """Returns the file of a row, with the row's number in that file if the two numbers differ."""
        index = bisect_right(self._starts, number) - 1
        row_in_file = f", row {number - self._starts[index]} of this file" if index else ""
        return f"{self._files[index].path}{row_in_file}"


def open_rows(path: Any, paths: Paths, key: str = "path", *, all_members: bool = False) -> Rows:
    """Opens a recipe value as a table: local or remote files and folders, or the rows themselves."""
    if names_files(path, paths):
        return Table(
            *paths.expanded(key, path),
            row_groups=paths.row_groups,
            all_members=all_members,
            excluded_rows=paths.excluded_rows,
        )
    return SequenceTable(f"{paths.where}.{key}", path)


def names_files(path: Any, paths: Paths) -> bool:
    """Returns whether a recipe value names files, as opposed to holding the rows themselves.

    A list of strings may also be rows of text, so it names files only if every entry looks like a path.
    """
    if isinstance(path, list | tuple):
        return bool(path) and all(_looks_like_a_path(entry, paths) for entry in path)
    return isinstance(path, Location | Several)


def _looks_like_a_path(entry: object, paths: Paths) -> bool:
    if not isinstance(entry, str):
        return isinstance(entry, os.PathLike)
    if entry.lower().endswith(SUFFIXES) or is_url(entry):
        return True
    if "/" in entry and not re.search(r"[\s<]", entry):
        return True  # Even if it does not exist, so that a mistyped path is reported and not trained on.
    return bool(entry) and "\0" not in entry and any(map(os.path.isdir, paths.matches(Path(entry))))


def _open_file(path: Location, groups: RowGroups, all_members: bool) -> RowFile:
    name = str(path).lower()
    if split_at_zip(f"{path}/")[1] is not None:
        raise DataError(f"{path}: only scenes are read from a zip; unpack the rows", Reason.UNSUPPORTED)
    if name.endswith((".tar", ".tar.gz", ".tgz")):
        return TarFile(path, all_members)
    if name.endswith(CONVERTED_SUFFIXES) or (isinstance(path, Path) and path.is_dir()):
        return ConvertedFile(path)
    if name.endswith(".arrow") and isinstance(path, Path):
        return ArrowFile(path)
    if name.endswith(".parquet") or (stamp_of(path)[0] and read_blob(Blob(str(path)), 0, 4) == b"PAR1"):
        return ParquetFile(path, groups)
    return JsonFile(path)


def _digests(file: RowFile) -> tuple[int, int]:
    """Returns a file's part of the fingerprint, and its part of the contents."""
    if isinstance(file, ConvertedFile) and os.path.isdir(file.path):
        return file.folder_digest(), 0
    is_text = isinstance(file, JsonFile | ConvertedFile)
    return file_digest(file.path), contents_digest(
        file.path, is_text, file.starts if isinstance(file, TarFile) else None
    )
