"""Finds the scene of each row, and selects scenes by a list file, by names or by patterns."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.notice import Notice
from dali_mm.core.sample import Source
from dali_mm.errors import DataError, RecipeError
from dali_mm.sources.rows.keys import KeyOptions
from dali_mm.sources.scenes.files.name_arrays import read_name_array
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.subset import Renumbered
from dali_mm.storage.cache import cached_array
from dali_mm.storage.files import read_text
from dali_mm.util.progress import progress_bar

_CACHED_FROM_ROWS = 2000
_COLOUR_FOLDER = re.compile(r"(?i).*(colou?r|rgb|images?|frames)(_\d+)?")
_LIST_SUFFIXES = (".txt", ".json", ".lst", ".list", ".csv", ".npy")


def read_scene_names(
    source: Source, scene_of: Callable[[int], str], keys: KeyOptions | None = None
) -> list[str]:
    """Returns the scene name of every row by calling ``scene_of``. A damaged row gets an empty name.

    The names of a large source are cached on disk if it allows that. ``keys`` are the options that rename
    the keys from which ``scene_of`` reads.
    """

    def names() -> Iterator[str]:
        with progress_bar(shown=len(source) >= _CACHED_FROM_ROWS) as progress:
            for row in progress.track(range(len(source)), description="Finding each row's scene"):
                try:
                    yield scene_of(row).replace("\0", "")
                except DataError:
                    yield ""

    def encoded() -> Iterator[NDArray[np.uint8]]:
        yield np.frombuffer("\0".join(names()).encode(errors="surrogatepass"), np.uint8)

    if len(source) < _CACHED_FROM_ROWS or not source.can_be_cached:
        return list(names())
    cache_key = f"scenes of {type(source).__name__} {source.fingerprint}"
    stored = cached_array(
        cache_key,
        (len(source), source.contents, keys and (keys.columns, keys.ignore_keys)),
        np.uint8,
        encoded,
    )
    return stored.tobytes().decode(errors="surrogatepass").split("\0")


def slashed(name: str) -> str:
    """Returns a scene's or a frame's name as a plain relative path with forward slashes."""
    return name.replace("\\", "/").removeprefix("./").rstrip("/")


def spellings_of(name: str) -> set[str]:
    """Returns a scene's whole path, its own folder and the paths of the folders above it."""
    parts = name.split("/")
    return {parts[-1], *("/".join(parts[: end + 1]) for end in range(len(parts)))} - {""}


def scene_of_files(colour: str, depth: str | None) -> str:
    """Returns the innermost folder name that a frame's colour and depth paths share, or an empty string.

    For ``a/color/0.jpg`` and ``a/depth/0.png``, that name is ``a``, as it is for the colour alone.
    """
    folders = re.split(r"[/\\]", colour)[:-1]
    if depth is None:
        return next((name for name in reversed(folders) if not _COLOUR_FOLDER.fullmatch(name)), "")
    return next((name for name in reversed(folders) if name in re.split(r"[/\\]", depth)[:-1]), "")


def chosen_scenes(source: Source, entries: Sequence[str], paths: Paths) -> Source:
    """Returns the source restricted to the scenes that the entries of the recipe's ``scenes`` key name."""
    wanted = []
    for entry in entries:
        if entry.lower().endswith(_LIST_SUFFIXES) or os.path.isfile(paths.folder / os.path.expanduser(entry)):
            wanted += read_scene_list(paths.existing("scenes", Path(entry)))
        else:
            wanted.append(entry)
    names = source.scene_names() or []
    notices = [*source.notices]
    kept, source.notices = matching_scenes(names, wanted, f"{paths.where}.scenes", notices), notices
    rows = np.array([row for row, name in enumerate(names) if name in kept], np.int64)
    return source if len(rows) == len(source) else Renumbered(source, rows)


def read_scene_list(path: Path) -> list[str]:
    """Returns the scene names in a list file.

    The file is a JSON or NumPy array of names, or a text file with one name on each line and comments after
    ``#``.
    """
    if path.suffix.lower() == ".npy":
        return read_name_array(path)
    if path.suffix.lower() == ".json":
        names = read_json(path)
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise RecipeError(f"{path}: a JSON list of scenes must be an array of their names")
        return names
    lines = (re.split(r"(?:^|\s)#", line)[0].strip().strip('"') for line in read_text(path).splitlines())
    return [line for line in lines if line]


def matching_scenes(
    names: Sequence[str], wanted: Sequence[str], where: str, notices: list[Notice]
) -> set[str]:
    """Returns the scene names that match any entry of ``wanted``. Entries may have wildcards.

    An entry may name a scene by its whole path, by its own folder, or by a folder above it. An entry that
    matches nothing causes a warning. If no entry matches, ``RecipeError`` is raised.
    """
    scenes_by_spelling: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        for spelling in spellings_of(name):
            scenes_by_spelling.setdefault(spelling, []).append(name)
    kept: set[str] = set()
    unmatched = []
    for entry in wanted:
        pattern = slashed(entry)
        if pattern in scenes_by_spelling:
            spellings = [pattern]
        elif set("*?[") & set(pattern):
            spellings = fnmatch.filter(scenes_by_spelling, pattern)
        else:
            spellings = []
        if not spellings:
            unmatched.append(entry)
        kept.update(name for spelling in spellings for name in scenes_by_spelling[spelling])
    if not kept:
        raise RecipeError(
            f"{where}: the list names none of the source's scenes. It asks for {list(wanted[:3])!r:.120}, "
            f"but the scenes have names such as {next(filter(None, names), '')!r:.80}"
        )
    if unmatched:
        message = f"{where}: {len(unmatched)} of its {len(wanted)} entries match no scene of the source"
        notices.append(Notice("scenes that are not found", f"{message}, such as {unmatched[0]!r:.80}."))
    return kept
