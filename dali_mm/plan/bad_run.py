"""Tells a source with some bad rows from one that will never give a good one."""

from dali_mm.core.recipe import Recipe
from dali_mm.core.sample import Skip
from dali_mm.errors import DataError

_PATIENCE_WITHOUT_DAMAGE = 20
"""Rows left out by rule, unlike damaged ones, may well lie together in a healthy dataset."""


class BadRun:
    def __init__(self, rows: int, limit: int, recipe: Recipe) -> None:
        self._rows, self._limit, self._is_endless = rows, limit, recipe.epochs is None
        self._seen: set[int] = set()
        self._length = self._damaged = 0

    def end(self) -> None:
        self._seen.clear()
        self._length = self._damaged = 0

    def extend(self, skip: Skip) -> None:
        """Raises with the latest cause once every row is bad, or too many in succession."""
        if not (skip.reason.is_damage or self._is_endless):
            return  # A finite run ends by itself.
        self._seen.add(skip.row)
        self._length += 1
        self._damaged += skip.reason.is_damage
        if len(self._seen) == self._rows:
            raise DataError(f"no row of source {skip.source!r} is usable. The last: {skip}", skip.reason)
        if self._damaged >= self._limit or self._length >= self._limit * _PATIENCE_WITHOUT_DAMAGE:
            raise DataError(f"{self._length} rows in succession were skipped. The last: {skip}", skip.reason)
