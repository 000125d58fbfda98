"""Lays rows out ahead in forks of the helper process, for a run that is bound by planning."""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice

from dali_mm.core.sample import SampleId
from dali_mm.errors import DataError
from dali_mm.plan.packing.choice import WaitingSample
from dali_mm.plan.stream import Stream
from dali_mm.runtime.pickling import pickled
from dali_mm.runtime.schedule import Schedule
from dali_mm.util.forks import Fork

_MAX_FORKS = 4
"""Taking their results in and packing them costs the helper over a quarter of their time."""
_LEAST_BLOCK, _BLOCK = 4, 24
"""The number of rows that a fork is asked for at once."""


def suitable_sources(schedule: Schedule) -> set[str]:
    """Returns the sources of local conversations. Each fork would decode a row group of Parquet again."""
    recipe = schedule.recipe
    return {
        name
        for (name, source), entry in zip(schedule.sources.items(), recipe.sources, strict=True)
        if recipe.contents[name] == "conversations" and not (entry.has_urls or source.reads_whole_blocks)
    }


class LayoutForks:
    """Gives the samples of rows as they are drawn. Each source is read ahead by its share of the draws."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._names = schedule, suitable_sources(schedule)
        forks = [Fork(self._lay_out) for _ in range(min(schedule.placement.threads, _MAX_FORKS))]
        self._forks, self._rows_ahead = cycle(forks), 2 * _BLOCK * len(forks)
        self._requests: deque[tuple[Fork, str]] = deque()
        self._ready: dict[str, deque[list[WaitingSample]]] = defaultdict(deque)
        self._asked: Counter[str] = Counter()
        """The number of each source's next rows that are requested or ready."""
        self._drawn: Counter[str] = Counter()
        self._draws = self._rows_ahead

    def samples(self, stream: Stream) -> list[WaitingSample]:
        """Returns the samples of the row that the stream has just drawn, or none to leave it to the pool."""
        if (name := stream.name) not in self._names:
            return []
        samples = []
        if self._asked[name]:
            while not self._ready[name]:
                fork, source = self._requests.popleft()
                self._ready[source] += pickle.loads(fork.result())  # Only our own fork has written it.
            samples = self._ready[name].popleft()
            self._asked[name] -= 1
        self._drawn[name] += 1
        self._draws += 1
        ahead, asked = self._rows_ahead * self._drawn[name] // self._draws, self._asked[name]
        if ahead - asked >= (block := min(_BLOCK, ahead // 2)) >= _LEAST_BLOCK:
            self._ask(stream, [*islice(stream.upcoming(asked + block), asked, None)])
        return samples

    def _ask(self, stream: Stream, indexes: Sequence[int]) -> None:
        if indexes:
            (fork := next(self._forks)).ask([(stream.id_at(index), index) for index in indexes])
            self._requests.append((fork, stream.name))
            self._asked[stream.name] += len(indexes)

    def _lay_out(self, rows: Sequence[tuple[SampleId, int]]) -> bytes:
        """Runs in a fork."""
        return bytes(pickled([self._sound_samples(*row) for row in rows]))

    def _sound_samples(self, id_: SampleId, index: int) -> list[WaitingSample]:
        """The pool reports a row's faults, and a scene would arrive without its frames."""
        with suppress(DataError):
            sample = self._schedule.sources[id_.source].sample(id_.row)
            samples, errors = self._schedule.planner.items.build_all(sample, id_, index)
            if not errors and samples[0].item.sample.geometry is None:
                return samples
        return []
