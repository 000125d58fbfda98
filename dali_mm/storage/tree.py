"""Queries on local folders, among which a zip counts as a folder. A zip inside a zip is only a file."""

import os
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from dali_mm.errors import DataError
from dali_mm.storage.files import list_folder
from dali_mm.storage.zip_index import zip_index
from dali_mm.storage.zip_paths import has_zip_suffix, split_at_zip

_SYSTEM_FOLDERS = ("lost+found", "__MACOSX")


def is_zip(path: str | Path) -> bool:
    """Returns whether a path names a zip on disk."""
    return has_zip_suffix(path) and os.path.isfile(path)


def is_folder(path: str | Path) -> bool:
    """Returns whether a path is a folder, a zip or a folder in a zip."""
    on_disk, inner = split_at_zip(f"{path}/")
    if inner is None:
        return os.path.isdir(on_disk)
    return not inner or bool((member := zip_index(on_disk).find(inner)) and member.is_folder)


def is_file(path: str | Path) -> bool:
    """Returns whether a path is a file, on disk or in a zip."""
    on_disk, inner = split_at_zip(str(path))
    if inner is None:
        return os.path.isfile(on_disk)
    return bool((member := zip_index(on_disk).find(inner)) and not member.is_folder)


def exists(path: str | Path) -> bool:
    """Returns whether anything is at a path. A broken link counts."""
    on_disk, inner = split_at_zip(str(path))
    return zip_index(on_disk).find(inner) is not None if inner else os.path.lexists(on_disk)


def file_size(path: str | Path) -> int:
    """Returns the number of bytes in a file that exists."""
    on_disk, inner = split_at_zip(str(path))
    return member.size if inner and (member := zip_index(on_disk).find(inner)) else os.path.getsize(on_disk)


def is_compressed(path: str | Path) -> bool:
    """Returns whether a file lies in a zip, and has to be unpacked."""
    on_disk, inner = split_at_zip(str(path))
    return bool(inner and (member := zip_index(on_disk).find(inner)) and member.method)


def entry_names(folder: str | Path, max_names: int | None = None) -> list[str]:
    """Returns names in a folder, in any order and with hidden ones. Raises ``OSError`` as a listing does."""
    on_disk, inner = split_at_zip(f"{folder}/")
    if inner is None:
        with os.scandir(on_disk) as entries:
            return [entry.name for entry in islice(entries, max_names)]
    if not is_folder(folder):
        raise FileNotFoundError("its zip has no such folder")
    return [name for name, _ in islice(zip_index(on_disk).entries(inner), max_names)]


def subfolders(folder: Path) -> list[Path]:
    """Returns the folders and the zips in a folder in name order, without hidden ones and a system's own."""
    on_disk, inner = split_at_zip(f"{folder}/")
    if inner is None:
        names = [entry.name for entry in list_folder(Path(on_disk)) if entry.is_dir() or is_zip(entry.path)]
    else:
        names = sorted(name for name, is_inner_folder in zip_index(on_disk).entries(inner) if is_inner_folder)
    return [folder / name for name in names if not name.startswith(".") and name not in _SYSTEM_FOLDERS]


class Walk:
    """Yields a folder and those below it at any depth, in name order and each before its own subfolders.

    A link is followed unless it leads back up. Zips are entered only with ``enters_zips``, and are otherwise
    collected in ``passed_zips``.
    """

    def __init__(self, top: Path, *, enters_zips: bool = False) -> None:
        self._top, self._enters_zips, self._descends = top, enters_zips, True
        self.passed_zips: list[Path] = []

    def prune(self) -> None:
        """Leaves out the folders below the one that has just been yielded."""
        self._descends = False

    def __iter__(self) -> Iterator[Path]:
        waiting: list[tuple[Path, tuple[Path, ...]]] = [(self._top, ())]
        while waiting:
            folder, above = waiting.pop()
            real = above[-1] / folder.name if above and not os.path.islink(folder) else _real(folder)
            if above and real.parent != above[-1] and any(one.is_relative_to(real) for one in above):
                continue
            if above and not self._enters_zips and is_zip(folder):
                self.passed_zips.append(folder)
                continue
            self._descends = True
            yield folder
            if self._descends:
                route = (*above, real)
                waiting += [(subfolder, route) for subfolder in reversed(subfolders(folder))]


def names_below(folder: Path, max_folders: int | None = None) -> Iterator[str]:
    """Yields the visible names in a folder and in those below it, as far as they can be listed."""
    with suppress(OSError, DataError):
        for below in islice(Walk(folder), max_folders):
            yield from (name for name in entry_names(below) if not name.startswith("."))


def matching_paths(folder: Path, pattern: str) -> list[Path]:
    """Returns the sorted paths below a folder that match a glob pattern, without hidden ones."""
    paths = [folder]
    for part in pattern.split("/"):
        if "*" in part:
            paths = [
                path / name for path in paths for name in _visible_names(path) if fnmatchcase(name, part)
            ]
        else:
            paths = [path / part for path in paths if exists(path / part)]
    return sorted(paths)


def _visible_names(folder: Path) -> list[str]:
    with suppress(OSError):
        return [name for name in entry_names(folder) if not name.startswith(".")]
    return []


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
