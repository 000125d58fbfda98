"""Recognises a file of rows by digests, and caches what a scan of it finds."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import deflate
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.storage.cache import cached_array
from dali_mm.storage.files import read_blob
from dali_mm.storage.locations import Location, stamp_of
from dali_mm.util.seeds import digest

_SAMPLED_BYTES = 1 << 16
_PIECE_BYTES = 1 << 22
_SAMPLES = 64
_CACHE_FROM_BYTES = 1 << 22


def file_digest(path: Location, size: int | None = None) -> int:
    """Returns a digest of a file's size and of its first and last bytes, which is fast for any size.

    With ``size``, it is the digest that the file would have if it ended there.
    """
    blob = Blob(str(path))
    size = stamp_of(path)[0] if size is None else size
    starts = (0, max(0, size - _SAMPLED_BYTES)) if size else ()
    return digest(size, *(read_blob(blob, start, min(size, _SAMPLED_BYTES)) for start in starts))


def contents_digest(path: Location, is_text: bool, starts: NDArray[np.int64] | None) -> int:
    """Returns a digest that changes with the order of a file's rows, without reading much of any media.

    It covers all of a file of text, the ``starts`` of a tar's rows, and samples of an Arrow file. The footer
    of a Parquet file, which describes its row groups, is part of ``file_digest``.
    """
    if starts is not None:
        return digest(deflate.crc32(starts.tobytes()))
    if not (is_text or str(path).lower().endswith(".arrow")):
        return 0
    stamp, blob = stamp_of(path), Blob(str(path))
    size = stamp[0]
    step, length = (
        (_PIECE_BYTES, _PIECE_BYTES) if is_text else (max(size // _SAMPLES, _SAMPLED_BYTES), _SAMPLED_BYTES)
    )

    def crcs() -> Iterator[NDArray[np.int64]]:
        pieces = (read_blob(blob, start, min(length, size - start)) for start in range(0, size, step))
        yield np.array([*map(deflate.crc32, pieces)], np.int64)

    return digest(cached_for_file(f"contents of {path}", stamp, crcs).tolist())


def cached_for_file(
    path: Location, stamp: tuple[Any, ...], scan: Callable[[], Iterable[NDArray[np.int64]]]
) -> NDArray[np.int64]:
    """Returns the numbers that ``scan`` yields, as one array.

    The array is cached on disk if the file is large and its stamp holds more than its size, since the size
    alone cannot show that the file has changed.
    """
    if stamp[0] < _CACHE_FROM_BYTES or len(stamp) == 1:
        return np.concatenate(list(scan()))
    return cached_array(path, stamp, np.int64, scan)
