"""What can be asked alike of a path and of a URL."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dali_mm.core.options import is_url
from dali_mm.errors import DataError, Reason
from dali_mm.storage.cache import file_stamp
from dali_mm.storage.files import list_folder
from dali_mm.storage.remote import file_system

Place = Path | str


def kind_of(place: Place) -> str | None:
    """``file``, ``directory``, or None if nothing is there."""
    if not is_url(place):
        return "directory" if os.path.isdir(place) else "file" if os.path.exists(place) else None
    with suppress(DataError), file_system(str(place)) as (store, path):
        return str(store.info(path)["type"])
    return None


def stamp_of(place: Place) -> tuple[Any, ...]:
    """The file's size, then whatever else changes with it."""
    if not is_url(place):
        return file_stamp(Path(place)) or (0,)
    with file_system(str(place)) as (store, path):
        return store.size(path), store.ukey(path)


def names_in(folder: Place) -> list[str]:
    """Of its files, sorted."""
    if not is_url(folder):
        return [entry.name for entry in list_folder(Path(folder)) if entry.is_file()]
    with file_system(str(folder)) as (store, path):
        store.invalidate_cache(path)
        found = [
            entry["name"].rpartition("/")[2]
            for entry in store.ls(path, detail=True)
            if entry["type"] == "file"
        ]
    return sorted(name for name in found if name and not name.startswith("."))


def inside(folder: Place, name: str) -> Place:
    return f"{str(folder).rstrip('/')}/{name}" if is_url(folder) else Path(folder, name)


def locate(path: str, roots: Sequence[Place]) -> str:
    """A path that a row names, under the first of ``roots`` that has it. A row cannot leave a remote root."""
    if path.startswith("file://"):
        path = path.removeprefix("file://")
    elif "://" in path:
        raise DataError(f"{path}: URLs in rows are not fetched; see media_root", Reason.UNSUPPORTED)
    for root in roots:
        for spelling in dict.fromkeys([path, path.replace("\\", "/")]):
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
