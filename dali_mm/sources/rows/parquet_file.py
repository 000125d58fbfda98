"""Reads Parquet files one row group at a time."""

import inspect
import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from typing import Any

from dali_mm.core.media import Blob
from dali_mm.core.sample import WINDOW_BLOCKS
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.sources.rows.arrow_values import restored_row
from dali_mm.storage.cache import cache_folder
from dali_mm.storage.files import open_blob
from dali_mm.storage.locations import Location
from dali_mm.util.limits import Limit

MEMORY_BYTES = 1 << 28

_in_memory: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()
"""The tables that are held in memory, by their id and their number of bytes."""


class RowGroups:
    """An LRU cache of the row groups in a shuffle window, so that each is read about once per epoch."""

    def __init__(self) -> None:
        self._read = lru_cache(maxsize=WINDOW_BLOCKS)(_read_group)
        self._locks: dict[int, threading.Lock] = defaultdict(threading.Lock)  # A fork needs its own.

    def get(self, path: Location, group: int) -> Any:
        """Returns a row group as an Arrow table, or the error message if it cannot be read."""
        with self._locks[os.getpid()]:  # Threads that need the same group would each fetch it.
            return self._read(path, group)


class ParquetFile:
    """A Parquet file, whose ``blocks`` are the numbers of rows in its row groups."""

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
                raise ValueError(
                    "the row counts of its row groups are negative or do not add up to its total"
                )
        except (OSError, ValueError, arrow.ArrowException) as error:
            raise DataError(f"{path}: not a readable Parquet file: {error}", Reason.BAD_FILE) from None
        self._starts = [0, *accumulate(self.blocks)]

    def row(self, number: int) -> Any:
        """Returns the row with this number as a dict, reading its row group unless that is cached."""
        group = bisect_right(self._starts, number) - 1
        table = self._groups.get(self.path, group)
        if isinstance(table, str):
            raise DataError(f"row group {group} is damaged: {table}", Reason.BAD_FILE)
        return row_of(table, number - self._starts[group])


def row_of(table: Any, number: int) -> Any:
    """Returns one row of an Arrow table as a dict.

    The row is validated first, because nothing has checked the offsets of a memory-mapped table.
    """
    try:
        row = table.slice(number, 1)
        row.validate(full=True)
        Limit.ROW_BYTES.check(row.nbytes, "the row", "bytes")
        return restored_row(row.to_pylist()[0], row.schema)
    except (ValueError, LookupError, OverflowError, TypeError, NotImplementedError) as error:
        raise DataError(f"the row is damaged: {error}") from None


def _read_group(path: Location, group: int) -> Any:
    """Returns a row group as an Arrow table, or the error message, so that a failure is cached too."""
    arrow = import_arrow(path)
    can_verify = "page_checksum_verification" in inspect.signature(arrow.parquet.ParquetFile).parameters
    options = {"page_checksum_verification": True} if can_verify else {}  # PyArrow has it from version 15.
    try:
        with open_blob(Blob(str(path))) as raw, arrow.parquet.ParquetFile(raw, **options) as file:
            Limit.FILE_BYTES.check(
                file.metadata.row_group(group).total_byte_size, path, "bytes in a row group"
            )
            table = file.read_row_group(group, use_threads=False)
    except (OSError, ValueError, arrow.ArrowException) as error:
        return str(error)
    return within_memory_limit(table)


def import_arrow(path: Location) -> Any:
    """Imports and returns PyArrow. If it is missing, raises a ``RecipeError`` that names ``path``."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise RecipeError(
            f"{path}: Parquet and Arrow need PyArrow; install dali-mm's `parquet` extra"
        ) from None
    return pyarrow


def within_memory_limit(table: Any) -> Any:
    """Returns an Arrow table as it is if there is room for it, and otherwise as a map of a temporary file.

    The file has no name, so its space is freed with the table even if the process is killed. If the cache's
    folder cannot be written, the table stays in memory.
    """
    import pyarrow

    size = table.get_total_buffer_size()
    if size + sum(reference.key[1] for reference in _in_memory.valuerefs()) > MEMORY_BYTES:
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=cache_folder()) as file:
                with pyarrow.ipc.new_file(file, table.schema) as writer:
                    writer.write_table(table)
                file.flush()
                with pyarrow.memory_map(f"/proc/self/fd/{file.fileno()}") as mapped:
                    return pyarrow.ipc.open_file(mapped).read_all()
    _in_memory[id(table), size] = table
    return table
