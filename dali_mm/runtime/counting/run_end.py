"""Knows at which step a finite run ends, and keeps the counts that find it out."""

import logging
from collections.abc import Callable

from dali_mm.core.position import KnownEnd, OpenEnd, Position
from dali_mm.errors import DataError
from dali_mm.runtime.counting.counter import BatchCounter
from dali_mm.runtime.counting.task import CountTask
from dali_mm.runtime.placement import Placement


class RunEnd:
    """The counts of one loop over a run. The ``end`` of a position says which of them applies to it."""

    def __init__(self, counter: BatchCounter, placement: Placement, start: Position) -> None:
        self._counter, self._placement = counter, placement
        self._counts: dict[OpenEnd, CountTask] = {}
        self._starts: dict[OpenEnd, Callable[[int], Position]] = {
            OpenEnd.AS_FROM_THE_START: lambda rank: start
        }

    def count_from(self, end: OpenEnd, start_of_rank: Callable[[int], Position], *, again: bool) -> None:
        """Sets the positions from which the count of ``end`` starts. With ``again``, it drops any so far."""
        self._starts[end] = start_of_rank
        if again:
            self.stop()
            self._counts.pop(end, None)

    def begin(self, end: OpenEnd) -> CountTask:
        """Returns a count, and begins it unless it is running or finished."""
        count = self._counts.get(end)
        if count is None or count.has_failed:
            count = self._counts[end] = self._counter.start(self._starts[end])
        return count

    def stop(self) -> None:
        """Stops the counts that are still running."""
        for count in self._counts.values():
            count.stop()

    def total(self, position: Position) -> int:
        """Returns the total number of batches, and waits for their count if necessary."""
        return position.end.step if isinstance(position.end, KnownEnd) else self.begin(position.end).result()

    def promised(self, position: Position, *, waits: bool = True) -> int | None:
        """Returns the number of batches that the ranks or ``len()`` rely on, or None if they rely on none.

        Without ``waits``, it is also None while the count is running.
        """
        if isinstance(position.end, KnownEnd):
            return position.end.step
        count = self._counts.get(position.end)
        return self.total(position) if count and (waits or count.is_done) else None

    def check(self, step: int, position: Position, *, waits: bool = False) -> None:
        """Handles a step past the promised end: warns on a single rank, and raises if there are several."""
        end = self.promised(position, waits=waits)
        if end is None or step < end:
            return
        self._counter.forget()
        if self._placement.world_size > 1:
            raise DataError(
                f"rank {self._placement.rank} has more than the {end} batches that all ranks agreed on, so "
                "its files have changed since they were counted; start or resume the run to count again"
            )
        self._counts.pop(OpenEnd.AS_FROM_THE_START, None)
        if step == end:
            logging.getLogger("dali_mm").warning(
                "the files have changed since they were counted, so the run has more than %d batches", end
            )
