"""Reads WebDataset tars.

Consecutive members whose names agree up to the first dot form one row, which is fetched in one read.
"""

import io
import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.sources.rows.file_caches import cached_for_file
from dali_mm.sources.rows.members import is_used, row_of_members
from dali_mm.storage.files import open_blob, read_blob
from dali_mm.storage.locations import Location, stamp_of
from dali_mm.util.limits import Limit

_MAX_PADDING_BYTES = 1 << 20


class TarFile:
    """An uncompressed WebDataset tar whose rows can be read by number.

    Nothing is extracted to disk, no link is followed, and a pickled member is never opened.
    """

    def __init__(self, path: Location, all_members: bool = False) -> None:
        self.path, self._all_members = path, all_members
        self.starts = cached_for_file(path, stamp_of(path), self._scan)
        self.blocks: Sequence[int] = [len(self.starts) - 1]

    def row(self, number: int) -> Any:
        """Reads the members of the row with this number, and returns them as a dict of fields."""
        start, end = self.starts[number : number + 2].tolist()
        Limit.ROW_BYTES.check(end - start, "the row", "bytes")
        data = read_blob(Blob(str(self.path)), start, end - start)
        files: dict[str, Blob] = {}
        unread: dict[str, str] = {}
        for member in _members(self.path, io.BytesIO(data)):
            suffix = _split(member.name)[1].lower()
            if not is_used(suffix):
                if self._all_members:
                    unread[f".{suffix}"] = member.name
                continue
            if not member.isreg():
                raise DataError(
                    f"{member.name} is a link; write the tar with `-h --hard-dereference`", Reason.UNSUPPORTED
                )
            if suffix in files:
                raise DataError(f"{member.name} appears twice in the tar", Reason.BAD_FILE)
            if member.offset_data + member.size > len(data):
                raise DataError(f"{member.name} is cut short", Reason.BAD_FILE)
            contents = data[member.offset_data : member.offset_data + member.size]
            files[suffix] = Blob(f"{self.path}/{member.name}", contents)
        return row_of_members(files) | unread

    def _scan(self) -> Iterator[NDArray[np.int64]]:
        """Yields the start offset of each row, followed by the end offset of the last row."""
        starts, end = [], 0
        suffixes_by_key: dict[str, set[str]] = {}
        with open_blob(Blob(str(self.path))) as file:
            for key, run in groupby(_members(self.path, file), lambda member: _split(member.name)[0]):
                members = list(run)
                suffixes = set(filter(is_used, (_split(member.name)[1].lower() for member in members)))
                if suffixes and suffixes_by_key.get(key) and not suffixes & suffixes_by_key[key]:
                    cause = (
                        f"{members[0].name} is not next to the other files of its row; "
                        "write the tar with `--sort=name`"
                    )
                    raise DataError(f"{self.path}: {cause}", Reason.BAD_FILE)
                suffixes_by_key[key] = suffixes
                starts.append(members[0].offset)
                Limit.INDEX_ENTRIES.check(len(starts), self.path, "rows")
                end = members[-1].offset_data + members[-1].size + -members[-1].size % tarfile.BLOCKSIZE
            # tarfile treats a damaged or missing header as the end of the tar, so check what follows.
            stop_offset = max(end, file.tell() - tarfile.BLOCKSIZE)
            file.seek(stop_offset)
            rest = file.read(_MAX_PADDING_BYTES)
            if rest.strip(b"\0") or len(rest) < 2 * tarfile.BLOCKSIZE:
                if any(rest[:1024]):
                    cause = "damaged"
                elif any(rest):
                    cause = "followed by another"
                else:
                    cause = "cut short"
                raise DataError(f"{self.path}: the tar is {cause} at byte {stop_offset}", Reason.BAD_FILE)
        yield np.array([*starts, end], np.int64)


def _members(path: Location, file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """Yields the headers of the files and links in a tar, without hidden ones or those with no suffix."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            previous_offset = -1
            while member := tar.next():
                if member.offset <= previous_offset or member.size < 0:
                    raise tarfile.ReadError("a member's size is negative")
                previous_offset = member.offset
                tar.members = []  # type: ignore[attr-defined]
                is_file = (member.isreg() and not member.issparse()) or member.islnk() or member.issym()
                if is_file and all(_split(member.name)):
                    yield member
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"{path}: not a whole, uncompressed tar: {error}", Reason.BAD_FILE) from None


def _split(name: str) -> tuple[str, str]:
    """Splits a member's name into its row's key and its suffix. The key of a hidden file is empty."""
    folder, _, base = name.rpartition("/")
    stem, _, rest = base.partition(".")
    key = f"{folder}/{stem}" if stem else ""
    return key, rest
