"""Resolves the paths of one source in a recipe, and expands their patterns."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from braceexpand import braceexpand

from dali_mm.errors import RecipeError
from dali_mm.recipe.options import as_location, is_url
from dali_mm.sources.rows.parquet_file import RowGroups
from dali_mm.storage.locations import Confined, Location, kind_of
from dali_mm.storage.remote import is_http, matching_urls
from dali_mm.storage.tree import is_file, is_folder
from dali_mm.util.threads import FETCHERS, Workers

MAX_EXPANSIONS = 1_000_000

_Result = TypeVar("_Result")

_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True, slots=True)
class Several:
    """Several existing files or folders that one source opens together as its ``path``."""

    locations: tuple[Location, ...]


@dataclass(frozen=True, slots=True)
class Paths:
    """Resolves the paths of one source relative to the recipe's folder.

    Methods that take a ``key`` name that recipe key in the ``RecipeError`` that they raise for a bad path.
    """

    folder: Path
    """The folder of the recipe."""
    where: str
    """The source's position in the recipe, such as ``sources[0]``, for error messages."""
    dataset_folders: tuple[Location, ...] = ()
    """The folders that the recipe named, when ``split`` has chosen files below them."""
    excluded_rows: Mapping[Location, Collection[int]] = field(default_factory=dict)
    """The numbers of the rows that the dataset's own description leaves out of each file."""
    row_groups: RowGroups = field(default_factory=RowGroups)
    """One cache for all Parquet files of the source, so that its memory does not grow with their number."""

    def existing(self, key: str, path: Any) -> Path:
        """Returns the full path of a local file or folder, which must exist."""
        if not isinstance(path, Path):
            raise RecipeError(f"{self.where}.{key}: must be a local file or folder here, not {path!r:.80}")
        if full := self._local(path):
            return full
        raise RecipeError(f"{self.where}.{key}: no such file or folder: {self._full(str(path))}")

    def existing_location(self, key: str, path: Any) -> Location:
        """Returns the location of a local file or folder, or of a URL. The location must exist."""
        if not is_url(path):
            return self.existing(key, path)
        if kind_of(path) is None:
            raise RecipeError(f"{self.where}.{key}: no file or folder exists at {path}")
        return str(path)

    def expanded(self, key: str, value: Any) -> list[Location]:
        """Returns all the files and folders that a path, a pattern or a list of them names, in order."""
        if isinstance(value, Several):
            return list(value.locations)
        entries = value if isinstance(value, list | tuple) else [value]
        names = [name for entry in entries for name in self._without_braces(key, as_location(entry))]
        locations = []
        for name, matches in zip(names, _for_each(self.matches, names), strict=True):
            locations += matches or [self._unmatched(key, name)]
        repeated = [location for location, count in Counter(locations).items() if count > 1]
        if repeated:
            raise RecipeError(f"{self.where}.{key}: the paths name {repeated[0]} more than once")
        return locations

    def matches(self, pattern: Location) -> list[Location]:
        """Returns the files and folders that match ``pattern``, which may be none.

        A local name that exists is never read as a pattern, so files may have brackets in their names.
        """
        if isinstance(pattern, Path):
            if full := self._local(pattern):
                return [full]
            names = glob.glob(os.path.expanduser(_slashed(pattern)), root_dir=self.folder, recursive=True)
            return [self._full(name) for name in sorted(names)]
        is_pattern = "*" in pattern if is_http(pattern) else _WILDCARD.search(pattern)
        if is_pattern and (urls := matching_urls(pattern)):
            return list(urls)
        return [pattern] if kind_of(pattern) else []

    def media_roots(self, media_root: Any, rows_path: Any) -> tuple[Location, ...]:
        """Returns the folders in which to look for the files that rows name, in order.

        If ``media_root`` is set, no path leads out of its folders. Otherwise they are the folder of the rows,
        any of ``dataset_folders`` above it, and for local rows the recipe's folder.
        """
        if media_root is not None:
            roots = media_root if isinstance(media_root, tuple) else [media_root]
            return Confined(root if is_url(root) else self.existing("media_root", root) for root in roots)
        if not isinstance(rows_path, Location | Several):
            return (self.folder,)
        first = self.expanded("path", rows_path)[0]
        rows_folder = first if kind_of(first) == "directory" else parent_of(first)
        folders_above = [
            folder for folder in self.dataset_folders if f"{first}".startswith(f"{folder}".rstrip("/") + "/")
        ]
        if is_url(first):
            return Confined(dict.fromkeys([rows_folder, *folders_above]))
        return tuple(dict.fromkeys([rows_folder, *folders_above, self.folder]))

    def _full(self, name: str) -> Path:
        full = self.folder / os.path.expanduser(name)
        return full.resolve() if ".." in full.parts else full

    def _local(self, path: Path) -> Path | None:
        for spelling in (str(path), _slashed(path)):
            full = self.folder / os.path.expanduser(spelling)
            if os.path.exists(full) or is_folder(full) or is_file(full):  # The last two look into zips.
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
            raise RecipeError(f"{self.where}.{key}: {path} expands to more than {MAX_EXPANSIONS:,} names")
        return [as_location(name) for name in names]

    def _unmatched(self, key: str, name: Location) -> Location:
        if _WILDCARD.search(str(name)) and not is_http(name):
            pattern = self._full(str(name)) if isinstance(name, Path) else name
            raise RecipeError(f"{self.where}.{key}: no file or folder matches {pattern}")
        return self.existing_location(key, name)


def has_wildcards(value: Any) -> bool:
    """Returns whether a path, or one of a list of paths, is a pattern that leaves its matches open."""
    return any(
        _WILDCARD.search(str(entry)) for entry in (value if isinstance(value, list | tuple) else [value])
    )


def folders_among(locations: Sequence[Location]) -> set[Location]:
    """Returns those of the locations that are folders."""
    kinds = _for_each(kind_of, locations)
    return {location for location, kind in zip(locations, kinds, strict=True) if kind == "directory"}


def _for_each(query: Callable[[Location], _Result], locations: Sequence[Location]) -> list[_Result]:
    """Returns ``query(location)`` for each location, in order.

    If there are several URLs, the queries run in parallel, since each one takes a network round trip.
    """
    if sum(map(is_url, locations)) < 2:
        return [query(location) for location in locations]
    with Workers(FETCHERS, "fetcher") as fetchers:
        return list(fetchers.in_order(query, locations))


def parent_of(location: Location) -> Location:
    """Returns the folder that holds a local path or a URL."""
    return location.parent if isinstance(location, Path) else os.path.dirname(location)


def _slashed(path: Path) -> str:
    """Returns the path with forward slashes, since a recipe written on Windows may have backslashes."""
    return str(path).replace("\\", "/")
