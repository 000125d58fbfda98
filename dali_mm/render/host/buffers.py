"""Reuses output memory once no tensor refers to it. Fresh pages cost as much time as running a kernel."""

import ctypes
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Allocate = Callable[[int], NDArray[np.uint8]]


def private_bytes(size: int) -> NDArray[np.uint8]:
    """Returns so many uninitialised bytes of this process's own memory."""
    return np.empty(size, np.uint8)


_allocate: Allocate = private_bytes


def allocate_with(allocate: Allocate) -> None:
    """Has all pools of this process take their bytes from ``allocate``. It is for a helper process."""
    global _allocate
    _allocate = allocate


def keep_freed_pages() -> None:
    """Has glibc reuse the memory of video frames and large pictures, instead of mapping fresh pages for each.

    It does so, and keeps up to 64 MiB for each thread, once any block of nearly 32 MiB has been freed.
    Settings that the user has given to the allocator stay in force.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t((32 << 20) - (1 << 17)))))


class BufferPool:
    """A pool of output buffers.

    The pool allocates a new buffer rather than wait for one, and keeps at most ``spare`` idle buffers.
    """

    def __init__(self, spare: int) -> None:
        self._allocate = _allocate
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=spare)
        self._capacity = 0

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Returns an uninitialised array, whose memory returns to the pool when nothing refers to it."""
        if self._allocate is not _allocate:
            self._allocate, self._idle = _allocate, deque(maxlen=self._idle.maxlen)
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size > self._capacity:
            self._capacity = size + size // 2  # Pages that are never written cost nothing.
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < size:
            buffer = self._allocate(self._capacity)
        # The lease is built on a memoryview, so that every slice and tensor keeps the lease alive, rather
        # than only the buffer behind it. The buffer returns to the pool when the lease is collected.
        lease = np.frombuffer(buffer.data, dtype, count)
        weakref.finalize(lease, self._idle.append, buffer).atexit = False
        return lease.reshape(shape)

    def clear(self) -> None:
        """Frees the idle buffers, and stops keeping the buffers that are returned later."""
        self._idle.clear()
        self._idle = deque(maxlen=0)
