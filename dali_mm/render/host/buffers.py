"""Output memory that is used again once no tensor looks at it. Fresh pages cost as much as a kernel."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class BufferPool:
    """For one thread to take from. It grows rather than waits, and keeps ``spare`` idle buffers at most."""

    def __init__(self, spare: int) -> None:
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=spare)
        self._capacity = 0

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size > self._capacity:
            self._capacity = size + size // 2  # Pages that are never written cost nothing.
        buffer = self._idle.pop() if self._idle else None
        if buffer is None or len(buffer) < size:
            buffer = np.empty(self._capacity, np.uint8)
        # Through a memoryview, every slice and tensor refers to the lease and not to the buffer behind it.
        lease = np.frombuffer(buffer.data, dtype, count)
        weakref.finalize(lease, self._idle.append, buffer).atexit = False
        return lease.reshape(shape)

    def clear(self) -> None:
        self._idle.clear()
        self._idle = deque(maxlen=0)
