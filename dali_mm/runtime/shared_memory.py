"""Passes values from a fork to its parent through shared memory, without copying their large arrays."""

import io
import mmap
import pickle
import weakref
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.render.host.buffers import BufferPool

_ADDRESS_SPACE = 1 << 38
"""Only the pages that are written take memory."""
_MAP_NORESERVE = 0x4000
_MIN_ARRAY_BYTES = 1 << 12
_ALIGNMENT = 64


class Parcel(NamedTuple):
    """Says where a value lies. The first extent has its pickle, and the others have its arrays."""

    number: int
    extents: list[tuple[int, int]]


class SharedMemory:
    """Memory that is made before a fork. The fork allocates and packs, and the parent unpacks."""

    def __init__(self, spare: int) -> None:
        self._memory = mmap.mmap(-1, _ADDRESS_SPACE, mmap.MAP_SHARED | _MAP_NORESERVE)
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._end, self._numbers = 0, count()
        self._pool = BufferPool(spare, self.allocate)
        self._held: dict[int, Any] = {}
        """By the number of each parcel in use: in the fork what fills its memory, in the parent its
        extents."""
        self._returned: deque[int] = deque()

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Returns new shared bytes, whose pages are freed when nothing refers to them."""
        start, self._end = self._end, self._end + _rounded_up(size, mmap.PAGESIZE)
        buffer = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(buffer, self._free, start, self._end)
        return buffer

    def pack(self, value: object, reduce: Callable[[Any], Any]) -> Parcel:
        """Stores a value until its parcel is ``released``. ``reduce`` is a pickler's ``reducer_override``."""
        arrays: list[NDArray[np.uint8]] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if not (is_small := buffer.raw().nbytes < _MIN_ARRAY_BYTES):
                arrays.append(np.frombuffer(buffer.raw(), np.uint8))
            return is_small

        pickler = _Pickler(file := io.BytesIO(), 5, buffer_callback=stays_in_pickle)
        pickler.reducer_override = reduce  # type: ignore[method-assign]
        pickler.dump(value)
        arrays.insert(0, np.frombuffer(file.getbuffer(), np.uint8))
        outside = [index for index, array in enumerate(arrays) if not 0 <= self._offset(array) < self._end]
        sizes = [_rounded_up(len(arrays[index]), _ALIGNMENT) for index in outside]
        room = self._pool.take((sum(sizes),), np.uint8)
        for index, size in zip(outside, sizes, strict=True):
            room[: len(arrays[index])] = arrays[index]
            arrays[index], room = room[: len(arrays[index])], room[size:]
        self._held[number := next(self._numbers)] = arrays
        return Parcel(number, [(self._offset(array), len(array)) for array in arrays])

    def release(self, numbers: list[int]) -> None:
        """Lets the fork use the memory of these parcels again."""
        for number in numbers:
            del self._held[number]

    def unpack(self, parcel: Parcel) -> Any:
        """Returns the parcel's value. Once nothing refers to its arrays, ``returned`` has its number."""
        lease = np.frombuffer(self._memory, np.uint8)
        self._held[parcel.number] = parcel.extents
        weakref.finalize(lease, self._returned.append, parcel.number).atexit = False
        pickled, *arrays = (lease[start : start + size].data for start, size in parcel.extents)
        return pickle.loads(pickled, buffers=arrays)  # Only our own fork has written these bytes.

    def returned(self) -> list[int]:
        """Returns the numbers of the parcels that the parent has let go of since the last call."""
        numbers = [self._returned.popleft() for _ in range(len(self._returned))]
        self.release(numbers)
        return numbers

    def close(self) -> None:
        """Frees all but the parcels that are still in use. The fork must have ended."""
        self.returned()
        end = 0
        for start, size in sorted(extent for extents in self._held.values() for extent in extents):
            self._free(end, start - start % mmap.PAGESIZE)
            end = max(end, _rounded_up(start + size, mmap.PAGESIZE))
        self._free(end, _ADDRESS_SPACE)

    def _offset(self, array: NDArray[np.uint8]) -> int:
        return int(array.ctypes.data - self._address)

    def _free(self, start: int, end: int) -> None:
        if start < end:
            self._memory.madvise(mmap.MADV_REMOVE, start, end - start)


class _Pickler(pickle.Pickler):
    """Unlike its base class, it takes attributes."""


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
