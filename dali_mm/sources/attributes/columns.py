"""Parses single lines of a CSV file by the column names in its header."""

import csv
from collections.abc import Sequence
from pathlib import Path

from dali_mm.errors import DataError, Reason
from dali_mm.util.parsing import decode_text


class Columns:
    """The columns of a CSV file, as its header line names them.

    The separator may be a comma, a semicolon or a tab. Names may come in any case and order, and whitespace
    around cells is ignored. ``others`` holds the indices of the named columns that are not in ``wanted``.
    """

    def __init__(self, path: Path, header: bytes, wanted: Sequence[str]) -> None:
        self._separator = max(",;\t", key=decode_text(header, path, errors="replace").count)
        names = [name.casefold() for name in self._cells(header)]
        if missing := [name for name in wanted if name.casefold() not in names]:
            raise DataError(f"{path}: its first line must name a column {missing[0]!r}", Reason.BAD_FILE)
        self._wanted = [names.index(name.casefold()) for name in wanted]
        self._count = len(names)
        self.others = [index for index, name in enumerate(names) if name and index not in self._wanted]

    def split(self, line: bytes) -> tuple[list[str], list[str]]:
        """Returns a line's wanted cells and those of its other named columns. Missing cells are empty."""
        cells = self._cells(line) + [""] * self._count
        return [cells[index] for index in self._wanted], [cells[index] for index in self.others]

    def _cells(self, line: bytes) -> list[str]:
        text = decode_text(line, "a line", errors="replace").rstrip("\r\n")
        try:
            return [
                cell.strip()
                for cell in next(csv.reader([text], delimiter=self._separator, skipinitialspace=True))
            ]
        except csv.Error:
            return []
