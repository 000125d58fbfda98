"""The index of a shard, and all of a folder's as one array in the cache.

An index is each row's record, the end of each as a uint64, the tar's size as a uint64, and the CRC-32 of all
that after the shard's number and the manifest's origin, so that it passes for no other. Numbers are
little-endian.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate

import deflate
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.sources.prepared.manifest import Manifest, shard_names
from dali_mm.storage.cache import cached_array
from dali_mm.storage.files import read_blob
from dali_mm.storage.locations import Location, inside, stamps_in
from dali_mm.util.limits import Limit
from dali_mm.util.threads import Workers

_TRAILER = struct.Struct("<QI")
_READS_IN_FLIGHT = 16


def index_crc(body: bytes | memoryview, manifest: Manifest, shard: int) -> int:
    return int(deflate.crc32(body, deflate.crc32(f"{shard} {manifest.origin}".encode(errors="replace"))))


def index_bytes(records: Sequence[bytes], tar_size: int, manifest: Manifest, shard: int) -> bytes:
    body = b"".join([*records, np.array([*accumulate(map(len, records)), tar_size], "<u8").tobytes()])
    return body + struct.pack("<I", index_crc(body, manifest, shard))


def checked_index(folder: Location, manifest: Manifest, shard: int, tar_size: int) -> bytes:
    """Raises unless it is whole, and its tar has the size that it was written with."""
    tar, name = (inside(folder, name) for name in shard_names(shard))
    data = read_blob(Blob(str(name)))
    size, crc = _TRAILER.unpack(data[-_TRAILER.size :].rjust(_TRAILER.size))
    again = "run `dali-mm prepare` again to mend it"
    least = 8 * len(manifest.rows_of(shard)) + _TRAILER.size
    if len(data) < least or crc != index_crc(memoryview(data)[:-4], manifest, shard):
        raise DataError(f"{name}: the index is damaged, or another shard's; {again}", Reason.BAD_FILE)
    if size != tar_size:
        raise DataError(f"{tar}: it has {tar_size} bytes, not {size}; {again}", Reason.BAD_FILE)
    return data


class Index:
    def __init__(self, folder: Location, manifest: Manifest) -> None:
        Limit.INDEX_ENTRIES.check(manifest.rows, folder, "rows")
        self._manifest, stamps, names = manifest, stamps_in(folder), []
        for shard in range(manifest.shards):
            names.append(shard_names(shard))
            if absent := [name for name in names[-1] if name not in stamps]:
                raise DataError(
                    f"{folder}: `dali-mm prepare` has not finished: {absent[0]} is missing; run it again",
                    Reason.MISSING_FILE,
                )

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
        """With the number of its shard."""
        shard, place = divmod(row, self._manifest.rows_per_shard)
        own = self._bytes[self._bounds[shard] : self._bounds[shard + 1] - _TRAILER.size]
        ends = own[len(own) - 8 * len(self._manifest.rows_of(shard)) :].view("<u8")
        return shard, own[ends[place - 1] if place else 0 : ends[place]]
