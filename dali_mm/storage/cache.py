"""An on-disk cache of indexes.

The cache is disposable: losing an index, or the whole folder, costs only the time to build it again.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dali_mm.storage.mapping import mapped_bytes
from dali_mm.storage.writing import atomic_write
from dali_mm.storage.zip_paths import split_at_zip
from dali_mm.util.seeds import digest

INDEX_VERSION = 1

_UNUSED_SECONDS = 24 * 3600


def cache_folder() -> Path:
    """Returns ``$DALI_MM_CACHE``, or else ``dali-mm`` in the user's cache folder."""
    if folder := os.environ.get("DALI_MM_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dali-mm"


def file_stamp(file: str | Path | os.DirEntry[str]) -> tuple[int, ...]:
    """Returns the size, modification time and status change time of a file, or () if ``stat`` fails.

    The stamp changes whenever the file does, even if its modification time is set back. A file in a zip has
    the stamp of the zip.
    """
    try:
        status = os.stat(split_at_zip(os.fspath(file))[0])
    except OSError:  # The later read of the file reports the cause.
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached_array(
    owner: Path | str, stamp: object, dtype: DTypeLike, build: Callable[[], Iterable[NDArray[Any]]]
) -> NDArray[Any]:
    """Returns the flat array whose pieces ``build`` yields, memory-mapped from the cache.

    The array is built once for each ``stamp``, and what ``owner`` has cached for other stamps goes once
    nobody has used it for a day. Another machine that shares the cache may see other stamps. If
    the cache cannot be used, the array is built in memory. The cached file holds the values and then their
    count as a uint64, which reveals a truncated file.
    """
    path = _file_of(owner, stamp)
    try:
        if not _is_complete(path, dtype):
            _write(path, (piece.astype(dtype, copy=False) for piece in build()))
            _remove_unused(path.parent)
        else:
            with suppress(OSError):
                os.utime(path)
        return _mapped(path, dtype)
    except OSError:
        return np.concatenate([np.empty(0, dtype), *(piece.ravel() for piece in build())], dtype=dtype)


def store_array(owner: Path | str, stamp: object, array: NDArray[Any]) -> None:
    """Caches an array in place of any for this owner and stamp, if the cache can be written."""
    with suppress(OSError):
        _write(_file_of(owner, stamp), [array])


def find_array(owner: Path | str, stamp: object, dtype: DTypeLike) -> NDArray[Any] | None:
    """Returns the array that ``cached_array`` has cached for this owner and stamp, or None."""
    path = _file_of(owner, stamp)
    try:
        return _mapped(path, dtype) if _is_complete(path, dtype) else None
    except OSError:
        return None


def forget(owner: Path | str) -> None:
    """Removes everything that is cached for ``owner``."""
    shutil.rmtree(_folder_of(owner), ignore_errors=True)


def _remove_unused(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _UNUSED_SECONDS:
                file.unlink()


def _folder_of(owner: Path | str) -> Path:
    return cache_folder() / f"index-v{INDEX_VERSION}" / f"{digest(str(owner)):016x}"


def _file_of(owner: Path | str, stamp: object) -> Path:
    return _folder_of(owner) / f"{digest(stamp):016x}.index"


def _mapped(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    return mapped_bytes(path)[:-8].view(dtype)


def _is_complete(path: Path, dtype: DTypeLike) -> bool:
    try:
        with path.open("rb") as file:
            length = file.seek(-8, os.SEEK_END)
            return int.from_bytes(file.read(), "little") * np.dtype(dtype).itemsize == length
    except OSError:
        return False


def _write(path: Path, pieces: Iterable[NDArray[Any]]) -> None:
    with atomic_write(path) as file:
        count = 0
        for piece in pieces:
            file.write(piece.tobytes())
            count += piece.size
        file.write(count.to_bytes(8, "little"))
