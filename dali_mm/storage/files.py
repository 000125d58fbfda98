"""Reading files, with errors that name them."""

import codecs
import errno
import io
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, TypeVar

import deflate

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import is_url
from dali_mm.storage.ranges import open_ranges
from dali_mm.storage.remote import open_remote, read_range
from dali_mm.storage.retries import TransientError, with_retries
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import decode_text

_T = TypeVar("_T")

Contents = bytes | memoryview

_MAY_PASS = {
    *(errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.ESHUTDOWN, errno.EAGAIN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
}
"""A network file system that is away, and a machine that is short of something."""
_LOCAL_READ_AHEAD = 1 << 14
_NEAR = 4096
"""Members of a tar that lie this close are read together."""


@contextmanager
def open_blob(blob: Blob) -> Iterator[BinaryIO]:
    if blob.data is not None:
        yield io.BytesIO(blob.data)
    elif blob.extent is not None:
        yield open_ranges(blob.name, blob.extent.length, partial(read_blob, blob))
    elif is_url(blob.name):
        yield open_remote(blob.name)
    else:
        descriptor, size = _locally(blob.name, lambda: _open_local(blob.name))
        try:
            yield open_ranges(blob.name, size, partial(_read_open, blob.name, descriptor), _LOCAL_READ_AHEAD)
        finally:
            os.close(descriptor)


def read_blob(blob: Blob, start: int = 0, length: int = -1) -> bytes:
    if blob.data is not None:
        return blob.data[start : None if length < 0 else start + length]
    if blob.extent is not None:
        if (start, length) == (0, -1):
            return bytes(read_together([blob])[0])
        length = blob.extent.length - start if length < 0 else min(length, blob.extent.length - start)
        return read_blob(Blob(blob.extent.file), blob.extent.start + start, length) if length > 0 else b""
    if is_url(blob.name):
        return read_range(blob.name, start, None if length < 0 else start + length)
    return _locally(blob.name, lambda: _read_local(blob.name, start, length))


def read_together(blobs: Sequence[Blob]) -> list[Contents]:
    """Each one whole. Neighbours in a tar take one read, and share its memory."""
    extents = [blob.extent for blob in blobs if blob.extent]
    if len(extents) < len(blobs) or not all(
        a.file == b.file and 0 <= b.start - a.start - a.length <= _NEAR for a, b in pairwise(extents)
    ):
        return [read_blob(blob) for blob in blobs]
    file, first = extents[0].file, extents[0].start
    data = memoryview(read_blob(Blob(file), first, extents[-1].start + extents[-1].length - first))
    pieces: list[Contents] = []
    for blob, (_, start, length, crc) in zip(blobs, extents, strict=True):
        pieces.append(piece := data[start - first : start - first + length])
        if len(piece) < length or (crc is not None and crc != deflate.crc32(piece)):
            cause = "is cut short" if len(piece) < length else "fails its CRC"
            raise DataError(f"{file}: {blob.name}, at byte {start}, {cause}", Reason.BAD_FILE)
    return pieces


def is_remote(blob: Blob) -> bool:
    return blob.data is None and is_url(blob.extent.file if blob.extent else blob.name)


def local_status(name: str) -> os.stat_result | None:
    try:
        return _locally(name, lambda: os.stat(name))
    except DataError:
        return None


def _locally(name: str, call: Callable[[], _T]) -> _T:
    def attempt(_: int) -> _T:
        try:
            return call()
        except FileNotFoundError:
            raise DataError(f"{name}: no such file", Reason.MISSING_FILE) from None
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in _MAY_PASS:
                raise TransientError(f"{name}: {error}") from error
            raise DataError(f"{name}: cannot be read: {error}", Reason.BAD_FILE) from None

    return with_retries(name, attempt)


def _open_local(name: str) -> tuple[int, int]:
    """Its descriptor and size. A pipe would block, and a device might never end."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
        os.close(descriptor)
        raise ValueError("it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not an ordinary file")
    return descriptor, status.st_size


def _read_local(name: str, start: int, length: int) -> bytes:
    descriptor, size = _open_local(name)
    try:
        length = size - start if length < 0 else min(length, size - start)
        Limit.FILE_BYTES.check(length, name, "bytes")
        return _read_all(descriptor, start, length)
    finally:
        os.close(descriptor)


def _read_open(name: str, descriptor: int, start: int, length: int) -> bytes:
    Limit.FILE_BYTES.check(length, name, "bytes")
    return _locally(name, lambda: _read_all(descriptor, start, length))


def _read_all(descriptor: int, start: int, length: int) -> bytes:
    pieces = []
    while length > 0 and (piece := os.pread(descriptor, length, start)):
        pieces.append(piece)
        start, length = start + len(piece), length - len(piece)
    return b"".join(pieces)


def read_text(path: str | Path) -> str:
    """Reads a small text file whole."""
    return decode_text(read_blob(Blob(str(path))), path)


def is_utf16(head: bytes) -> bool:
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def list_folder(folder: Path) -> list[os.DirEntry[str]]:
    """Entries by name, without hidden ones such as the ``._`` twins that macOS leaves."""

    def listed() -> list[os.DirEntry[str]]:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not e.name.startswith(".")), key=lambda e: e.name)

    return _locally(str(folder), listed)
