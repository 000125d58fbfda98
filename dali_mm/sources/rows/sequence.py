"""Reads rows from a Python object: a list, a Hugging Face dataset, or what a registered source opens."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import getitem
from typing import Any

from dali_mm.errors import DataError
from dali_mm.sources.rows.fields import present_fields
from dali_mm.sources.rows.parquet_file import row_of
from dali_mm.util.parent_calls import ParentFunction


class SequenceTable:
    """Presents any object that has a length and can be indexed as a table of rows."""

    def __init__(self, name: str, rows: Any) -> None:
        self._name = name
        self.blocks = [len(rows)]
        self.scene_names: list[str] | None = None
        """The name of each row's scene, if that is known without reading the rows."""
        self.fingerprint = str(getattr(rows, "fingerprint", None) or getattr(rows, "_fingerprint", ""))
        # In Arrow format, a dataset returns the bytes of an image without decoding them.
        # A dataset with a user's transform keeps its format, so that the transform still runs.
        self._is_arrow = hasattr(rows, "with_format") and rows.format["type"] != "custom"
        read = partial(getitem, rows.with_format("arrow") if self._is_arrow else rows)
        # Without a fingerprint, nothing says that a fork's copy of the rows would stay true.
        self._read = read if self.fingerprint else ParentFunction(read)
        if not len(self):
            raise DataError(f"{name}: holds no rows")

    def __len__(self) -> int:
        """Returns the number of rows."""
        return sum(self.blocks)

    @contextmanager
    def row(self, number: int) -> Iterator[Mapping[str, Any]]:
        """Yields the row without its null fields. A ``DataError`` in the block gains the table's name."""
        try:
            row = self._read(number)
            yield present_fields(row_of(row, 0) if self._is_arrow else row)
        except DataError as error:
            raise DataError(f"{self._name}: {error}", error.reason) from error.__cause__
