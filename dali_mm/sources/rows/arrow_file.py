"""Arrow files, as ``datasets`` saves them. They are mapped, so any row is as cheap to read as any other."""

from pathlib import Path
from typing import Any

from dali_mm.errors import DataError, Reason
from dali_mm.sources.rows.parquet_file import import_arrow, row_of


class ArrowFile:
    def __init__(self, path: Path) -> None:
        self.path, arrow = path, import_arrow(path)
        try:
            mapped = arrow.memory_map(str(path))
            open_ = arrow.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else arrow.ipc.open_stream
            self._table = open_(mapped).read_all()
        except (OSError, ValueError, arrow.ArrowException) as error:
            raise DataError(f"{path}: not a readable Arrow file: {error}", Reason.BAD_FILE) from None
        self.blocks = [len(self._table)]

    def row(self, number: int) -> Any:
        return row_of(self._table, number)
