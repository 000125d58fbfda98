"""What can be asked alike of a path and of a URL."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import quote, unquote

from dali_mm.core.options import is_url
from dali_mm.errors import DataError, Reason
from dali_mm.storage.cache import file_stamp
from dali_mm.storage.files import list_folder
from dali_mm.storage.remote import file_system, is_http

Place = Path | str

_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "blob_id")


def kind_of(place: Place) -> str | None:
    """``file``, ``directory``, or None if nothing is there."""
    if not is_url(place):
        return "directory" if os.path.isdir(place) else "file" if os.path.exists(place) else None
    with suppress(DataError), file_system(str(place)) as (store, path):
        return str(store.info(path)["type"])
    return None


def stamp_of(place: Place) -> tuple[Any, ...]:
    """The file's size, then whatever else changes with it, as far as its store tells."""
    if not is_url(place):
        return file_stamp(Path(place)) or (0,)
    with file_system(str(place)) as (store, path):
        info = store.info(path)
    return info["size"], *[str(info[key]) for key in _VERSION_KEYS if info.get(key)][:1]


def names_in(folder: Place) -> list[str]:
    """Of its files that are not hidden, sorted."""
    if is_url(folder):
        return sorted(sizes_in(folder))
    return [entry.name for entry in list_folder(Path(folder)) if entry.is_file()]


def sizes_in(folder: Place) -> dict[str, int]:
    if not is_url(folder):
        return {
            entry.name: (file_stamp(entry) or (0,))[0]
            for entry in list_folder(Path(folder))
            if entry.is_file()
        }
    with file_system(str(folder)) as (store, path):
        store.invalidate_cache(path)
        files = [entry for entry in store.ls(path, detail=True) if entry["type"] == "file"]
    sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in files}
    decode = unquote if is_http(folder) else str
    return {decode(name): size for name, size in sizes.items() if name and not name.startswith(".")}


def inside(folder: Place, name: str) -> Place:
    if not is_url(folder):
        return Path(folder, name)
    return f"{str(folder).rstrip('/')}/{quote(name) if is_http(folder) else name}"


def locate(path: str, roots: Sequence[Place]) -> str:
    """A path that a row names, under the first of ``roots`` that has it. A row cannot leave a remote root."""
    if path.startswith("file://"):
        path = path.removeprefix("file://")
    elif "://" in path:
        raise DataError(f"{path}: URLs in rows are not fetched; see media_root", Reason.UNSUPPORTED)
    plain = path.replace("\\", "/")
    spellings = dict.fromkeys(
        [path, plain, normalize("NFC", plain), normalize("NFD", plain)]
    )  # As macOS has it.
    for root in roots:
        for spelling in spellings:
            if not is_url(root):
                candidate = os.path.join(root, spelling)
            elif ".." in spelling.split("/") or "::" in spelling:  # fsspec chains URLs with "::".
                continue
            else:
                candidate = str(inside(root, spelling.removeprefix("./").lstrip("/")))
            if kind_of(candidate):
                return candidate
    where = "" if os.path.isabs(path) else f" in {' or '.join(map(str, roots))}; is media_root right?"
    raise DataError(f"{path}: no such file{where}", Reason.MISSING_FILE)
