"""Lines of a CSV file, read one at a time by the names in its header."""

import csv
from collections.abc import Sequence
from pathlib import Path

from dali_mm.errors import DataError, Reason
from dali_mm.util.parsing import decode_text


class Columns:
    """Commas, semicolons or tabs; names in any case and order; blanks around cells."""

    def __init__(self, path: Path, header: bytes, wanted: Sequence[str]) -> None:
        self._separator = max(",;\t", key=decode_text(header, path, errors="replace").count)
        names = [name.casefold() for name in self._cells(header)]
        if missing := [name for name in wanted if name.casefold() not in names]:
            raise DataError(f"{path}: its first line must name a column {missing[0]!r}", Reason.BAD_FILE)
        self._wanted, self._count = [names.index(name.casefold()) for name in wanted], len(names)
        self.others = [place for place, name in enumerate(names) if name and place not in self._wanted]

    def split(self, line: bytes) -> tuple[list[str], list[str]]:
        """The wanted cells, and those of the other named columns. Absent ones are empty."""
        cells = self._cells(line) + [""] * self._count
        return [cells[place] for place in self._wanted], [cells[place] for place in self.others]

    def _cells(self, line: bytes) -> list[str]:
        text = decode_text(line, "a line", errors="replace").rstrip("\r\n")
        try:
            return [
                cell.strip()
                for cell in next(csv.reader([text], delimiter=self._separator, skipinitialspace=True))
            ]
        except csv.Error:
            return []
