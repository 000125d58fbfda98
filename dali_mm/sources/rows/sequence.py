"""Rows that are already an object: a list, a Hugging Face dataset, or what a registered source opens."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dali_mm.errors import DataError
from dali_mm.sources.fields import present_fields
from dali_mm.sources.rows.parquet_file import row_of


class SequenceTable:
    def __init__(self, name: str, rows: Any) -> None:
        self._name = name
        self.blocks = [len(rows)]
        self.fingerprint = str(getattr(rows, "fingerprint", None) or getattr(rows, "_fingerprint", ""))
        # As Arrow, a dataset gives an image's bytes and does not decode them. A user's transform is kept.
        self._is_arrow = hasattr(rows, "with_format") and rows.format["type"] != "custom"
        self._rows = rows.with_format("arrow") if self._is_arrow else rows
        if not len(self):
            raise DataError(f"{name}: holds no rows")

    def __len__(self) -> int:
        return self.blocks[0]

    @contextmanager
    def row(self, number: int) -> Iterator[Mapping[str, Any]]:
        try:
            row = self._rows[number]
            yield present_fields(row_of(row, 0) if self._is_arrow else row)
        except DataError as error:
            raise DataError(f"{self._name}: {error}", error.reason) from error.__cause__
