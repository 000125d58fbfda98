"""Writes and checks the index of a shard, and caches all indexes of a folder as one array.

An index holds the record of each row, the end offset of each record as a uint64, the tar's size as a uint64,
and a CRC-32 of all that. The CRC is seeded with the shard's number and the manifest's ``run``, so that an
index cannot be mistaken for that of another shard. Numbers are little-endian.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import deflate
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.sources.prepared.manifest import Manifest, shard_names
from dali_mm.storage.cache import cached_array
from dali_mm.storage.files import read_blob
from dali_mm.storage.locations import Location, inside, stamps_of
from dali_mm.util.limits import Limit
from dali_mm.util.threads import Workers

_TRAILER = struct.Struct("<QI")
_READS_IN_FLIGHT = 16
_FIRST_RUN_OF_NAMES = 8192


def index_crc(body: bytes | memoryview, manifest: Manifest, shard: int) -> int:
    """Returns the CRC-32 of an index's body, seeded with the shard's number and the manifest's run."""
    return int(deflate.crc32(body, deflate.crc32(f"{shard} {manifest.run}".encode(errors="replace"))))


def index_bytes(records: Sequence[bytes], tar_size: int, manifest: Manifest, shard: int) -> bytes:
    """Returns the contents of a shard's index file."""
    body = b"".join([*records, np.array([*accumulate(map(len, records)), tar_size], "<u8").tobytes()])
    return body + struct.pack("<I", index_crc(body, manifest, shard))


def checked_index(folder: Location, manifest: Manifest, shard: int, tar_size: int) -> bytes:
    """Returns the contents of a shard's index file, after checking them.

    Raises ``DataError`` if the index is damaged, or if it was written for a tar of another size than
    ``tar_size``.
    """
    tar, name = (inside(folder, name) for name in shard_names(shard))
    data = read_blob(Blob(str(name)))
    size, crc = _TRAILER.unpack(data[-_TRAILER.size :].rjust(_TRAILER.size))
    remedy = "run `dali-mm prepare` again to repair it"
    min_bytes = 8 * len(manifest.rows_of(shard)) + _TRAILER.size
    if len(data) < min_bytes or crc != index_crc(memoryview(data)[:-4], manifest, shard):
        raise DataError(f"{name}: the index is damaged, or another shard's; {remedy}", Reason.BAD_FILE)
    if size != tar_size:
        raise DataError(f"{tar}: it has {tar_size} bytes, not {size}; {remedy}", Reason.BAD_FILE)
    return data


def _stamps_of_shards(folder: Location, manifest: Manifest) -> dict[str, tuple[Any, ...]]:
    """Returns the stamp of each tar and index by name. Raises ``DataError`` if one of them is missing."""
    names = (name for shard in range(manifest.shards) for name in shard_names(shard))
    stamps: dict[str, tuple[Any, ...]] = {}
    # A damaged manifest may claim billions of shards, so the names are asked for in growing runs.
    while run := list(islice(names, max(_FIRST_RUN_OF_NAMES, len(stamps)))):
        stamps |= stamps_of(folder, run)
        if missing := [name for name in run if name not in stamps]:
            raise DataError(
                f"{folder}: `dali-mm prepare` has not finished: {missing[0]} is missing; run it again",
                Reason.MISSING_FILE,
            )
    return stamps


class Index:
    """The records of all rows of a prepared folder, memory-mapped from the cache."""

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        Limit.INDEX_ENTRIES.check(manifest.rows, folder, "rows")
        self._manifest = manifest
        stamps = _stamps_of_shards(folder, manifest)
        names = [shard_names(shard) for shard in range(manifest.shards)]

        def read(shard: int) -> NDArray[np.uint8]:
            data = checked_index(folder, manifest, shard, stamps[names[shard][0]][0])
            return np.frombuffer(data, np.uint8)

        def pieces() -> Iterator[NDArray[np.uint8]]:
            with Workers(_READS_IN_FLIGHT, "fetcher") as fetchers:
                yield from fetchers.in_order(read, range(len(names)))

        self._bounds = [0, *accumulate(stamps[index][0] for _, index in names)]
        stamp = manifest.model_dump_json(), [(stamps[tar], stamps[index]) for tar, index in names]
        self._bytes = cached_array(folder, stamp, np.uint8, pieces)

    def record(self, row: int) -> tuple[int, NDArray[np.uint8]]:
        """Returns the number of the shard that holds a row, and the bytes of the row's record."""
        shard, row_in_shard = divmod(row, self._manifest.rows_per_shard)
        index = self._bytes[self._bounds[shard] : self._bounds[shard + 1]]
        return shard, record_in(index, len(self._manifest.rows_of(shard)), row_in_shard)


def record_in(index: NDArray[np.uint8], rows: int, row: int) -> NDArray[np.uint8]:
    """Returns one record from the bytes of an index that has so many rows."""
    ends = index[len(index) - _TRAILER.size - 8 * rows : -_TRAILER.size].view("<u8")
    return index[ends[row - 1] if row else 0 : ends[row]]
