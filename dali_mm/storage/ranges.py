"""A file object over a function that reads ranges of bytes."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO, cast

from dali_mm.errors import StorageError


def open_ranges(name: str, size: int, read: Callable[[int, int], bytes], ahead: int = 1 << 18) -> BinaryIO:
    """A file whose bytes ``read`` gives, by their start and length."""
    return cast(BinaryIO, io.BufferedReader(_Ranges(name, size, read), ahead))


class _Ranges(io.RawIOBase):
    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self._name, self._size, self._read, self._at = name, size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, (0, self._at, self._size)[whence] + offset)
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, most: int) -> bytes:
        stop = min(self._at + most, self._size)
        if stop <= self._at:
            return b""
        data = self._read(self._at, stop - self._at)
        if len(data) != stop - self._at:
            raise StorageError(f"{self._name}: the file has changed or been cut short while it was read")
        self._at = stop
        return data
