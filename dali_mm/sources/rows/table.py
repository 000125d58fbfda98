"""One file of rows, or a folder of them, as one table."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

from dali_mm.core.media import Blob
from dali_mm.core.seeds import digest
from dali_mm.errors import DataError
from dali_mm.sources.rows.json_file import JsonFile
from dali_mm.sources.rows.parquet_file import ParquetFile, RowGroups
from dali_mm.storage.files import list_folder, read_blob

_SAMPLED_BYTES = 1 << 16


class RowFile(Protocol):
    path: Path
    blocks: Sequence[int]

    def row(self, number: int) -> Any: ...


class Rows(Protocol):
    @property
    def blocks(self) -> Sequence[int]: ...

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def row(self, number: int) -> AbstractContextManager[Mapping[str, Any]]:
        """The row without its null fields. A ``DataError`` inside the block gains the name of its file."""


class Table:
    def __init__(self, *paths: Path) -> None:
        groups, files = RowGroups(), [file for path in paths for file in row_files(path)]
        self._files: list[RowFile] = [
            ParquetFile(file, groups) if _is_parquet(file) else JsonFile(file) for file in files
        ]
        self._starts = [0, *accumulate(sum(file.blocks) for file in self._files)]
        if not len(self):
            raise DataError(f"{paths[0]}: holds no rows")
        self.blocks: Sequence[int] = [len(self)]  # Any line of JSON is as cheap to read as any other.
        if any(isinstance(file, ParquetFile) for file in self._files):
            self.blocks = [block for file in self._files for block in file.blocks if block]
        self.fingerprint = f"{digest(len(self), *(_ends(file.path) for file in self._files)):016x}"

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


def present_fields(row: object) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise DataError(f"a row must be an object, not {row!r:.40}")
    return {key: value for key, value in row.items() if value is not None}


def row_files(path: Path) -> list[Path]:
    """A folder's files of one format alone, since a ``.json`` beside the others is usually their summary."""
    if not path.is_dir():
        return [path]
    files = [Path(entry.path) for entry in list_folder(path) if entry.is_file()]
    for suffix in (".parquet", ".jsonl", ".json"):
        if found := [file for file in files if file.suffix.lower() == suffix]:
            return found
    raise DataError(f"{path}: holds no .parquet, .jsonl or .json file")


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" or read_blob(Blob(str(path)), 0, 4) == b"PAR1"


def _ends(path: Path) -> int:
    """A digest of a file's size and both its ends, which is quick for any size."""
    blob, size = Blob(str(path)), path.stat().st_size
    return digest(size, *(read_blob(blob, at, _SAMPLED_BYTES) for at in (0, max(0, size - _SAMPLED_BYTES))))
