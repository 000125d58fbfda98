"""Chooses the rows that the sources of a recipe hold out from training.

1. Rows that share a picture, a video or a place form a group, which its first row stands for.
2. A number holds out the groups of the first rows, and a fraction holds out groups all over the source. So
   appending data moves no row across the line, unless it makes a number's groups far too large.
3. A place that one source holds out is held out of all the others too.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.selection.groups import first_rows
from dali_mm.sources.selection.places import PlaceSet, place_of
from dali_mm.sources.selection.subset import RowNumbers
from dali_mm.util.seeds import digest, hashed

_ROWS_AT_ONCE = 1 << 22
_MAX_GROWTH = 3
_UNGROUPED = "try a fraction; `holdout_groups: false` would choose each row or scene by itself"


class Holdout:
    """The rows of one source that training must not see."""

    def __init__(self, source: Source, options: SourceOptions, where: str) -> None:
        self.source, self.options, self.where = source, options, where

    @cached_property
    def places(self) -> list[str] | None:
        """The place of each row, or None if the rows have no scenes."""
        names = self.source.scene_names()
        return None if names is None else [*map(place_of, names)]

    @cached_property
    def own_rows(self) -> RowNumbers:
        """The rows that the source's own ``holdout`` chooses, sorted."""
        holdout, total = self.options.holdout, len(self.source)
        if holdout is None:
            return np.empty(0, np.int64)
        count = holdout if isinstance(holdout, int) else max(1, round(holdout * total))
        if count >= total:
            raise RecipeError(
                f"{self.where}.holdout: {holdout} leaves none of the source's {total} rows for training"
            )
        if not self.options.holdout_groups:
            scenes = self.source.scene_names()
            rows = _lowest_rows(total, count) if scenes is None else _rows_of_lowest_scenes(scenes, count)
        elif self.places is None and not self.source.has_shared_keys:
            rows = np.arange(count) if isinstance(holdout, int) else _spread_rows(total, holdout)
        else:
            rows = np.flatnonzero(np.isin(self._first_rows, self._chosen_groups(holdout)))
        if len(rows) in (0, total) or len(rows) > max(total / 2, 2 * count):
            shared = "a picture or a video" if self.places is None else "a place"
            raise RecipeError(
                f"{self.where}.holdout: rows that share {shared} are held out together, and there are too "
                f"few such groups to hold {count} of the {total} rows out and train on the others "
                f"({_UNGROUPED})"
            )
        return rows

    def rows_of_places(self, places: PlaceSet) -> RowNumbers:
        """Returns the rows that show one of these places, with the other rows of their groups."""
        wanted = {place for place in set(self.places or ()) if place in places}
        rows = np.array([row for row, place in enumerate(self.places or ()) if place in wanted], np.int64)
        return np.flatnonzero(np.isin(self._first_rows, self._first_rows[rows])) if wanted else rows

    def places_at(self, rows: RowNumbers) -> Iterable[str]:
        """Returns the places that these rows show."""
        return () if self.places is None else {self.places[row] for row in rows.tolist()}

    @cached_property
    def _first_rows(self) -> RowNumbers:
        settings = [getattr(self.options, key, None) for key in ("columns", "media_root")]
        return first_rows(self.source, self.places, self.options.has_urls, settings)

    def _chosen_groups(self, holdout: float) -> RowNumbers:
        """Returns row numbers. The groups that begin at them are held out."""
        groups, places = self._first_rows, self.places
        if places is not None:  # A row that names no scene is damaged, and stays in training.
            groups = groups[np.array([*map(bool, places)], bool)]
        if isinstance(holdout, int):
            first_groups, sizes = np.unique(groups[np.isin(groups, groups[:holdout])], return_counts=True)
            if sizes.sum() <= _MAX_GROWTH * holdout:
                return first_groups
            # In shuffled data, the first rows may touch nearly every group.
            return first_groups[: np.searchsorted(np.cumsum(sizes), holdout) + 1]
        if places is None:
            return _spread_rows(len(self.source), holdout)
        groups = np.unique(groups)
        # New scenes are sorted in between the others, so a place is chosen by its name.
        names = [places[row].rpartition("/")[2] for row in groups.tolist()]
        chosen = groups[np.array([digest("holdout", name) < holdout * 2**64 for name in names], bool)]
        return chosen if len(chosen) else groups[:1]


def _spread_rows(total: int, fraction: float) -> RowNumbers:
    """Returns one row of each run of ``1 / fraction`` rows. That of the first run is row 0."""
    bounds = np.ceil(np.arange(int(total * fraction) + 2) / max(fraction, 2**-60) - 1e-9).astype(np.int64)
    draws = hashed(np.arange(len(bounds) - 1, dtype=np.uint64), digest("holdout")) >> np.uint64(33)
    rows = bounds[:-1] + draws.astype(np.int64) % np.diff(bounds)
    rows[0] = 0
    return rows[rows < total]


def _lowest_rows(total: int, count: int) -> RowNumbers:
    """Returns the numbers of the ``count`` rows with the lowest ranks, sorted."""
    lowest = np.empty(0, np.uint64)
    step = max(count, _ROWS_AT_ONCE)
    for start in range(0, total, step):
        rows = np.concatenate([lowest, np.arange(start, min(start + step, total), dtype=np.uint64)])
        lowest = rows[np.argpartition(hashed(rows, digest("holdout")), count - 1)[:count]]
    return np.sort(lowest).astype(np.int64)


def _rows_of_lowest_scenes(scenes: Sequence[str], count: int) -> RowNumbers:
    """Returns the rows of the lowest-ranked scenes, taking whole scenes until there are ``count`` or more.

    A row that is too damaged to name its scene stays in training, where it is reported.
    """
    row_counts = Counter(name for name in scenes if name)
    chosen = set()
    held_out_rows = 0
    for name in sorted(row_counts, key=lambda name: digest("holdout", name)):
        if held_out_rows >= count:
            break
        chosen.add(name)
        held_out_rows += row_counts[name]
    return np.array([row for row, name in enumerate(scenes) if name in chosen], np.int64)
