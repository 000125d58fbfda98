"""What can be asked alike of a path and of a URL."""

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
from dali_mm.storage.remote import ask, is_http

Location = Path | str

_UNSENDABLE = re.compile("[\\0-\\x1f\\ud800-\\udfff]|^.{1000}")
"""A store would refuse such a name, and its refusal would not count as bad data."""
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "blob_id")


def kind_of(place: Location) -> str | None:
    """``file``, ``directory``, or None if nothing is there."""
    if not is_url(place):
        status = local_status(str(place))
        return status and ("directory" if stat.S_ISDIR(status.st_mode) else "file")
    with suppress(DataError):
        return str(ask(str(place), "info")["type"])
    return None


def stamp_of(place: Location) -> tuple[Any, ...]:
    """The file's size, then whatever else changes with it, as far as its store tells."""
    if not is_url(place):
        return file_stamp(Path(place)) or (0,)
    return _remote_stamp(ask(str(place), "info"))


def names_in(folder: Location) -> list[str]:
    """Of its files that are not hidden, sorted."""
    if is_url(folder):
        return sorted(stamps_in(folder))
    return [entry.name for entry in list_folder(Path(folder)) if entry.is_file()]


def folders_in(folder: Location) -> list[str]:
    """The names of its folders that are not hidden, sorted."""
    if not is_url(folder):
        return [entry.name for entry in list_folder(Path(folder)) if entry.is_dir()]
    entries = [entry for entry in ask(str(folder), "ls", detail=True) if entry["type"] == "directory"]
    names = (entry["name"].rstrip("/").rpartition("/")[2] for entry in entries)
    decode = unquote if is_http(folder) else str
    return sorted(decode(name) for name in names if name and not name.startswith("."))


def stamps_in(folder: Location) -> dict[str, tuple[Any, ...]]:
    if not is_url(folder):
        return {name: stamp_of(Path(folder, name)) for name in names_in(folder)}
    files = [entry for entry in ask(str(folder), "ls", detail=True) if entry["type"] == "file"]
    stamps = {entry["name"].rpartition("/")[2]: _remote_stamp(entry) for entry in files}
    decode = unquote if is_http(folder) else str
    return {decode(name): stamp for name, stamp in stamps.items() if name and not name.startswith(".")}


def _remote_stamp(info: dict[str, Any]) -> tuple[Any, ...]:
    return info["size"], *[str(info[key]) for key in _VERSION_KEYS if info.get(key)][:1]


def inside(folder: Location, name: str) -> Location:
    if not is_url(folder):
        return Path(folder, name)
    return f"{str(folder).rstrip('/')}/{quote(name) if is_http(folder) else name}"


def locate(path: str, roots: Sequence[Location]) -> str:
    """A path that a row names, under the first of ``roots`` that has it. A row cannot leave a remote root."""
    path = path.removeprefix("file://")
    plain = path.replace("\\", "/")
    if is_url(plain):
        raise DataError(f"{path:.200}: URLs in rows are not fetched; see media_root", Reason.UNSUPPORTED)
    spellings = dict.fromkeys([path, plain, normalize("NFC", plain), normalize("NFD", plain)])  # For macOS.
    # fsspec chains URLs with "::".
    for root in roots:
        for spelling in spellings:
            if not is_url(root):
                candidate = os.path.join(root, spelling)
            elif ".." in spelling.split("/") or "::" in spelling or _UNSENDABLE.search(spelling):
                continue
            else:
                candidate = str(inside(root, spelling.removeprefix("./").lstrip("/")))
            if kind_of(candidate):
                return candidate
    where = "" if os.path.isabs(path) else f" in {' or '.join(map(str, roots))}; is media_root right?"
    raise DataError(f"{path}: no such file{where}", Reason.MISSING_FILE)
