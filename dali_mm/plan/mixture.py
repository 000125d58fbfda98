"""Decides which source the next row is drawn from, so that each gets its share."""

import heapq
import math
from collections.abc import Mapping, Sequence

import numpy as np

from dali_mm.core.sample import Source
from dali_mm.core.segments import IGNORED
from dali_mm.core.step import Item
from dali_mm.plan.stream import Stream
from dali_mm.recipe.resolved import ResolvedRecipe


def source_weights(
    recipe: ResolvedRecipe, sources: Mapping[str, Source], step: int | None = None
) -> list[float]:
    """Returns each source's weight at a step, or else its greatest weight."""
    row_counts = [len(source) for source in sources.values()]
    pairs, rows = list(zip(recipe.sources, row_counts, strict=True)), sum(row_counts)
    if recipe.epochs is not None:
        return [source.repeat * count for source, count in pairs]
    return [source.weight_at(step, count / rows) for source, count in pairs]


def has_schedule(recipe: ResolvedRecipe) -> bool:
    """Returns whether some weight changes with the step."""
    return any(isinstance(source.weight, dict) for source in recipe.sources)


def amount_of(item: Item, tokens: int, unit: str) -> int:
    """Returns how much a sample of so many tokens counts towards its source's share."""
    if unit == "labels":
        tokens = sum([len(segment.labels) - segment.labels.count(IGNORED) for segment in item.segments])
    return 1 if unit == "samples" else max(1, tokens)


class Clock:
    """Interleaves sources with fixed shares of the samples, by the times at which their rows are due."""

    credits: tuple[float, ...] = ()

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._queue = [(-math.inf, number, stream) for number, stream in enumerate(streams) if stream.weight]

    def next_stream(self, step: int) -> Stream | None:
        """Returns the running stream that is due first. An entry is brought up to date when it is on top."""
        while self._queue:
            due, number, stream = self._queue[0]
            if stream.has_ended:
                heapq.heappop(self._queue)
            elif len(self._queue) > 1 and stream.due != due:
                heapq.heapreplace(self._queue, (stream.due, number, stream))
            else:
                return stream
        return None


class Ledger:
    """Interleaves the sources of an endless run whose weights change, or are not shares of the samples.

    Whatever one source is given, all earn their current shares of. The one with the most credit comes next,
    so no source is ever far from what it has earned.
    """

    def __init__(self, recipe: ResolvedRecipe, streams: Sequence[Stream], credits: Sequence[float]) -> None:
        self._recipe, self._streams = recipe, streams
        self._sources = {stream.name: stream.source for stream in streams}
        self._numbers = {name: number for number, name in enumerate(self._sources)}
        self._credits = np.array(credits or [0] * len(streams), float)
        self._has_schedule, self._step = has_schedule(recipe), -1

    @property
    def credits(self) -> tuple[float, ...]:
        """What each source has earned and not been given."""
        return tuple(self._credits.tolist())

    def next_stream(self, step: int) -> Stream:
        """Returns the stream with the most credit, of those that have a weight at this step."""
        self._move_to(step)
        return self._streams[int((self._credits + self._paused).argmax())]

    def charge(self, source: str, amount: int, step: int) -> None:
        """Records that a source was given this much."""
        self._move_to(step)
        self._credits += amount * self._shares
        self._credits[self._numbers[source]] -= amount

    def _move_to(self, step: int) -> None:
        if self._step < 0 or (self._has_schedule and step != self._step):
            weights = source_weights(self._recipe, self._sources, step)
            self._step, self._shares = step, np.array(weights) / sum(weights)
            self._paused = np.where(self._shares, 0, -np.inf)
