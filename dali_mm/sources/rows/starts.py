"""Caches what a scan of a file of rows finds, such as the byte offsets at which its rows start."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.storage.cache import cached_array
from dali_mm.storage.locations import Location

_CACHE_FROM_BYTES = 1 << 22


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
