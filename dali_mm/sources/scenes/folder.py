"""A scene's folder, whose files are found however another system spelt their names."""

import os
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from pathlib import Path

from dali_mm.errors import DataError, Reason

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".avif")
DEPTH_SUFFIXES = (".png", ".tif", ".tiff", ".npy", ".pfm", ".exr")

_MOST_FOLDERS = 100

IMAGE, DEPTH = (f"(?:{'|'.join(map(re.escape, known))})" for known in (IMAGE_SUFFIXES, DEPTH_SUFFIXES))


class Folder:
    """Paths start here and have forward slashes. Each folder below is listed once, and hidden files not."""

    def __init__(self, path: Path, most: int | None = None) -> None:
        """With ``most``, it knows only that many names of each folder."""
        self.path, self._most = path, most
        self._names: dict[str, dict[str, str]] = {}
        self._folded: dict[str, dict[str, str]] = {}
        self.is_cut = False

    def names(self, inside: str = "") -> dict[str, str]:
        """The path of each name in a folder; none if there is no such folder."""
        if inside not in self._names:
            found = self.get(inside) if inside else ""
            names = [] if found is None else self._list(found)
            self._names[inside] = {name: os.path.join(found or "", name) for name in sorted(names)}
        return self._names[inside]

    def matching(self, pattern: str, inside: str = "") -> dict[str, str]:
        """The paths whose names match in any case, by the pattern's group or else by name."""
        match = _compiled(pattern).fullmatch
        names = self.names(inside).items()
        return {found[found.re.groups and 1]: path for name, path in names if (found := match(name))}

    def has(self, pattern: str, inside: str = "") -> bool:
        return any(map(_compiled(pattern).fullmatch, self.names(inside)))

    def get(self, *paths: str) -> str | None:
        """The first of them that exists, as the disk spells it. The exact spelling wins."""
        for path in (path for path in paths if path.count("/") + path.count("\\") < _MOST_FOLDERS):
            inside, name = os.path.split(os.path.normpath(path.replace("\\", "/")))
            if name in ("", ".", ".."):
                return os.path.join(inside, name)
            if found := self.names(inside).get(name):
                return found
            if inside not in self._folded:
                self._folded[inside] = {_folded(name): path for name, path in self.names(inside).items()}
            if found := self._folded[inside].get(_folded(name)):
                return found
            # Hidden and unlistable folders lie on the way to many a dataset.
            if "\0" not in path and os.path.lexists(self.path / inside / name):
                return os.path.join(inside, name)
        return None

    def find(self, path: str, suffixes: Iterable[str] = ()) -> str:
        if (found := self.get(path, *(path + suffix for suffix in suffixes))) is None:
            raise DataError(f"{self.path / path}: no such file", Reason.MISSING_FILE)
        return found

    def file(self, path: str) -> Path:
        return self.path / self.find(path)

    def _list(self, inside: str) -> list[str]:
        try:
            with os.scandir(self.path / inside) as entries:
                names = [entry.name for entry in islice(entries, self._most)]
        except (OSError, ValueError) as error:
            if (inside and not isinstance(error, PermissionError)) or os.path.isabs(inside):
                return []
            reason = Reason.MISSING_FILE if isinstance(error, FileNotFoundError) else Reason.BAD_FILE
            raise DataError(f"{self.path / inside}: cannot be listed: {error}", reason) from None
        self.is_cut |= not inside and len(names) == self._most
        return [name for name in names if not name.startswith(".")]


def by_numbers(name: str) -> list[tuple[int, str, str]]:
    """A key that sorts ``2.png`` before ``10.png``, and the time ``1.25.png`` before ``1.5.png``."""
    runs = re.findall(r"([0-9]{0,18})(?:\.([0-9]+))?([^0-9]*)", name)
    return [(int(whole or 0), fraction, text) for whole, fraction, text in runs]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


@lru_cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE | re.DOTALL)
