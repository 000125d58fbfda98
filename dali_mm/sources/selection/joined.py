"""Joins all the files and folders that a source's ``path`` names into one source."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, groupby

from dali_mm.core.sample import Sample, Source
from dali_mm.sources.selection.paths import Several, folders_among, parent_of
from dali_mm.storage import tree
from dali_mm.storage.locations import Location
from dali_mm.util.seeds import digest

Grouping = Callable[[Location, bool], Hashable]
"""A function from a location, and whether it is a folder, to a group key. Consecutive locations with the same
key are opened together."""


def each_alone(location: Location, is_folder: bool) -> Hashable:
    """A ``Grouping`` that opens every file and folder separately."""
    return location


def all_together(location: Location, is_folder: bool) -> Hashable:
    """A ``Grouping`` that opens all files and folders together."""
    return None


def files_of_a_folder(location: Location, is_folder: bool) -> Hashable:
    """A ``Grouping`` that opens the files of one folder together, and each folder separately.

    Folders are kept apart because the paths inside rows are relative to the folder of their own file.
    """
    return location if is_folder else ("files in", parent_of(location))


def all_folders(location: Location, is_folder: bool) -> Hashable:
    """A ``Grouping`` that opens folders and zips together, and each other file separately."""
    return "folders" if is_folder or tree.is_folder(location) else location


def grouped(locations: Sequence[Location], grouping: Grouping) -> list[Location | Several]:
    """Groups consecutive locations by ``grouping``, and returns the ``path`` that opens each group."""
    folders = folders_among(locations)
    groups = [
        tuple(group)
        for _, group in groupby(locations, lambda location: grouping(location, location in folders))
    ]
    return [group[0] if len(group) == 1 else Several(group) for group in groups]


def joined(parts: Sequence[Source]) -> Source:
    """Returns the parts concatenated into one source. A single part is returned as it is."""
    return parts[0] if len(parts) == 1 else Joined(parts)


class Joined(Source):
    """The concatenation of several sources of one kind."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]
        self.reads_whole_blocks = any(part.reads_whole_blocks for part in parts)
        if self.reads_whole_blocks:
            self.blocks = [block for part in parts for block in part.blocks]
        else:
            self.blocks = self._starts[-1:]
        fingerprints = [part.fingerprint for part in parts]
        self.fingerprint = f"{digest(*fingerprints):016x}" if all(fingerprints) else ""
        self.holds_scenes = parts[0].holds_scenes
        self.notices = [notice for part in parts for notice in part.notices]
        self.has_transform = parts[0].has_transform
        self.has_shared_keys = any(part.has_shared_keys for part in parts)
        self.contents = all(part.contents for part in parts) and digest([part.contents for part in parts])
        self.is_indexed = all(part.is_indexed for part in parts)

    def sample(self, row: int) -> Sample:
        """Returns the sample of a row. Rows are numbered consecutively across all parts."""
        index = bisect_right(self._starts, row) - 1
        return self._parts[index].sample(row - self._starts[index])

    def shared_keys(self, row: int) -> Sequence[str]:
        """Returns the keys of a row."""
        index = bisect_right(self._starts, row) - 1
        return self._parts[index].shared_keys(row - self._starts[index])

    def earlier_fingerprints(self, rows: int) -> list[str]:
        """Returns the fingerprints from before parts were added, or rows appended to the last one."""
        if not (self.fingerprint and rows <= len(self)):
            return []
        if len({part.reads_whole_blocks for part in self._parts}) > 1:
            return []
        index = bisect_left(self._starts, rows) - 1
        before = [part.fingerprint for part in self._parts[:index]]
        part, rows_in_part = self._parts[index], rows - self._starts[index]
        lasts = [*part.earlier_fingerprints(rows_in_part), *[part.fingerprint] * (rows_in_part == len(part))]
        return [f"{digest(*before, last):016x}" if before else last for last in lasts]

    def scene_names(self) -> list[str] | None:
        """Returns the scene of each row, or None if any part has no scenes."""
        names: list[str] = []
        for part in self._parts:
            if (part_names := part.scene_names()) is None:
                return None
            names += part_names
        return names
