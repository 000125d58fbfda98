"""Finds the files in a scene's folder, ignoring differences in case, slashes and Unicode form."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from dali_mm.errors import DataError, Reason
from dali_mm.storage.tree import entry_names, exists
from dali_mm.storage.zip_paths import as_unpacked

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif")
"""The file suffixes of colour images."""
DEPTH_SUFFIXES = (".png", ".tif", ".tiff", ".npy", ".pfm", ".exr", ".h5", ".hdf5")
"""The file suffixes of depth maps."""
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".ts", ".mpg", ".h264", ".hevc")
"""The file suffixes of a scene's video."""

_MAX_PATH_DEPTH = 100
_FIRST_NAMES = 8
_FRAME = re.compile(r"(?<!\\)#")

IMAGE = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
"""A regular expression that matches any of ``IMAGE_SUFFIXES``."""
DEPTH = f"(?:{'|'.join(map(re.escape, DEPTH_SUFFIXES))})"
"""A regular expression that matches any of ``DEPTH_SUFFIXES``."""


class Folder:
    """A scene's folder, with cached listings of itself and its subfolders.

    The paths that its methods return are relative to the folder and use forward slashes, unless a method says
    otherwise. Each folder is listed only once, and hidden files are left out of the listings.
    """

    def __init__(self, path: Path, max_names: int | None = None, *, is_crowded: bool = False) -> None:
        """With ``max_names``, only that many names are read from each folder.

        ``is_truncated`` then tells whether the listing of the top folder reached that limit. If the folder
        ``is_crowded`` with the files of other scenes, a path is tried as it is spelt before any listing.
        """
        self.path, self._max_names, self._is_crowded = path, max_names, is_crowded
        self._names: dict[str, dict[str, str]] = {}
        self._folded: dict[str, dict[str, str]] = {}
        self.uncached_files: list[str] = []
        """The files that were read for the listing, and whose contents are not checked as frames are
        drawn."""
        self.is_truncated = False

    @property
    def name(self) -> str:
        """The folder's own name, without the suffix if it is a zip."""
        return as_unpacked(self.path.absolute().name)

    def names(self, subfolder: str = "") -> dict[str, str]:
        """Returns the paths of a subfolder's entries by name. A missing subfolder has no entries."""
        if subfolder not in self._names:
            on_disk = self.get(subfolder) if subfolder else ""
            names = [] if on_disk is None else self._list(on_disk, self._max_names)
            self._names[subfolder] = {name: os.path.join(on_disk or "", name) for name in sorted(names)}
        return self._names[subfolder]

    def matching(self, pattern: str, subfolder: str = "") -> dict[str, str]:
        """Returns the paths in a subfolder whose whole names match a regular expression, ignoring case.

        The keys are the text of the pattern's first group, or the whole name if the pattern has no group.
        """
        regex = _compiled(pattern)
        group = 1 if regex.groups else 0
        paths = {}
        for name, path in self.names(subfolder).items():
            if match := regex.fullmatch(name):
                paths[match[group]] = path
        return paths

    def frames(self, pattern: str, *subfolders: str, any_name: bool = False) -> dict[str, str]:
        """Returns the files of one kind in the first of ``subfolders`` that exists, or else in the folder.

        The pattern is a regular expression in which ``#`` stands for a frame's number, or with ``any_name``
        for any text. The keys are what it stands for.
        """
        if (subfolder := self.get(*subfolders) if any(subfolders) else "") is None:
            return {}
        return self.matching(_FRAME.sub("(.+)" if any_name else "([0-9]{1,18})", pattern), subfolder)

    def has(self, pattern: str, subfolder: str = "") -> bool:
        """Returns whether any whole name in a subfolder matches a regular expression, ignoring case."""
        fits = _compiled(pattern).fullmatch
        if subfolder and subfolder not in self._names and (on_disk := self.get(subfolder)):
            first_names = self._list(on_disk, _FIRST_NAMES)  # Listing all frames takes milliseconds.
            if any(map(fits, first_names)):
                return True
        return any(map(fits, self.names(subfolder)))

    def get(self, *paths: str) -> str | None:
        """Returns the first of ``paths`` that exists, as it is spelt on disk, or None.

        An exact match is preferred to a name that differs in case or Unicode form.
        """
        for path in (path for path in paths if path.count("/") + path.count("\\") < _MAX_PATH_DEPTH):
            subfolder, name = os.path.split(os.path.normpath(path.replace("\\", "/")))
            if name in ("", ".", "..") or (self._is_crowded and exists(self.path / subfolder / name)):
                return os.path.join(subfolder, name)
            if on_disk := self.names(subfolder).get(name):
                return on_disk
            if subfolder not in self._folded:
                self._folded[subfolder] = {
                    _folded(name): path for name, path in self.names(subfolder).items()
                }
            if on_disk := self._folded[subfolder].get(_folded(name)):
                return on_disk
            # Many datasets lie below a folder that is hidden or cannot be listed, so ask the disk too.
            if "\0" not in path and exists(self.path / subfolder / name):
                return os.path.join(subfolder, name)
        return None

    def consulted(self) -> list[str]:
        """Returns the folders that have been listed so far, and the ``uncached_files``."""
        listed = (self.get(subfolder) if subfolder else "" for subfolder in list(self._names))
        return [*(subfolder or "" for subfolder in listed), *self.uncached_files]

    def find(self, path: str, suffixes: Iterable[str] = ()) -> str:
        """Returns ``path`` as it is spelt on disk, trying it as given and then with each of ``suffixes``.

        Raises ``DataError`` if there is no such file.
        """
        if (on_disk := self.get(path, *(path + suffix for suffix in suffixes))) is None:
            raise DataError(f"{self.path / path}: no such file", Reason.MISSING_FILE)
        return on_disk

    def file(self, path: str) -> Path:
        """Returns the full path of a file in the folder. Raises ``DataError`` if there is no such file."""
        return self.path / self.find(path)

    def _list(self, subfolder: str, max_names: int | None) -> list[str]:
        try:
            names = entry_names(self.path / subfolder, max_names)
        except (OSError, ValueError) as error:
            if (subfolder and not isinstance(error, PermissionError)) or os.path.isabs(subfolder):
                return []
            reason = Reason.MISSING_FILE if isinstance(error, FileNotFoundError) else Reason.BAD_FILE
            raise DataError(f"{self.path / subfolder}: cannot be listed: {error}", reason) from None
        if not subfolder and len(names) == self._max_names:
            self.is_truncated = True
        return [name for name in names if not name.startswith(".")]


def natural_sort_key(name: str) -> list[tuple[int, str, str]]:
    """Returns a sort key that orders names by the numbers in them.

    It puts ``2.png`` before ``10.png``, and the timestamp ``1.25.png`` before ``1.5.png``.
    """
    runs = re.findall(r"([0-9]{0,18})(?:\.([0-9]+))?([^0-9]*)", name)
    return [(int(whole or 0), fraction, text) for whole, fraction, text in runs]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.DOTALL)


def find_or_downscaled(folder: Folder, path: str, suffixes: Sequence[str] = ()) -> str:
    """Returns what ``folder.find`` does, unless the first folder of ``path`` is missing or empty.

    In that case the file is looked for in the least reduced copy of that folder, also with any of
    ``suffixes`` in place of its own. Intrinsics need no change, since they follow the size of the image.
    """
    if on_disk := folder.get(path):
        return on_disk
    first, _, rest = os.path.normpath(path.replace("\\", "/")).partition("/")
    if first and rest and not folder.names(first):
        copies = folder.matching(f"{re.escape(first)}_([0-9]{{1,2}})")
        for factor in sorted(copies, key=int):
            if folder.names(copies[factor]):
                path = os.path.join(copies[factor], rest)
                if on_disk := folder.get(path, *(os.path.splitext(path)[0] + suffix for suffix in suffixes)):
                    return on_disk
                break
    return folder.find(path, suffixes)
