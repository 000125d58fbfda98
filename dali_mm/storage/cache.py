"""Indexes on disk. They are disposable: losing one, or the folder, costs only the time to build it again."""

import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dali_mm.storage.writing import whole_file
from dali_mm.util.seeds import digest

INDEX_VERSION = 1


def cache_folder() -> Path:
    if chosen := os.environ.get("DALI_MM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dali-mm"


def file_stamp(file: str | Path | os.DirEntry[str]) -> tuple[int, ...]:
    """Changes whenever the file does, even if its modification time is set back."""
    try:
        status = os.stat(file)
    except OSError:  # Reading it will name the cause.
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached_array(
    owner: Path | str, stamp: object, dtype: DTypeLike, build: Callable[[], Iterable[NDArray[Any]]]
) -> NDArray[Any]:
    """The flat array whose pieces ``build`` yields, mapped from disk and built once for each ``stamp``.

    An index is its values, then their count as a uint64, which tells a whole file from one cut short.
    """
    folder = _folder_of(owner)
    path = folder / f"{digest(stamp):016x}.index"
    try:
        if not _is_whole(path, dtype):
            _write(path, (piece.astype(dtype, copy=False) for piece in build()))
            for stale in set(folder.iterdir()) - {path}:
                stale.unlink(missing_ok=True)
        return np.asarray(np.memmap(path, np.uint8, "r"))[:-8].view(dtype)
    except OSError:
        return np.concatenate([np.empty(0, dtype), *(piece.ravel() for piece in build())], dtype=dtype)


def forget(owner: Path | str) -> None:
    shutil.rmtree(_folder_of(owner), ignore_errors=True)


def _folder_of(owner: Path | str) -> Path:
    return cache_folder() / f"index-v{INDEX_VERSION}" / f"{digest(str(owner)):016x}"


def _is_whole(path: Path, dtype: DTypeLike) -> bool:
    try:
        with path.open("rb") as file:
            length = file.seek(-8, os.SEEK_END)
            return int.from_bytes(file.read(), "little") * np.dtype(dtype).itemsize == length
    except OSError:
        return False


def _write(path: Path, pieces: Iterable[NDArray[Any]]) -> None:
    with whole_file(path) as file:
        count = 0
        for piece in pieces:
            file.write(piece.tobytes())
            count += piece.size
        file.write(count.to_bytes(8, "little"))
