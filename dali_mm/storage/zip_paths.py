"""Paths that lead into a zip, such as ``scans/hall.zip/color/0.jpg``."""

import os
import re

_ZIP_BEFORE_SLASH = re.compile(r"\.zip(?<=[^/]\.zip)(?=/)", re.IGNORECASE)


def has_zip_suffix(path: str | os.PathLike[str]) -> bool:
    """Returns whether a path is named like a zip."""
    return os.fspath(path).lower().endswith(".zip")


def split_at_zip(path: str) -> tuple[str, str | None]:
    """Returns the zip that a path leads into and the path inside it, which is empty for the zip's top.

    For any other path it returns a path on disk and None. That is another path only if ``..`` leaves a zip.
    """
    for match in _ZIP_BEFORE_SLASH.finditer(path):
        if os.path.isfile(archive := path[: match.end()]):
            first, _, rest = (inner := os.path.normpath(path[match.end() :].lstrip("/"))).partition("/")
            if first == "..":
                return split_at_zip(os.path.join(os.path.dirname(archive) or ".", rest))
            return archive, "" if inner == "." else inner
    return path, None


def as_unpacked(path: str) -> str:
    """Returns the path that a folder has once its zip is unpacked.

    Both ``hall.zip`` and ``hall.zip/hall`` become ``hall``, so that lists of scenes name them as usual.
    """
    parts = path.split("/")
    for index, part in enumerate(parts):
        if has_zip_suffix(part) and (stem := part[: -len(".zip")]):
            has_own_folder = parts[index + 1 : index + 2] == [stem]
            return "/".join([*parts[:index], stem, *parts[index + 1 + has_own_folder :]])
    return path
