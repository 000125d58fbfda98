"""Reads local and remote files, and raises errors that name the file."""

import errno
import io
import os
import stat
import threading
import zipfile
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
from dali_mm.storage.zip_members import Compressed, member_at
from dali_mm.storage.zip_paths import split_at_zip
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import decode_text
from dali_mm.util.threads import while_reading

_T = TypeVar("_T")

Contents = bytes | memoryview

_TRANSIENT_ERRNOS = {
    *(errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.ESHUTDOWN, errno.EAGAIN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
}
"""The errors of an unreachable network file system, and of a machine short of descriptors or memory."""
_MAX_GAP_BYTES = 4096
"""Members of a tar that are at most this many bytes apart are fetched in one read."""
_MAX_KEPT_OPEN = 4


class _Kept(threading.local):
    files: dict[str, tuple[int, int]] | None = None
    """The descriptor and the size of each file that the thread keeps open."""


_kept = _Kept()


@contextmanager
def keeping_open() -> Iterator[None]:
    """Keeps the first few local files that this thread reads in the block open until it ends."""
    outer, kept = _kept.files, dict[str, tuple[int, int]]()
    _kept.files = kept
    try:
        yield
    finally:
        _kept.files = outer
        for descriptor, _ in kept.values():
            os.close(descriptor)


@contextmanager
def open_blob(blob: Blob) -> Iterator[BinaryIO]:
    """Opens a blob as a seekable binary file, whether it is in memory, in an archive, at a URL or on disk."""
    if isinstance(found := _through_zip(blob), Compressed):
        with open_blob(found.packed) as packed:
            yield found.opened(packed)
    elif (blob := found).data is not None:
        yield io.BytesIO(blob.data)
    elif blob.extent is not None:
        yield open_ranges(blob.name, blob.extent.length, partial(read_blob, blob), is_far=is_remote(blob))
    elif is_url(blob.name):
        yield open_remote(blob.name)
    else:
        descriptor, size = _with_local_retries(blob.name, lambda: _open_local(blob.name))
        try:
            yield open_ranges(blob.name, size, partial(_read_open, blob.name, descriptor), is_far=False)
        finally:
            os.close(descriptor)


def read_blob(blob: Blob, start: int = 0, length: int = -1) -> bytes:
    """Returns up to ``length`` bytes of a blob from offset ``start``. A negative length reads to the end."""
    if isinstance(found := _through_zip(blob), Compressed):
        return _read_compressed(found, start, length)
    if (blob := found).data is not None:
        return blob.data[start : None if length < 0 else start + length]
    if blob.extent is not None:
        if (start, length) == (0, -1):
            return bytes(read_together([blob])[0])
        length = blob.extent.length - start if length < 0 else min(length, blob.extent.length - start)
        return read_blob(Blob(blob.extent.file), blob.extent.start + start, length) if length > 0 else b""
    if is_url(blob.name):
        return read_range(blob.name, start, None if length < 0 else start + length)
    return _with_local_retries(blob.name, lambda: _read_local(blob.name, start, length))


def _through_zip(blob: Blob) -> Blob | Compressed:
    """Returns what a path through a zip leads to. Any other blob is returned as it is."""
    if blob.data is not None or blob.extent is not None:
        return blob
    on_disk, inner = split_at_zip(blob.name)
    if inner is None:
        return blob if on_disk == blob.name else Blob(on_disk)
    return member_at(blob.name, on_disk, inner, read_blob)


def _read_compressed(file: Compressed, start: int, length: int) -> bytes:
    if (start, length) == (0, -1) and file.member.method == zipfile.ZIP_DEFLATED:
        return file.whole(read_blob(file.packed))  # libdeflate is several times as fast as zipfile's zlib.
    with open_blob(file.packed) as packed:
        (unpacked := file.opened(packed)).seek(start)
        return unpacked.read(length)


def read_together(blobs: Sequence[Blob]) -> list[Contents]:
    """Returns the full contents of each blob, checked against its CRC if it has one.

    If all blobs are neighbours in one tar, they take a single read and share its buffer.
    """
    extents = [blob.extent for blob in blobs if blob.extent]
    if len(extents) < len(blobs) or not all(
        left.file == right.file and 0 <= right.start - left.start - left.length <= _MAX_GAP_BYTES
        for left, right in pairwise(extents)
    ):
        return [read_blob(blob) for blob in blobs]
    file, first_byte = extents[0].file, extents[0].start
    data = memoryview(read_blob(Blob(file), first_byte, extents[-1].start + extents[-1].length - first_byte))
    pieces: list[Contents] = []
    for blob, (_, start, length, crc) in zip(blobs, extents, strict=True):
        piece = data[start - first_byte : start - first_byte + length]
        pieces.append(piece)
        if len(piece) < length or (crc is not None and crc != deflate.crc32(piece)):
            cause = "is cut short" if len(piece) < length else "fails its CRC"
            raise DataError(f"{file}: {blob.name}, at byte {start}, {cause}", Reason.BAD_FILE)
    return pieces


def is_remote(blob: Blob) -> bool:
    """Returns whether reading the blob needs a request to a URL."""
    return blob.data is None and is_url(blob.extent.file if blob.extent else blob.name)


def local_status(name: str) -> os.stat_result | None:
    """Returns ``os.stat`` of a local path, or None if the path is missing or cannot be read."""
    try:
        return _with_local_retries(name, lambda: os.stat(name))
    except DataError:
        return None


def _with_local_retries(name: str, call: Callable[[], _T]) -> _T:
    """Returns ``call()``, retrying transient OS errors and raising the others as ``DataError``."""
    try:
        return while_reading(name, call)  # Nearly all calls succeed, and setting up retries takes as long.
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) not in _TRANSIENT_ERRNOS:
            raise _storage_error(name, error) from None

    def attempt(_: int) -> _T:
        try:
            return call()
        except (OSError, ValueError) as error:
            raise _storage_error(name, error) from error

    return with_retries(name, attempt)


def _storage_error(name: str, error: Exception) -> Exception:
    if isinstance(error, FileNotFoundError):
        return DataError(f"{name}: no such file", Reason.MISSING_FILE)
    if getattr(error, "errno", None) in _TRANSIENT_ERRNOS:
        return TransientError(f"{name}: {error}")
    return DataError(f"{name}: cannot be read: {error}", Reason.BAD_FILE)


def _open_local(name: str) -> tuple[int, int]:
    """Opens a regular file and returns its descriptor and size.

    Other kinds of file are refused, because a pipe would block and a device might never end.
    """
    descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
        os.close(descriptor)
        raise ValueError("it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not an ordinary file")
    return descriptor, status.st_size


def _read_local(name: str, start: int, length: int) -> bytes:
    kept = _kept.files
    descriptor, size = (kept and kept.pop(name, None)) or _open_local(name)
    try:
        length = size - start if length < 0 else min(length, size - start)
        Limit.FILE_BYTES.check(length, name, "bytes")
        data = _read_all(descriptor, start, length)
    except BaseException:
        os.close(descriptor)
        raise
    if kept is None or len(kept) == _MAX_KEPT_OPEN:
        os.close(descriptor)
    else:
        kept[name] = descriptor, size
    return data


def _read_open(name: str, descriptor: int, start: int, length: int) -> bytes:
    Limit.FILE_BYTES.check(length, name, "bytes")
    return _with_local_retries(name, lambda: _read_all(descriptor, start, length))


def _read_all(descriptor: int, start: int, length: int) -> bytes:
    pieces = []
    while length > 0 and (piece := os.pread(descriptor, length, start)):
        pieces.append(piece)
        start += len(piece)
        length -= len(piece)
    return b"".join(pieces)


def read_text(path: str | Path) -> str:
    """Reads a small text file whole."""
    return decode_text(read_blob(Blob(str(path))), path)


def list_folder(folder: Path) -> list[os.DirEntry[str]]:
    """Returns a folder's entries sorted by name, without hidden ones such as macOS's ``._`` files."""

    def visible_entries() -> list[os.DirEntry[str]]:
        with os.scandir(folder) as entries:
            return sorted(
                (entry for entry in entries if not entry.name.startswith(".")), key=lambda entry: entry.name
            )

    return _with_local_retries(str(folder), visible_entries)
