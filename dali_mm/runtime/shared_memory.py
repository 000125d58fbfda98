"""Passes values from a fork to its parent through shared memory, without copying their large arrays."""

import mmap
import pickle
import threading
import weakref
from collections import deque
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.render.host.buffers import BufferPool
from dali_mm.runtime.pickling import pickled

_ADDRESS_SPACE = 1 << 38
"""Only the pages that are written take memory."""
_MAP_NORESERVE = 0x4000
_MAX_COPIED_BYTES = 1 << 19
"""The parent gets a copy of its own of any array up to this size that is not in shared memory already."""
_ARRAYS_IN_A_PARCEL = 4


class Extent(NamedTuple):
    """A part of the memory that the fork has lent to its parent."""

    number: int
    start: int
    size: int


Parcel = list[Extent]
"""Says where a value lies. The first extent has its pickle, and the others have its large arrays."""


class SharedMemory:
    """Memory that is made before a fork. The fork allocates and packs, and the parent unpacks.

    Each array is lent by itself, so that a user who keeps a batch's masks does not keep its pixels.
    """

    def __init__(self, spare: int) -> None:
        self._memory = mmap.mmap(-1, _ADDRESS_SPACE, mmap.MAP_SHARED | _MAP_NORESERVE)
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._end, self._allocating, self._numbers = 0, threading.Lock(), count()
        self._for_pickles, self._for_arrays = BufferPool(spare), BufferPool(_ARRAYS_IN_A_PARCEL * spare)
        self._held: dict[int, Any] = {}
        """By the number of each extent in use: in the fork its array, and in the parent the extent."""
        self._returned: deque[int] = deque()

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Returns new shared bytes, whose pages are freed when nothing refers to them."""
        with self._allocating:
            start = self._end
            self._end = end = start + _in_pages(size)
        buffer = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(buffer, self._free, start, end)
        return buffer

    def pack(self, value: object) -> Parcel:
        """Stores a value until its extents are released. Buffer pools must use ``allocate`` by now."""
        extents = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            array = np.frombuffer(buffer.raw(), np.uint8)
            is_shared = 0 <= self._offset(array) < self._end
            if not (is_small := len(array) <= (mmap.PAGESIZE if is_shared else _MAX_COPIED_BYTES)):
                extents.append(self._lent(array if is_shared else _copied(array, self._for_arrays)))
            return is_small

        data = np.frombuffer(pickled(value, stays_inside), np.uint8)
        return [self._lent(_copied(data, self._for_pickles)), *extents]

    def release(self, numbers: list[int]) -> None:
        """Lets the fork use the memory of these extents again."""
        for number in numbers:
            del self._held[number]

    def unpack(self, parcel: Parcel) -> Any:
        """Returns the parcel's value. Once nothing refers to an array, ``returned`` has its number."""
        data, *arrays = map(self._borrowed, parcel)
        return pickle.loads(data, buffers=arrays)  # Only our own fork has written these bytes.

    def returned(self) -> list[int]:
        """Returns the numbers of the extents that the parent has let go of since the last call."""
        numbers = [self._returned.popleft() for _ in range(len(self._returned))]
        self.release(numbers)
        return numbers

    def close(self) -> None:
        """Frees all but the extents that are still in use. The fork must have ended."""
        self.returned()
        end = 0
        for start, size in sorted((start, size) for _, start, size in self._held.values()):
            self._free(end, start - start % mmap.PAGESIZE)
            end = max(end, _in_pages(start + size))
        self._free(end, _ADDRESS_SPACE)

    def _lent(self, array: NDArray[np.uint8]) -> Extent:
        self._held[number := next(self._numbers)] = array
        return Extent(number, self._offset(array), len(array))

    def _borrowed(self, extent: Extent) -> memoryview:
        lease = np.frombuffer(self._memory, np.uint8, extent.size, extent.start)
        self._held[extent.number] = extent
        weakref.finalize(lease, self._returned.append, extent.number).atexit = False
        return lease.data

    def _offset(self, array: NDArray[np.uint8]) -> int:
        return int(array.ctypes.data - self._address)

    def _free(self, start: int, end: int) -> None:
        if start < end:
            self._memory.madvise(mmap.MADV_REMOVE, start, end - start)


def _copied(array: NDArray[np.uint8], pool: BufferPool) -> NDArray[np.uint8]:
    copy = pool.take(array.shape, np.uint8)
    copy[:] = array
    return copy


def _in_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
