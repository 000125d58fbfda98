"""WebDataset tars. Neighbouring members whose names agree up to the first dot are a row, and one read."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.sources.rows.members import is_used, row_of_members
from dali_mm.sources.rows.starts import row_starts
from dali_mm.storage.files import open_blob, read_blob
from dali_mm.storage.locations import Location, stamp_of
from dali_mm.util.limits import Limit

_MOST_PADDING = 1 << 20


class TarFile:
    """Nothing is ever extracted, no link is followed, and a pickled member is never opened."""

    def __init__(self, path: Location) -> None:
        self.path = path
        # A copy, since each mapping holds a descriptor and a dataset has thousands of tars.
        self._starts = row_starts(path, stamp_of(path), self._scan).copy()
        self.blocks: Sequence[int] = [len(self._starts) - 1]

    def row(self, number: int) -> Any:
        start, end = self._starts[number : number + 2].tolist()
        Limit.ROW_BYTES.check(end - start, "the row", "bytes")
        data, files = read_blob(Blob(str(self.path)), start, end - start), {}
        for member in _members(self.path, io.BytesIO(data)):
            if not is_used(suffix := _split(member.name)[1].lower()):
                continue
            if not member.isreg():
                raise DataError(
                    f"{member.name} is a link; write the tar with `-h --hard-dereference`", Reason.UNSUPPORTED
                )
            if suffix in files or member.offset_data + member.size > len(data):
                raise DataError(
                    f"{member.name} is {'there twice' if suffix in files else 'cut short'}", Reason.BAD_FILE
                )
            own = data[member.offset_data : member.offset_data + member.size]
            files[suffix] = Blob(f"{self.path}/{member.name}", own)
        return row_of_members(files)

    def _scan(self) -> Iterator[NDArray[np.int64]]:
        """Each row's start, and last the end of the last row."""
        starts, end, seen = [], 0, dict[str, set[str]]()
        with open_blob(Blob(str(self.path))) as file:
            for key, run in groupby(_members(self.path, file), lambda member: _split(member.name)[0]):
                members = list(run)
                suffixes = {own for one in members if is_used(own := _split(one.name)[1].lower())}
                if suffixes and seen.get(key) and not suffixes & seen[key]:
                    cause = f"{members[0].name} lies apart from its row; write the tar with `--sort=name`"
                    raise DataError(f"{self.path}: {cause}", Reason.BAD_FILE)
                seen[key] = suffixes
                starts.append(members[0].offset)
                Limit.INDEX_ENTRIES.check(len(starts), self.path, "rows")
                end = members[-1].offset_data + members[-1].size + -members[-1].size % tarfile.BLOCKSIZE
            # Python's reader takes a damaged or missing header for the end.
            stopped = max(end, file.tell() - tarfile.BLOCKSIZE)
            file.seek(stopped)
            rest = file.read(_MOST_PADDING)
            if rest.strip(b"\0") or len(rest) < 2 * tarfile.BLOCKSIZE:
                cause = "damaged" if any(rest[:1024]) else "followed by another" if any(rest) else "cut short"
                raise DataError(f"{self.path}: the tar is {cause} at byte {stopped}", Reason.BAD_FILE)
        yield np.array([*starts, end], np.int64)


def _members(path: Location, file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            before = -1
            while member := tar.next():
                if member.offset <= before or member.size < 0:
                    raise tarfile.ReadError("a member's size is negative")
                before, tar.members = member.offset, []  # type: ignore[attr-defined]
                is_file = (member.isreg() and not member.issparse()) or member.islnk() or member.issym()
                if is_file and all(_split(member.name)):
                    yield member
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(f"{path}: not a whole, uncompressed tar: {error}", Reason.BAD_FILE) from None


def _split(name: str) -> tuple[str, str]:
    """The key, which a hidden file lacks, and the rest."""
    folder, _, base = name.rpartition("/")
    stem, _, rest = base.partition(".")
    return stem and f"{folder}/{stem}", rest
