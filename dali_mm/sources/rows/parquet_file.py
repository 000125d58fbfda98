"""Parquet files, read a row group at a time."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import accumulate
from typing import Any

from dali_mm.core.media import Blob
from dali_mm.core.options import is_url
from dali_mm.core.sample import WINDOW_BLOCKS
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.storage.files import open_blob
from dali_mm.storage.places import Place


class RowGroups:
    """The row groups of a table's shuffling window, kept so that each is read about once an epoch."""

    def __init__(self) -> None:
        self.get = lru_cache(maxsize=WINDOW_BLOCKS)(_read_group)


class ParquetFile:
    def __init__(self, path: Place, groups: RowGroups) -> None:
        self.path = path
        self._groups = groups
        arrow = import_arrow(path)
        try:
            with _opened(path) as file:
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
        try:
            return table.slice(number - self._starts[group], 1).to_pylist()[0]
        except (ValueError, IndexError, OverflowError) as error:
            raise DataError(f"the row is damaged: {error}") from None


def _read_group(path: Place, group: int) -> Any:
    """The group's table, or why it cannot be read, so that the failure is remembered too."""
    arrow = import_arrow(path)
    try:
        with _opened(path) as raw, arrow.parquet.ParquetFile(raw, page_checksum_verification=True) as file:
            return file.read_row_group(group, use_threads=False)
    except (OSError, ValueError, arrow.ArrowException) as error:
        return str(error)


def _opened(path: Place) -> AbstractContextManager[Any]:
    return open_blob(Blob(str(path))) if is_url(path) else nullcontext(path)


def import_arrow(path: Place) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise RecipeError(
            f"{path}: Parquet and Arrow need PyArrow; install dali-mm's `parquet` extra"
        ) from None
    return pyarrow
