"""The index of a zip's members.

``zipfile`` takes seconds and a gigabyte to open a zip of a million files, in each process. What it finds is
therefore kept as one sorted array, which is mapped from the cache of indexes.
"""

import os
import zipfile
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.storage.cache import cached_array, file_stamp

_VERSION = 1
_CACHED_FROM_BYTES = 1 << 20
_OPEN_ZIPS = 1024
_FOLDER = -1
"""The ``method`` of a folder."""


class Member(NamedTuple):
    """Where a file lies in its zip, and how it is packed."""

    header_offset: int
    packed_size: int
    size: int
    crc: int
    method: int
    flags: int

    @property
    def is_folder(self) -> bool:
        """Whether the member is a folder."""
        return self.method == _FOLDER


class ZipIndex:
    """The members of a zip, sorted by their folder and then by their name.

    The array holds the number of members, the offset of each key, a ``Member`` for each, and then the keys.
    """

    def __init__(self, stored: NDArray[np.uint8]) -> None:
        self._count = count = int(stored[:8].view(np.int64)[0])
        members_start = 8 * (count + 2)
        keys_start = members_start + 8 * len(Member._fields) * count
        self._offsets = stored[8:members_start].data.cast("q")
        self._members = stored[members_start:keys_start].view(np.int64).reshape(count, len(Member._fields))
        self._keys = stored[keys_start:].data

    def find(self, path: str) -> Member | None:
        """Returns the file or folder at a path inside the zip, or None."""
        index = self._first_from(key := _key(path))
        is_found = index < self._count and self._key_at(index) == key
        return Member(*self._members[index].tolist()) if is_found else None

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Yields the name of each entry of a folder, and whether it is a folder."""
        prefix = os.fsencode(folder) + b"\0"
        start, stop = self._first_from(prefix), self._first_from(prefix[:-1] + b"\1")
        are_folders = self._members[start:stop, Member._fields.index("method")] == _FOLDER
        for index, is_folder in enumerate(are_folders.tolist(), start):
            yield os.fsdecode(self._key_at(index)[len(prefix) :]), is_folder

    def _first_from(self, key: bytes) -> int:
        return bisect_left(range(self._count), key, key=self._key_at)

    def _key_at(self, index: int) -> bytes:
        return bytes(self._keys[self._offsets[index] : self._offsets[index + 1]])


def zip_index(archive: str) -> ZipIndex:
    """Returns the index of a zip as the file is now. Raises ``DataError`` if it is damaged."""
    return _index(archive, file_stamp(archive))


@lru_cache(maxsize=_OPEN_ZIPS)
def _index(archive: str, stamp: tuple[int, ...]) -> ZipIndex:
    if not stamp or stamp[0] < _CACHED_FROM_BYTES:
        return ZipIndex(np.concatenate(_built(archive)))
    owner = f"members of {os.path.abspath(archive)}"
    return ZipIndex(cached_array(owner, (stamp, _VERSION), np.uint8, lambda: _built(archive)))


def _built(archive: str) -> list[NDArray[np.uint8]]:
    try:
        with zipfile.ZipFile(archive) as file:
            infos = file.infolist()
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise DataError(f"{archive}: not a readable zip: {error}", Reason.BAD_FILE) from None
    members: dict[bytes, tuple[int, ...]] = {}
    folders = {""}
    for info in infos:
        name = info.filename.replace("\\", "/")  # Some tools of Windows write backslashes.
        path = os.path.normpath(f"/{name}").lstrip("/")
        if not name.endswith("/"):
            sizes = info.header_offset, info.compress_size, info.file_size
            if not all(0 <= size < 2**63 for size in sizes):
                raise DataError(f"{archive}: the zip's entry for {name:.200} is damaged", Reason.BAD_FILE)
            members[_key(path)] = *sizes, info.CRC, info.compress_type, info.flag_bits
            path = path.rpartition("/")[0]
        while path not in folders:  # A zip need not list its folders.
            folders.add(path)
            members[_key(path)] = 0, 0, 0, 0, _FOLDER, 0
            path = path.rpartition("/")[0]
    keys = sorted(members)
    header = np.array([len(keys), 0, *np.cumsum([*map(len, keys)])], np.int64)
    table = np.array([members[key] for key in keys], np.int64).ravel()
    return [header.view(np.uint8), table.view(np.uint8), np.frombuffer(b"".join(keys), np.uint8)]


def _key(path: str) -> bytes:
    folder, _, name = path.rpartition("/")
    return os.fsencode(f"{folder}\0{name}")
