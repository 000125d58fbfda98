"""Maps a file into memory without keeping it open."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_MAP_FROM_BYTES = 1 << 16
"""Smaller files are read, because a process may have only about 65,000 maps."""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def mapped_bytes(path: Path | str) -> NDArray[np.uint8]:
    """Returns the read-only contents of a file. Raises ``OSError`` if it cannot be read.

    A map of NumPy or of Python holds a descriptor, of which a process often has only 1,024. Torch's is
    writable, so the kernel refuses one that is larger than the memory.
    """
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) < _MAP_FROM_BYTES:
            return np.frombuffer(file.read(), np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return np.frombuffer(memoryview(memory).toreadonly(), np.uint8)
