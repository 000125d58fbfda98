"""Measures the rows of a source in blocks, which ranks can share and the cache can keep."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from dali_mm.core.media import Clip
from dali_mm.core.sample import Source
from dali_mm.core.step import Item
from dali_mm.errors import DataError
from dali_mm.plan.items import ItemBuilder
from dali_mm.plan.row_sizes import DAMAGED, SIZE, Measured, measure_row
from dali_mm.recipe.options import is_url
from dali_mm.storage.cache import file_stamp
from dali_mm.storage.files import keeping_open
from dali_mm.util.parent_calls import map_calling_together
from dali_mm.util.seeds import digest
from dali_mm.util.threads import FETCHERS, Workers

_BLOCKS = 256
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 64, 8192
_VIDEO_THREADS, _ROWS_TOGETHER = 8, 32


@dataclass(frozen=True, slots=True)
class Block:
    """The sizes of consecutive rows, the local files of their pictures, and a digest of the files' stamps."""

    sizes: NDArray[np.void]
    files: list[str]
    stamps: int

    @property
    def checksum(self) -> int:
        """A number that changes with the sizes and with the stamps."""
        return digest(self.stamps, zlib.crc32(self.sizes.tobytes()))

    def encoded(self) -> bytes:
        """Returns the block as compressed bytes."""
        return zlib.compress(json.dumps([self.files, self.stamps]).encode() + b"\n" + self.sizes.tobytes(), 1)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Undoes ``encoded``."""
        files, _, sizes = zlib.decompress(data).partition(b"\n")
        return cls(np.frombuffer(sizes, SIZE), *json.loads(files))


class SourceBlocks:
    """Divides a source into blocks of rows. The division depends on nothing but the number of rows."""

    def __init__(self, name: str, source: Source, items: ItemBuilder, is_remote: bool) -> None:
        self.name, self._source, self._items, self._is_remote = name, source, items, is_remote
        self.block_rows = min(max(len(source) // _BLOCKS, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
        self.starts = range(0, len(source), self.block_rows)

    def rows_from(self, start: int) -> range:
        """Returns the indexes of the rows in the block that begins at ``start``."""
        return range(start, min(start + self.block_rows, len(self._source)))

    def measure(self, start: int, advance: Callable[[int], None]) -> Block:
        """Reads and lays out the rows of a block, and calls ``advance`` after each."""
        records: list[tuple[int, ...]] = []
        files: dict[str, None] = {}
        threads, rows = self._threads(start), self.rows_from(start)

        def measure(index: int) -> Measured:
            return measure_row(self._items, self.name, self._source, index, index - start)

        def add(measured: Measured) -> None:
            records.extend(measured.records)
            files.update(dict.fromkeys(_local_files(measured.items)))
            advance(1)

        with Workers(threads, "fetcher") as workers, keeping_open():
            if threads:
                for measured in workers.in_order(measure, rows):
                    add(measured)
            else:
                for first in range(0, len(rows), _ROWS_TOGETHER):
                    together = rows[first : first + _ROWS_TOGETHER]
                    map_calling_together(lambda index: add(measure(index)), together)
        records.sort(key=itemgetter(0))  # A row that needed fewer calls was added earlier.
        return Block(np.array(records, SIZE), list(files), _stamps(files))

    def is_current(self, start: int, block: Block) -> bool:
        """Returns False if a picture of the block has changed or is gone, or a damaged row is mended."""
        if _stamps(block.files) != block.stamps:
            return False
        for record in block.sizes[block.sizes["tokens"] == DAMAGED].tolist():
            offset = record[0]
            if measure_row(self._items, self.name, self._source, start + offset, offset).records != [record]:
                return False
        return True

    def _threads(self, start: int) -> int:
        """Returns the number of threads that help, which is 0 unless rows are slow to read."""
        if self._source.is_indexed:
            return 0
        if self._is_remote:
            return FETCHERS
        with suppress(DataError):
            turns = self._source.sample(self._source.row_at(start)).turns
            if any(isinstance(part, Clip) for turn in turns for part in turn.parts):
                return _VIDEO_THREADS
        return 0


def _local_files(items: Iterable[Item]) -> Iterator[str]:
    for blob in (render.image.blob for item in items for render in item.renders):
        if blob.data is None and blob.extent is None and not is_url(blob.name):
            yield blob.name


def _stamps(files: Iterable[str]) -> int:
    return digest([*map(file_stamp, files)])
