"""Reading files, with errors that name them."""

import codecs
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dali_mm.core.media import Blob
from dali_mm.core.options import is_url
from dali_mm.errors import DataError, Reason
from dali_mm.storage.remote import open_remote, read_range


@contextmanager
def open_blob(blob: Blob) -> Iterator[BinaryIO]:
    if blob.data is not None:
        yield io.BytesIO(blob.data)
        return
    try:
        file = open_remote(blob.name) if is_url(blob.name) else open(blob.name, "rb")  # noqa: SIM115
    except FileNotFoundError:
        raise DataError(f"{blob.name}: no such file", Reason.MISSING_FILE) from None
    except (OSError, ValueError) as error:
        raise DataError(f"{blob.name}: cannot be opened: {error}", Reason.BAD_FILE) from None
    with file:
        yield file


def read_blob(blob: Blob, start: int = 0, length: int = -1) -> bytes:
    if blob.data is None and is_url(blob.name):
        return read_range(blob.name, start, None if length < 0 else start + length)
    with open_blob(blob) as file:
        try:
            file.seek(start)
            return file.read(length)
        except OSError as error:
            raise DataError(f"{blob.name}: cannot be read: {error}", Reason.BAD_FILE) from None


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
