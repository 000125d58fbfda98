"""Sorts the files of an unrecognised folder into series, with a file for each frame, and single files."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from dali_mm.sources.scenes.files.folder import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Folder
from dali_mm.storage.tree import is_folder, names_below

_NUMBERED = re.compile(r"([^0-9*]*)[0-9](?:[^*]*[0-9])?([^0-9*]*)")
_MAX_FOLDERS = 40


class FileGroups(NamedTuple):
    """The files of a folder and of its subfolders, by their paths in it."""

    series: dict[str, list[str]]
    """The files that match each pattern."""
    singles: list[str]
    """The files that belong to no series, and likely files of intrinsics in the folder above."""
    videos: list[str]


def has_pictures(path: Path) -> bool:
    """Returns whether an image or a video lies in a folder, or in one of the first folders below it."""
    suffixes = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    return any(name.lower().endswith(suffixes) for name in names_below(path, _MAX_FOLDERS))


def file_groups(path: Path) -> FileGroups:
    """Returns the groups of a folder's files."""
    folder = Folder(path)
    files = [file for subfolder in ("", *_subfolders(folder)) for file in folder.names(subfolder).values()]
    videos = [file for file in files if file.lower().endswith(VIDEO_SUFFIXES)]
    series, singles = _grouped(files)
    above = folder.matching(r"(?:k|.*(?:intrinsic|calib|camera).*)\.(?:txt|json|npy)", "..").values()
    return FileGroups(series | _series_of_any_names(files), [*singles, *above], videos)


def groups_of_video(path: Path, groups: FileGroups, name: str) -> FileGroups:
    """Returns the groups of one of several videos: what is named after it, and what is named after none."""
    folder, others = Folder(path), {Path(video).stem for video in groups.videos}
    is_own = re.compile(rf"{re.escape(name)}([._ -]\D*)?").fullmatch
    named = [
        file
        for subfolder in ("", *_subfolders(folder))
        for own, file in folder.names(subfolder).items()
        if is_own(own)
    ]
    series, singles = _grouped(file for one in named for file in folder.names(one).values())
    shared = [file for file in groups.singles if not any(other in file for other in others)]
    return FileGroups(series, [*named, *singles, *shared], groups.videos)


def _subfolders(folder: Folder) -> list[str]:
    return [name for name in list(folder.names())[:1000] if is_folder(folder.path / name)][:_MAX_FOLDERS]


def _grouped(files: Iterable[str]) -> tuple[dict[str, list[str]], list[str]]:
    by_pattern: dict[str, list[str]] = defaultdict(list)
    for file in files:
        subfolder, name = os.path.split(file)
        numbered = _NUMBERED.fullmatch(name)
        by_pattern[os.path.join(subfolder, f"{numbered[1]}*{numbered[2]}" if numbered else name)].append(file)
    series = {pattern: found for pattern, found in by_pattern.items() if len(found) > 1}
    return series, [found[0] for found in by_pattern.values() if len(found) == 1]


def _series_of_any_names(files: Iterable[str]) -> dict[str, list[str]]:
    """Returns patterns such as ``rgb/*.jpg`` whose files have the names of those in another subfolder."""
    by_pattern: dict[str, dict[str, str]] = defaultdict(dict)
    for file in files:
        subfolder, name = os.path.split(file)
        stem, suffix = os.path.splitext(name)
        if subfolder:
            by_pattern[f"{subfolder}/*{suffix}"][stem] = file
    return {
        pattern: list(by_pattern[pattern].values())
        for pair in combinations(by_pattern, 2)
        if len(by_pattern[pair[0]].keys() & by_pattern[pair[1]].keys()) > 1
        for pattern in pair
        if pattern.lower().endswith((*IMAGE_SUFFIXES, ".npy", ".pfm", ".exr"))
    }
