"""One source made of all the files and folders that its ``path`` names."""

from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, groupby

from dali_mm.core.sample import Sample, Source
from dali_mm.sources.paths import Several, folders_among, parent_of
from dali_mm.storage.locations import Location
from dali_mm.util.seeds import digest

Grouping = Callable[[Location, bool], Hashable]
"""Takes a path and whether it is a folder. Neighbours for which it gives one value are opened together."""


def each_alone(place: Location, is_folder: bool) -> Hashable:
    return place


def all_together(place: Location, is_folder: bool) -> Hashable:
    return None


def files_of_a_folder(place: Location, is_folder: bool) -> Hashable:
    """Each folder is opened apart, because the paths inside rows start beside their own file."""
    return place if is_folder else ("files in", parent_of(place))


def all_folders(place: Location, is_folder: bool) -> Hashable:
    return "folders" if is_folder else place


def grouped(places: Sequence[Location], grouping: Grouping) -> list[Location | Several]:
    """The ``path`` of each part of a source."""
    folders = folders_among(places)
    groups = [tuple(group) for _, group in groupby(places, lambda place: grouping(place, place in folders))]
    return [group[0] if len(group) == 1 else Several(group) for group in groups]


def joined(parts: Sequence[Source]) -> Source:
    return parts[0] if len(parts) == 1 else Joined(parts)


class Joined(Source):
    """The rows of several sources of one kind, end to end."""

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
        self.unframed = parts[0].unframed
        self.strays = [stray for part in parts for stray in part.strays]
        self.has_transform = parts[0].has_transform
        self.is_indexed = all(part.is_indexed for part in parts)

    def sample(self, row: int) -> Sample:
        index = bisect_right(self._starts, row) - 1
        return self._parts[index].sample(row - self._starts[index])

    def scene_names(self) -> list[str] | None:
        names: list[str] = []
        for part in self._parts:
            if (part_names := part.scene_names()) is None:
                return None
            names += part_names
        return names
