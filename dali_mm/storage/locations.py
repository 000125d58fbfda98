"""File system queries that work on both local paths and URLs."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import quote, unquote

from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import is_url
from dali_mm.storage.cache import file_stamp
from dali_mm.storage.files import list_folder, local_status
from dali_mm.storage.remote import call_file_system, is_http

Location = Path | str
"""A local path or a URL."""

_INVALID_OBJECT_NAME = re.compile("[\\0-\\x1f\\ud800-\\udfff]|^.{1000}")
"""Matches names that an object store would refuse with an error that does not count as bad data."""
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "blob_id")


def kind_of(location: Location) -> str | None:
    """Returns ``"file"`` or ``"directory"``, or None if nothing exists at the location."""
    if not is_url(location):
        status = local_status(str(location))
        if status is None:
            return None
        return "directory" if stat.S_ISDIR(status.st_mode) else "file"
    with suppress(DataError):
        return str(call_file_system(str(location), "info")["type"])
    return None


def stamp_of(location: Location) -> tuple[Any, ...]:
    """Returns a file's size, followed by the timestamps or version tag that its file system reports."""
    if not is_url(location):
        return file_stamp(Path(location)) or (0,)
    return _remote_stamp(call_file_system(str(location), "info"))


def names_in(folder: Location) -> list[str]:
    """Returns the sorted names of the files in a folder, without hidden ones."""
    if is_url(folder):
        return sorted(stamps_in(folder))
    return [entry.name for entry in list_folder(Path(folder)) if entry.is_file()]


def folders_in(folder: Location) -> list[str]:
    """Returns the sorted names of the subfolders of a folder, without hidden ones."""
    if not is_url(folder):
        return [entry.name for entry in list_folder(Path(folder)) if entry.is_dir()]
    entries = [
        entry for entry in call_file_system(str(folder), "ls", detail=True) if entry["type"] == "directory"
    ]
    names = (entry["name"].rstrip("/").rpartition("/")[2] for entry in entries)
    decode = unquote if is_http(folder) else str
    return sorted(decode(name) for name in names if name and not name.startswith("."))


def stamps_in(folder: Location) -> dict[str, tuple[Any, ...]]:
    """Returns the stamp of each file in a folder by name, without hidden files. See ``stamp_of``."""
    if not is_url(folder):
        return {name: stamp_of(Path(folder, name)) for name in names_in(folder)}
    files = [entry for entry in call_file_system(str(folder), "ls", detail=True) if entry["type"] == "file"]
    stamps = {entry["name"].rpartition("/")[2]: _remote_stamp(entry) for entry in files}
    decode = unquote if is_http(folder) else str
    return {decode(name): stamp for name, stamp in stamps.items() if name and not name.startswith(".")}


def _remote_stamp(info: dict[str, Any]) -> tuple[Any, ...]:
    for key in _VERSION_KEYS:
        if info.get(key):
            return info["size"], str(info[key])
    return (info["size"],)


def inside(folder: Location, name: str) -> Location:
    """Returns the location of ``name`` inside ``folder``."""
    if not is_url(folder):
        return Path(folder, name)
    return f"{str(folder).rstrip('/')}/{quote(name) if is_http(folder) else name}"


def locate(path: str, roots: Sequence[Location]) -> str:
    """Returns the location of a path that a row names, under the first of ``roots`` that contains it.

    A row cannot name a URL, or a path that leads out of a remote root.
    """
    path = path.removeprefix("file://")
    slashed = path.replace("\\", "/")
    if is_url(slashed):
        raise DataError(f"{path:.200}: URLs in rows are not fetched; see media_root", Reason.UNSUPPORTED)
    # macOS may store a name in another Unicode normal form than the row uses.
    spellings = dict.fromkeys([path, slashed, normalize("NFC", slashed), normalize("NFD", slashed)])
    for root in roots:
        for spelling in spellings:
            if not is_url(root):
                candidate = os.path.join(root, spelling)
            elif ".." in spelling.split("/") or "::" in spelling or _INVALID_OBJECT_NAME.search(spelling):
                continue  # "::" is refused because fsspec chains URLs with it.
            else:
                candidate = str(inside(root, spelling.removeprefix("./").lstrip("/")))
            if kind_of(candidate):
                return candidate
    where = "" if os.path.isabs(path) else f" in {' or '.join(map(str, roots))}; is media_root right?"
    raise DataError(f"{path}: no such file{where}", Reason.MISSING_FILE)
