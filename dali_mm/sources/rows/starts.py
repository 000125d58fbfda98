"""Where each row of a file starts."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.storage.cache import cached_array
from dali_mm.storage.locations import Location

_CACHE_FROM_BYTES = 1 << 22


def row_starts(
    path: Location, stamp: tuple[Any, ...], scan: Callable[[], Iterable[NDArray[np.int64]]]
) -> NDArray[np.int64]:
    """What ``scan`` yields. It is cached if the file is large and its stamp tells more than its size."""
    if stamp[0] < _CACHE_FROM_BYTES or len(stamp) == 1:
        return np.concatenate(list(scan()))
    return cached_array(path, stamp, np.int64, scan)
