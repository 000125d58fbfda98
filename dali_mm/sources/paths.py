"""The paths of one source in a recipe, with their patterns expanded."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from braceexpand import braceexpand

from dali_mm.errors import RecipeError
from dali_mm.recipe.options import as_location, is_url
from dali_mm.sources.rows.parquet_file import RowGroups
from dali_mm.storage.locations import Location, kind_of
from dali_mm.storage.remote import is_http, matching_urls
from dali_mm.util.threads import FETCHERS, Workers

MAX_EXPANSIONS = 1_000_000

_Answer = TypeVar("_Answer")

_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True, slots=True)
class Several:
    """Files or folders that exist, and that one source opens together as its ``path``."""

    places: tuple[Location, ...]


@dataclass(frozen=True, slots=True)
class Paths:
    folder: Path
    """The folder of the recipe."""
    where: str
    """The source's place in the recipe, for errors."""
    dataset_folders: tuple[Location, ...] = ()
    """The folders that the recipe named, when ``split`` has chosen files below them."""
    row_groups: RowGroups = field(default_factory=RowGroups)
    """One cache for all Parquet files of the source, so that its memory does not grow with their number."""

    def existing(self, key: str, path: Any) -> Path:
        """A file or folder on this machine."""
        if not isinstance(path, Path):
            raise RecipeError(f"{self.where}.{key}: must be a local file or folder here, not {path!r:.80}")
        if full := self._local(path):
            return full
        raise RecipeError(f"{self.where}.{key}: no such file or folder: {self._full(str(path))}")

    def anywhere(self, key: str, path: Any) -> Location:
        """A file or folder on this machine, or a URL."""
        if not is_url(path):
            return self.existing(key, path)
        if kind_of(path) is None:
            raise RecipeError(f"{self.where}.{key}: nothing is at {path}")
        return str(path)

    def expanded(self, key: str, given: Any) -> list[Location]:
        """Everything that a path, a pattern or a list of them names, in order."""
        if isinstance(given, Several):
            return list(given.places)
        entries = given if isinstance(given, list | tuple) else [given]
        names = [name for entry in entries for name in self._without_braces(key, as_location(entry))]
        places = []
        for name, matches in zip(names, _for_each(self.matches, names), strict=True):
            places += matches or [self._unmatched(key, name)]
        repeated = [place for place, count in Counter(places).items() if count > 1]
        if repeated:
            raise RecipeError(f"{self.where}.{key}: it names {repeated[0]} more than once")
        return places

    def matches(self, pattern: Location) -> list[Location]:
        """A name that exists is never read as a pattern, so files may have brackets in their names."""
        if isinstance(pattern, Path):
            if full := self._local(pattern):
                return [full]
            names = glob.glob(os.path.expanduser(_slashed(pattern)), root_dir=self.folder, recursive=True)
            return [self._full(name) for name in sorted(names)]
        has_wildcards = "*" in pattern if is_http(pattern) else _WILDCARD.search(pattern)
        if has_wildcards and (urls := matching_urls(pattern)):
            return list(urls)
        return [pattern] if kind_of(pattern) else []

    def media_roots(self, media_root: Location | None, rows: Any) -> tuple[Location, ...]:
        """Where the paths inside rows start: ``media_root``, or else beside the rows or the recipe."""
        if media_root is not None:
            return (media_root if is_url(media_root) else self.existing("media_root", media_root),)
        if not isinstance(rows, Location | Several):
            return (self.folder,)
        first = self.expanded("path", rows)[0]
        beside = first if kind_of(first) == "directory" else parent_of(first)
        above = [
            folder for folder in self.dataset_folders if f"{first}".startswith(f"{folder}".rstrip("/") + "/")
        ]
        return tuple(dict.fromkeys([beside, *above, self.folder]))

    def _full(self, name: str) -> Path:
        full = self.folder / os.path.expanduser(name)
        return full.resolve() if ".." in full.parts else full

    def _local(self, path: Path) -> Path | None:
        for spelling in (str(path), _slashed(path)):
            if os.path.exists(self.folder / os.path.expanduser(spelling)):
                return self._full(spelling)
        return None

    def _without_braces(self, key: str, path: Location) -> list[Location]:
        if "{" not in str(path) or (isinstance(path, Path) and self._local(path)):
            return [path]
        try:
            names = list(islice(braceexpand(str(path), escape=False), MAX_EXPANSIONS + 1))
        except ValueError:  # The braces do not come in pairs.
            return [path]
        if len(names) > MAX_EXPANSIONS:
            raise RecipeError(f"{self.where}.{key}: {path} stands for more than {MAX_EXPANSIONS:,} names")
        return [as_location(name) for name in names]

    def _unmatched(self, key: str, name: Location) -> Location:
        if _WILDCARD.search(str(name)) and not is_http(name):
            pattern = self._full(str(name)) if isinstance(name, Path) else name
            raise RecipeError(f"{self.where}.{key}: no file or folder matches {pattern}")
        return self.anywhere(key, name)


def folders_among(places: Sequence[Location]) -> set[Location]:
    kinds = _for_each(kind_of, places)
    return {place for place, kind in zip(places, kinds, strict=True) if kind == "directory"}


def _for_each(ask: Callable[[Location], _Answer], places: Sequence[Location]) -> list[_Answer]:
    """Asks about many URLs at once, since each answer takes a round trip."""
    if sum(map(is_url, places)) < 2:
        return [ask(place) for place in places]
    with Workers(FETCHERS, "fetcher") as fetchers:
        return list(fetchers.in_order(ask, places))


def parent_of(place: Location) -> Location:
    return place.parent if isinstance(place, Path) else os.path.dirname(place)


def _slashed(path: Path) -> str:
    """A recipe that was written on Windows may have backslashes."""
    return str(path).replace("\\", "/")
