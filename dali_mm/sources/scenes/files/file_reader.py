"""Reads the small files that each hold one frame's pose or camera, through a cache on disk."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dali_mm.errors import DataError
from dali_mm.geometry.camera import Floats
from dali_mm.storage.cache import cached_array, file_stamp, forget
from dali_mm.util.seeds import digest

_CACHE_FROM_FILES = 16


class CachedFile(NamedTuple):
    """A file whose numbers came from the cache, and a digest of its size and times when they were cached."""

    path: str
    """The path, relative to the scene's folder."""
    version: int

    def has_changed(self, scene: Path) -> bool:
        """Returns whether the file has changed since its numbers were cached."""
        return _version(os.path.join(scene, self.path)) != self.version

    def forget(self, scene: Path) -> None:
        """Removes the numbers of this file and of those beside it from the cache."""
        forget(_owner(scene, self.path))


class FileReader:
    """Reads any of ``paths``, which lie in one subfolder of a scene, as a flat array of ``length`` numbers.

    If there are many files, all of them are read once and their numbers are cached. To find the cache takes
    only the names of the files and the times of three, so that the cost of opening a scene does not grow with
    its length. Any other file is checked through its ``CachedFile`` when its frame is used.
    """

    def __init__(self, scene: Path, paths: Iterable[str], read: Callable[[str], Floats], length: int) -> None:
        self._scene, self._read, self._length = scene, read, length
        self._rows: dict[str, Floats] = {}
        paths = list(paths)
        if len(paths) >= _CACHE_FROM_FILES:
            probed = [file_stamp(scene / paths[index]) for index in (0, len(paths) // 2, -1)]
            owner, stamp = _owner(scene, paths[0]), (length, paths, probed)
            table = np.array(cached_array(owner, stamp, np.float64, lambda: self._read_all(paths)))
            rows = zip(paths, table.reshape(-1, length + 1), strict=True)
            self._rows = {path: row for path, row in rows if not math.isnan(row[0])}

    def __call__(self, path: str) -> Floats:
        """Returns a file's numbers. A bad file is not cached, but read again to raise its ``DataError``."""
        if path in self._rows:
            return self._rows[path][:-1]
        return self._read(os.path.join(self._scene, path)).ravel()

    def cached(self, path: str) -> CachedFile | None:
        """Returns what is needed to check a file later, or None if its numbers do not come from the cache."""
        return CachedFile(path, int(self._rows[path][-1])) if path in self._rows else None

    def _read_all(self, paths: Iterable[str]) -> Iterator[Floats]:
        """Yields each file's numbers, or NaN for a bad file, followed by the file's version."""
        for path in paths:
            file = os.path.join(self._scene, path)
            version, numbers = _version(file), np.full(self._length, np.nan)
            with suppress(DataError):
                numbers = self._read(file)
            yield np.append(numbers, version)


def _owner(scene: Path, path: str) -> str:
    return f"numbers of the files in {scene / os.path.dirname(path)}"


def _version(file: str) -> int:
    return digest(file_stamp(file)) % 2**53  # A float64 holds this exactly.
