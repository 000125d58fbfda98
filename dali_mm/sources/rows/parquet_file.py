"""Parquet files, read a row group at a time."""

import inspect
import threading
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

from dali_mm.core.media import Blob
from dali_mm.core.sample import WINDOW_BLOCKS
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.storage.files import open_blob
from dali_mm.storage.locations import Location
from dali_mm.util.limits import Limit


class RowGroups:
    """The row groups of a table's shuffling window, kept so that each is read about once an epoch."""

    def __init__(self) -> None:
        self._read, self._lock = lru_cache(maxsize=WINDOW_BLOCKS)(_read_group), threading.Lock()

    def get(self, path: Location, group: int) -> Any:
        with self._lock:  # Else rows that are read at once would each fetch their group.
            return self._read(path, group)


class ParquetFile:
    def __init__(self, path: Location, groups: RowGroups) -> None:
        self.path = path
        self._groups = groups
        arrow = import_arrow(path)
        try:
            with open_blob(Blob(str(path))) as file:
                metadata = arrow.parquet.read_metadata(file)
            self.blocks: Sequence[int] = [
                metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)
            ]
            if min(self.blocks, default=0) < 0 or sum(self.blocks) != metadata.num_rows:
                raise ValueError("its counts of rows disagree")
        except (OSError, ValueError, arrow.ArrowException) as error:
            raise DataError(f"{path}: not a readable Parquet file: {error}", Reason.BAD_FILE) from None
        self._starts = [0, *accumulate(self.blocks)]

    def row(self, number: int) -> Any:
        group = bisect_right(self._starts, number) - 1
        table = self._groups.get(self.path, group)
        if isinstance(table, str):
            raise DataError(f"row group {group} is damaged: {table}", Reason.BAD_FILE)
        return row_of(table, number - self._starts[group])


def row_of(table: Any, number: int) -> Any:
    """Of an Arrow table, whose offsets nothing has checked yet if it was mapped from a file."""
    try:
        (row := table.slice(number, 1)).validate(full=True)
        Limit.ROW_BYTES.check(row.nbytes, "the row", "bytes")
        return row.to_pylist()[0]
    except (ValueError, LookupError, OverflowError, TypeError, NotImplementedError) as error:
        raise DataError(f"the row is damaged: {error}") from None


def _read_group(path: Location, group: int) -> Any:
    """The group's table, or why it cannot be read, so that the failure is remembered too."""
    arrow = import_arrow(path)
    can_verify = "page_checksum_verification" in inspect.signature(arrow.parquet.ParquetFile).parameters
    options = {"page_checksum_verification": True} if can_verify else {}  # PyArrow has it from version 15.
    try:
        with open_blob(Blob(str(path))) as raw, arrow.parquet.ParquetFile(raw, **options) as file:
            Limit.FILE_BYTES.check(
                file.metadata.row_group(group).total_byte_size, path, "bytes in a row group"
            )
            return file.read_row_group(group, use_threads=False)
    except (OSError, ValueError, arrow.ArrowException) as error:
        return str(error)


def import_arrow(path: Location) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise RecipeError(
            f"{path}: Parquet and Arrow need PyArrow; install dali-mm's `parquet` extra"
        ) from None
    return pyarrow
