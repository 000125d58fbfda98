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
from dali_mm.runtime.pickling import Destination, pickled

_ADDRESS_SPACE = 1 << 38
"""Only the pages that are written take memory."""
_MAP_NORESERVE = 0x4000
_MAX_COPIED_BYTES = 1 << 19


class Extent(NamedTuple):
    """A part of the memory that the fork has lent to its parent, with the number of that loan."""

    number: int
    start: int
    size: int


Parcel = list[Extent]
"""Says where a value lies. The first extent has its pickle, and the others have its large arrays."""


class SharedMemory:
    """Memory that is made before a fork. The fork allocates and packs, and the parent unpacks.

    Each array that the fork has rendered is lent by itself, so that a user who keeps a batch's masks does
    not keep its pixels.
    """

    def __init__(self, spare: int) -> None:
        self._memory = mmap.mmap(-1, _ADDRESS_SPACE, mmap.MAP_SHARED | _MAP_NORESERVE)
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        self._end, self._allocating, self._numbers = 0, threading.Lock(), count()
        self._pool = BufferPool(spare)
        self._held: dict[int, Any] = {}
        """By the number of each loan: in the fork its array, and in the parent its extents."""
        self._returned: deque[int] = deque()

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Returns new shared bytes, whose pages are freed when nothing refers to them."""
        with self._allocating:
            start = self._end
            self._end = end = start + _in_pages(size)
        buffer = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(buffer, self._free, start, end)
        return buffer

    def pack(self, value: object, destination: Destination | None) -> Parcel:
        """Stores a value until its loans are released. Buffer pools must use ``allocate`` by now.

        Without a destination, a user may keep parts of it. So the parent gets copies of its small arrays,
        which then hold no others.
        """
        arrays = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            array = np.frombuffer(buffer.raw(), np.uint8)
            most = _MAX_COPIED_BYTES if not (destination or self._holds(array)) else mmap.PAGESIZE
            if len(array) > most:
                arrays.append(array)
            return len(array) <= most

        arrays.insert(0, np.frombuffer(pickled(value, stays_inside, destination), np.uint8))
        room = self._pool.take(
            (sum(_in_pages(len(one)) for one in arrays if not self._holds(one)),), np.uint8
        )
        of_room, extents = self._lent(room), []
        for array in arrays:
            if self._holds(array):
                extents.append(Extent(self._lent(array), self._offset(array), len(array)))
            else:
                room[: len(array)] = array
                extents.append(Extent(of_room, self._offset(room), len(array)))
                room = room[_in_pages(len(array)) :]
        return extents

    def release(self, numbers: list[int]) -> None:
        """Lets the fork use the memory of these loans again."""
        for number in numbers:
            del self._held[number]

    def unpack(self, parcel: Parcel) -> Any:
        """Returns the parcel's value. Once nothing refers to an array, ``returned`` has its number."""
        leases: dict[int, NDArray[np.uint8]] = {}
        for extent in parcel:
            if (number := extent.number) not in leases:
                leases[number], self._held[number] = np.frombuffer(self._memory, np.uint8), []
                weakref.finalize(leases[number], self._returned.append, number).atexit = False
            self._held[number].append(extent)
        data, *arrays = (leases[number][start : start + size].data for number, start, size in parcel)
        return pickle.loads(data, buffers=arrays)  # Only our own fork has written these bytes.

    def returned(self) -> list[int]:
        """Returns the numbers of the loans that the parent has let go of since the last call."""
        numbers = [self._returned.popleft() for _ in range(len(self._returned))]
        self.release(numbers)
        return numbers

    def close(self) -> None:
        """Frees all but the extents that are still in use. The fork must have ended."""
        self.returned()
        end = 0
        for start, size in sorted(extent[1:] for extents in self._held.values() for extent in extents):
            self._free(end, start - start % mmap.PAGESIZE)
            end = max(end, _in_pages(start + size))
        self._free(end, _ADDRESS_SPACE)

    def _lent(self, array: NDArray[np.uint8]) -> int:
        self._held[number := next(self._numbers)] = array
        return number

    def _holds(self, array: NDArray[np.uint8]) -> bool:
        return 0 <= self._offset(array) < self._end

    def _offset(self, array: NDArray[np.uint8]) -> int:
        return int(array.ctypes.data - self._address)

    def _free(self, start: int, end: int) -> None:
        if start < end:
            self._memory.madvise(mmap.MADV_REMOVE, start, end - start)


def _in_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
