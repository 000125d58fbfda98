"""Object stores and other URLs, through fsspec, which finds credentials and endpoints in its usual places."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from dali_mm.errors import DataError, Error, Reason, RecipeError

_READ_AHEAD = 1 << 18


class StorageError(Error):
    """A store failed. That says nothing about the data, so nothing is skipped for it."""


def is_http(url: object) -> bool:
    return str(url).startswith(("http://", "https://"))


@contextmanager
def file_system(url: str) -> Iterator[tuple[Any, str]]:
    """The URL's file system and its path there. Whatever that raises in the block is named and sorted."""
    from fsspec.core import url_to_fs

    try:
        found = url_to_fs(url, **{"encoded": True} if is_http(url) else {})
    except (ImportError, ValueError) as error:
        extra = "; install dali-mm's `s3` extra" * url.startswith("s3")
        raise RecipeError(f"{url}: fsspec cannot open such URLs: {error}{extra}") from None
    try:
        yield found
    except FileNotFoundError as error:
        # Over HTTP, fsspec says this of every failure, and only the cause tells.
        cause = error.__cause__
        if is_http(url) and cause is not None and getattr(cause, "status", None) not in (404, 410):
            raise StorageError(f"{url}: {type(cause).__name__}: {cause}") from cause
        raise DataError(f"{url}: no such file", Reason.MISSING_FILE) from None
    except Exception as error:  # Each store's client has its own types.
        raise StorageError(f"{url}: {type(error).__name__}: {error}") from error


def read_range(url: str, start: int = 0, stop: int | None = None) -> bytes:
    with file_system(url) as (store, path):
        data = store.cat_file(path, start=start, end=stop) if start or stop else store.cat_file(path)
    if stop is not None and len(data) > stop - start:
        raise StorageError(f"{url}: the server does not give the ranges of bytes that are asked for")
    return bytes(data)


def open_remote(url: str) -> BinaryIO:
    with file_system(url) as (store, path):
        size = int(store.size(path))
    return open_ranges(url, size, lambda start, length: read_range(url, start, start + length))


def open_ranges(name: str, size: int, read: Callable[[int, int], bytes]) -> BinaryIO:
    """A file whose bytes ``read`` gives, by their start and length."""
    return cast(BinaryIO, io.BufferedReader(_Ranges(name, size, read), _READ_AHEAD))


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
