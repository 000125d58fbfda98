"""Reading files, with errors that name them."""

import codecs
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import deflate

from dali_mm.core.media import Blob
from dali_mm.core.options import is_url
from dali_mm.errors import DataError, Reason
from dali_mm.storage.remote import open_ranges, open_remote, read_range

_NEAR = 4096
"""Members of a tar that lie this close are read together."""


@contextmanager
def open_blob(blob: Blob) -> Iterator[BinaryIO]:
    if blob.data is not None:
        yield io.BytesIO(blob.data)
    elif blob.extent is not None:
        yield open_ranges(blob.name, blob.extent.length, partial(read_blob, blob))
    else:
        with open_remote(blob.name) if is_url(blob.name) else _open_local(blob.name, -1) as file:
            yield file


def read_blob(blob: Blob, start: int = 0, length: int = -1) -> bytes:
    if blob.data is not None:
        return blob.data[start : None if length < 0 else start + length]
    if blob.extent is not None:
        if (start, length) == (0, -1):
            return read_together([blob])[0]
        length = blob.extent.length - start if length < 0 else min(length, blob.extent.length - start)
        return read_blob(Blob(blob.extent.file), blob.extent.start + start, length) if length > 0 else b""
    if is_url(blob.name):
        return read_range(blob.name, start, None if length < 0 else start + length)
    with _open_local(blob.name, 0) as file:
        try:
            data = os.pread(file.fileno(), length, start) if length >= 0 else file.read()
        except OSError as error:
            raise DataError(f"{blob.name}: cannot be read: {error}", Reason.BAD_FILE) from None
    return data if length >= 0 else data[start:]


def read_together(blobs: Sequence[Blob]) -> list[bytes]:
    """Each one whole. Neighbours in a tar take one read."""
    extents = [blob.extent for blob in blobs if blob.extent]
    if len(extents) < len(blobs) or not all(
        a.file == b.file and 0 <= b.start - a.start - a.length <= _NEAR for a, b in pairwise(extents)
    ):
        return [read_blob(blob) for blob in blobs]
    file, first = extents[0].file, extents[0].start
    data, pieces = read_blob(Blob(file), first, extents[-1].start + extents[-1].length - first), []
    for blob, (_, start, length, crc) in zip(blobs, extents, strict=True):
        pieces.append(piece := data[start - first : start - first + length])
        if len(piece) < length or (crc is not None and crc != deflate.crc32(piece)):
            cause = "is cut short" if len(piece) < length else "fails its CRC"
            raise DataError(f"{file}: {blob.name}, at byte {start}, {cause}", Reason.BAD_FILE)
    return pieces


def is_remote(blob: Blob) -> bool:
    return blob.data is None and "://" in (blob.extent.file if blob.extent else blob.name)


def _open_local(name: str, buffering: int) -> BinaryIO:
    try:
        return open(name, "rb", buffering)
    except FileNotFoundError:
        raise DataError(f"{name}: no such file", Reason.MISSING_FILE) from None
    except (OSError, ValueError) as error:
        raise DataError(f"{name}: cannot be opened: {error}", Reason.BAD_FILE) from None


def read_text(path: str | Path) -> str:
    """A small text file: UTF-8, or UTF-16 with its byte-order mark."""
    data = read_blob(Blob(str(path)))
    try:
        return data.decode("utf-16" if is_utf16(data) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path}: not UTF-8 text (byte {error.start})", Reason.BAD_FILE) from None


def is_utf16(head: bytes) -> bool:
    return head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def list_folder(folder: Path) -> list[os.DirEntry[str]]:
    """Entries by name, without hidden ones such as the ``._`` twins that macOS leaves."""
    try:
        with os.scandir(folder) as entries:
            return sorted((e for e in entries if not e.name.startswith(".")), key=lambda e: e.name)
    except FileNotFoundError:
        raise DataError(f"{folder}: no such folder", Reason.MISSING_FILE) from None
    except (OSError, ValueError) as error:
        raise DataError(f"{folder}: cannot be listed: {error}", Reason.BAD_FILE) from None
