"""Finds the step at which all ranks of a finite run end, by planning it without reading pixels."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.format import Format
from dali_mm.core.position import Position
from dali_mm.core.sample import Source
from dali_mm.errors import DataError
from dali_mm.plan.planner import Planner
from dali_mm.recipe.recipe import Recipe
from dali_mm.runtime.placement import Placement
from dali_mm.storage.cache import cached_array, forget
from dali_mm.util.limits import Limit
from dali_mm.util.progress import progress_bar
from dali_mm.util.seeds import digest
from dali_mm.util.threads import FETCHERS, Workers

_LARGE_FROM_ROWS = 1000
"""A smaller run is counted in a moment, without a bar, and afresh."""


class BatchCounter:
    def __init__(
        self,
        recipe: Recipe,
        sources: Mapping[str, Source],
        format_: Format,
        placement: Placement,
        resume_key: Any,
    ) -> None:
        self._recipe = recipe.model_copy(update={"on_error": "skip"})  # Damage is raised in its turn, later.
        self._sources, self._format, self._placement = sources, format_, placement
        self._rows = (recipe.epochs or 0) * sum(
            len(source) * options.repeat
            for source, options in zip(sources.values(), recipe.sources, strict=True)
        )
        places = [
            [str(value) for _, value in source if isinstance(value, str | Path) or _is_paths(value)]
            for source in recipe.sources
        ]
        limits = [limit.most for limit in Limit]
        self._key = (version("dali-mm"), str(recipe.folder), places, resume_key, limits, placement.world_size)
        self._entries: set[Path] = set()

    def end(self, start_of: Callable[[int], Position]) -> int:
        """In a process group each rank counts its own share, and all must call this. Else it counts all."""
        placement = self._placement
        ranks = [placement.rank] if placement.is_grouped else range(placement.world_size)
        try:
            with ExitStack() as stack:
                bar = cache(partial(self._start_bar, stack, self._rows * len(ranks) // placement.world_size))
                own = max(self._own_end(rank, start_of(rank), bar) for rank in ranks)
        except Exception:
            placement.greatest(0, 1)  # The others must not wait for this rank.
            raise
        end, has_failed = placement.greatest(own, 0)
        if has_failed:
            raise DataError("another rank failed to count its batches; its error names the cause")
        return end

    def forget(self) -> None:
        for entry in self._entries:
            forget(entry)

    def _own_end(self, rank: int, start: Position, bar: Callable[[], Callable[[int], None]]) -> int:
        planner = Planner(self._recipe, self._sources, self._format, rank, self._placement.world_size)
        names = list(self._sources)

        def count() -> Iterator[NDArray[np.int64]]:
            """The end, then the source and row of each damaged row."""
            end, damaged, advance = start.step, set(), bar()
            with Workers(FETCHERS, "fetcher") as fetchers:
                for step in planner.steps(start, fetchers):
                    end += bool(step.items)
                    lost = [skip for skip in step.skips if skip.scope == "sample"]
                    damaged |= {(skip.source, skip.row) for skip in lost if skip.reason.is_damage}
                    advance(len(step.items) + len(lost))
            yield np.array([end, *(n for name, row in sorted(damaged) for n in (names.index(name), row))])

        can_cache = all(source.fingerprint and not source.has_transform for source in self._sources.values())
        if self._rows < _LARGE_FROM_ROWS or not can_cache:
            return int(next(count())[0])
        entry = Path(f"census-{digest(self._key, rank, start):016x}")
        self._entries.add(entry)
        end, *damaged = cached_array(entry, (), np.int64, count).tolist()
        # Files that were missing, and have arrived since, are the usual way for a count to go stale.
        if any(
            planner.would_admit(names[s], row) for s, row in zip(damaged[::2], damaged[1::2], strict=True)
        ):
            forget(entry)
            end = cached_array(entry, (), np.int64, count)[0]
        return int(end)

    def _start_bar(self, stack: ExitStack, rows: int) -> Callable[[int], None]:
        shown = self._rows >= _LARGE_FROM_ROWS and os.environ.get("LOCAL_RANK", "0") == "0"
        progress = stack.enter_context(progress_bar(shown=shown))
        return partial(progress.advance, progress.add_task("Counting batches", total=rows))


def _is_paths(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(entry, str | Path) for entry in value)
