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

from dali_mm.errors import DataError, Reason, StorageError
from dali_mm.recipe.options import is_url
from dali_mm.storage.cache import file_stamp
from dali_mm.storage.files import list_folder, local_status
from dali_mm.storage.remote import call_file_system, is_http, sized_info
from dali_mm.util.threads import FETCHERS, Workers

Location = Path | str
"""A local path or a URL."""

MANIFEST = "prepared.json"
"""The name of the file that marks a prepared folder, and that describes it."""

_INVALID_OBJECT_NAME = re.compile("[\\0-\\x1f\\ud800-\\udfff]|^.{1000}")
"""Matches names that an object store would refuse with an error that does not count as bad data."""
_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "blob_id")


class Confined(tuple[Location, ...]):
    """Roots that the paths in rows cannot lead out of. A link inside them may."""

    __slots__ = ()


def kind_of(location: Location) -> str | None:
    """Returns ``"file"`` or ``"directory"``, or None if nothing exists at the location."""
    if not is_url(location):
        status = local_status(str(location))
        if status is None:
            return None
        return "directory" if stat.S_ISDIR(status.st_mode) else "file"
    if is_http(location):
        return _kind_over_http(str(location))
    with suppress(DataError):
        return str(call_file_system(str(location), "info")["type"])
    return None


def _kind_over_http(url: str) -> str | None:
    """HTTP has no folders. A page of links stands for one, and so does a URL with a manifest below it."""
    try:
        info = call_file_system(url, "info")
    except (DataError, StorageError) as error:
        # A server that does not list its folders answers 404 or 403 for them.
        if not os.path.splitext(url)[1] and _kind_over_http(str(inside(url, MANIFEST))):
            return "directory"
        if isinstance(error, StorageError):
            raise
        return None
    is_listing = info.get("mimetype") == "text/html" and not os.path.splitext(info.get("url", url))[1]
    return "directory" if is_listing else "file"


def stamp_of(location: Location) -> tuple[Any, ...]:
    """Returns a file's size, followed by the timestamps or version tag that its file system reports."""
    if not is_url(location):
        return file_stamp(Path(location)) or (0,)
    return _remote_stamp(sized_info(str(location)))


def names_in(folder: Location) -> list[str]:
    """Returns the sorted names of the files in a folder, without hidden ones."""
    if is_url(folder):
        return sorted(_remote_files(folder))
    return [entry.name for entry in list_folder(Path(folder)) if entry.is_file()]


def folders_in(folder: Location) -> list[str]:
    """Returns the sorted names of the subfolders of a folder, without hidden ones."""
    if not is_url(folder):
        return [entry.name for entry in list_folder(Path(folder)) if entry.is_dir()]
    entries = [entry for entry in _remote_listing(folder) if entry["type"] == "directory"]
    names = (entry["name"].rstrip("/").rpartition("/")[2] for entry in entries)
    decode = unquote if is_http(folder) else str
    return sorted(decode(name) for name in names if name and not name.startswith("."))


def stamps_in(folder: Location) -> dict[str, tuple[Any, ...]]:
    """Returns the stamp of each file in a folder by name, without hidden files. See ``stamp_of``."""
    if not is_url(folder):
        return {name: stamp_of(Path(folder, name)) for name in names_in(folder)}
    files = _remote_files(folder)
    if is_http(folder):  # A page that lists a folder gives no sizes.
        return stamps_of(folder, list(files))
    return {name: _remote_stamp(info) for name, info in files.items()}


def stamps_of(folder: Location, names: Sequence[str]) -> dict[str, tuple[Any, ...]]:
    """Returns the stamps of those of the named files that a folder holds. A web server need not list it."""
    if not is_http(folder):
        stamps = stamps_in(folder)
        return {name: stamps[name] for name in names if name in stamps}

    def stamp_if_present(name: str) -> tuple[Any, ...]:
        with suppress(DataError):
            return stamp_of(inside(folder, name))
        return ()

    with Workers(FETCHERS, "fetcher") as fetchers:
        pairs = zip(names, fetchers.in_order(stamp_if_present, names), strict=True)
        return {name: stamp for name, stamp in pairs if stamp}


def _remote_files(folder: Location) -> dict[str, dict[str, Any]]:
    """Returns what a listing says about each file of a remote folder, by name and without hidden files."""
    entries = [entry for entry in _remote_listing(folder) if entry["type"] == "file"]
    by_name = {entry["name"].rpartition("/")[2]: entry for entry in entries}
    decode = unquote if is_http(folder) else str
    return {
        decode(name): entry for name, entry in by_name.items() if name and not name.startswith((".", "?"))
    }


def _remote_listing(folder: Location) -> list[dict[str, Any]]:
    # The links of a listing page are relative to the address with a slash.
    url = str(inside(folder, "")) if is_http(folder) else str(folder)
    return list(call_file_system(url, "ls", detail=True))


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

    A row cannot name a URL, or a path that leads out of a remote or ``Confined`` root.
    """
    path = path.removeprefix("file://")
    slashed = path.replace("\\", "/")
    if is_url(slashed):
        raise DataError(f"{path:.200}: URLs in rows are not fetched; see media_root", Reason.UNSUPPORTED)
    # macOS may store a name in another Unicode normal form than the row uses.
    spellings = dict.fromkeys([path, slashed, normalize("NFC", slashed), normalize("NFD", slashed)])
    has_left = False
    for root in roots:
        for spelling in spellings:
            if not is_url(root):
                candidate = os.path.join(root, spelling)
                if isinstance(roots, Confined) and (spelling.startswith("/") or ".." in spelling):
                    candidate = os.path.normpath(candidate)
                    if not _is_inside(candidate, roots):
                        has_left = True
                        continue
            elif ".." in spelling.split("/") or "::" in spelling or _INVALID_OBJECT_NAME.search(spelling):
                continue  # "::" is refused because fsspec chains URLs with it.
            else:
                candidate = str(inside(root, spelling.removeprefix("./").lstrip("/")))
            if kind_of(candidate):
                return candidate
    if has_left:
        cause = "it leads out of media_root, which may list several folders"
        raise DataError(f"{path}: {cause}", Reason.UNSUPPORTED)
    where = (
        ""
        if os.path.isabs(path) and not is_url(roots[0])
        else f" in {' or '.join(map(str, roots))}; is media_root right?"
    )
    raise DataError(f"{path}: no such file{where}", Reason.MISSING_FILE)


def _is_inside(path: str, roots: Sequence[Location]) -> bool:
    folders = [
        form(root) for root in roots if not is_url(root) for form in (os.path.abspath, os.path.realpath)
    ]
    return any(Path(form).is_relative_to(one) for form in (path, os.path.realpath(path)) for one in folders)
