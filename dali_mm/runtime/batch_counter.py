"""Counts the batches of a finite run by planning the run without reading pixels."""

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
"""A run with fewer rows is quick to count, so it has no progress bar and its count is not cached."""


class BatchCounter:
    """Finds the number of batches after which all ranks of a finite run end together.

    The counts of large runs are cached on disk.
    """

    def __init__(
        self,
        recipe: Recipe,
        sources: Mapping[str, Source],
        format_: Format,
        placement: Placement,
        resume_key: Any,
    ) -> None:
        # Counting skips damaged rows. With ``on_error: raise``, the run itself raises when it reaches them.
        self._recipe = recipe.model_copy(update={"on_error": "skip"})
        self._sources, self._format, self._placement = sources, format_, placement
        self._rows = (recipe.epochs or 0) * sum(
            len(source) * options.repeat
            for source, options in zip(sources.values(), recipe.sources, strict=True)
        )
        locations = [
            [str(value) for _, value in source if isinstance(value, str | Path) or _is_paths(value)]
            for source in recipe.sources
        ]
        limits = [limit.most for limit in Limit]
        self._key = (
            version("dali-mm"),
            str(recipe.folder),
            locations,
            resume_key,
            limits,
            placement.world_size,
        )
        self._entries: set[Path] = set()

    def end(self, start_of: Callable[[int], Position]) -> int:
        """Returns the step at which the rank with the most batches ends.

        ``start_of`` returns the position from which a given rank starts. In a process group, each rank counts
        only its own batches, and all ranks must call this. Otherwise this process counts for every rank.
        """
        placement = self._placement
        ranks = [placement.rank] if placement.is_grouped else range(placement.world_size)
        try:
            with ExitStack() as stack:
                start_bar = cache(
                    partial(self._start_bar, stack, self._rows * len(ranks) // placement.world_size)
                )
                local_end = max(self._end_of_rank(rank, start_of(rank), start_bar) for rank in ranks)
        except Exception:
            placement.max_over_ranks(0, 1)  # Report the failure, so that the other ranks do not wait forever.
            raise
        end, has_failed = placement.max_over_ranks(local_end, 0)
        if has_failed:
            raise DataError("another rank failed to count its batches; its error names the cause")
        return end

    def forget(self) -> None:
        """Removes the cached counts that this counter has used, so that the next run counts again."""
        for entry in self._entries:
            forget(entry)

    def _end_of_rank(self, rank: int, start: Position, start_bar: Callable[[], Callable[[int], None]]) -> int:
        """Returns the step at which that rank runs out of samples, from the cache if possible."""
        planner = Planner(self._recipe, self._sources, self._format, rank, self._placement.world_size)
        names = list(self._sources)

        def count() -> Iterator[NDArray[np.int64]]:
            """Yields one array: the end step, and then the source index and the row of each damaged row."""
            end, damaged, advance = start.step, set(), start_bar()
            with Workers(FETCHERS, "fetcher") as fetchers:
                for step in planner.steps(start, fetchers):
                    if step.items:
                        end += 1
                    lost = [skip for skip in step.skips if skip.scope == "sample"]
                    damaged |= {(skip.source, skip.row) for skip in lost if skip.reason.is_damage}
                    advance(len(step.items) + len(lost))
            yield np.array(
                [end, *(number for name, row in sorted(damaged) for number in (names.index(name), row))]
            )

        can_cache = all(source.fingerprint and not source.has_transform for source in self._sources.values())
        if self._rows < _LARGE_FROM_ROWS or not can_cache:
            return int(next(count())[0])
        entry = Path(f"census-{digest(self._key, rank, start):016x}")
        self._entries.add(entry)
        end, *damaged = cached_array(entry, (), np.int64, count).tolist()
        # A cached count usually goes stale because files that were missing have arrived since.
        if any(
            planner.would_admit(names[source_index], row)
            for source_index, row in zip(damaged[::2], damaged[1::2], strict=True)
        ):
            forget(entry)
            end = cached_array(entry, (), np.int64, count)[0]
        return int(end)

    def _start_bar(self, stack: ExitStack, rows: int) -> Callable[[int], None]:
        """Starts the progress bar, and returns a function that advances it by a number of rows."""
        shown = self._rows >= _LARGE_FROM_ROWS and os.environ.get("LOCAL_RANK", "0") == "0"
        progress = stack.enter_context(progress_bar(shown=shown))
        return partial(progress.advance, progress.add_task("Counting batches", total=rows))


def _is_paths(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(entry, str | Path) for entry in value)
