"""Lays rows out ahead in blocks, on the planning thread or in forks of the helper process.

A block opens its file once. All its rows are read before any is laid out, which keeps the code of each stage
in the processor's caches.
"""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

from dali_mm.core.sample import Sample, SampleId, Source
from dali_mm.errors import DataError, RecipeError
from dali_mm.plan.items import ItemBuilder
from dali_mm.plan.packing.choice import WaitingSample
from dali_mm.plan.stream import Stream
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.runtime.pickling import pickled
from dali_mm.storage.files import keeping_open
from dali_mm.util.forks import Fork
from dali_mm.util.parent_calls import map_calling_together

MAX_FORKS = 4
"""Taking their results in and packing them costs the helper over a quarter of their time."""
_LEAST_BLOCK, _BLOCK = 4, 32
"""The number of rows that are laid out at once."""

_Rows = Sequence[tuple[SampleId, int]]


def suitable_sources(recipe: ResolvedRecipe, sources: Mapping[str, Source]) -> dict[str, Source]:
    """Returns the local sources of conversations, and those of other small rows that call a user's code."""
    return {
        name: source
        for (name, source), entry in zip(sources.items(), recipe.sources, strict=True)
        if not entry.has_urls
        and (
            recipe.contents[name] == "conversations"
            or (recipe.contents[name] in ("markup", "tokens") and not source.can_be_cached)
        )
    }


def read_singly(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Returns the sources whose rows another process reads cheaply, unlike those of Parquet's row groups."""
    return {name: source for name, source in sources.items() if not source.reads_whole_blocks}


class LayoutAhead:
    """Gives the samples of rows as they are drawn. Each source is read ahead by its share of the draws."""

    def __init__(self, sources: Mapping[str, Source], items: ItemBuilder, forks: int = 0) -> None:
        self._sources, self._items = sources, items
        self._forks = cycle([Fork(self._pickled_samples) for _ in range(forks)]) if forks else None
        self._rows_ahead = 2 * _BLOCK * max(1, forks)
        self._requests: deque[tuple[Fork, str]] = deque()
        self._ready: dict[str, deque[list[WaitingSample]]] = defaultdict(deque)
        self._asked: Counter[str] = Counter()
        """The number of each source's next rows that are requested or ready."""
        self._drawn: Counter[str] = Counter()
        self._draws = self._rows_ahead

    def __call__(self, stream: Stream) -> list[WaitingSample]:
        """Returns the samples of the row that the stream has just drawn, or none to leave it to the pool."""
        if (name := stream.name) not in self._sources:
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
        forks = None if stream.source.reads_whole_blocks else self._forks
        if not indexes or (stream.is_read_on_threads and not forks):
            return
        rows = [(stream.id_at(index), index) for index in indexes]
        if forks:
            (fork := next(forks)).ask(rows)
            self._requests.append((fork, stream.name))
        else:
            read = self._read(rows)
            for sample in filter(None, read):
                stream.note(sample)
            self._ready[stream.name] += self._samples(rows, read)
        self._asked[stream.name] += len(rows)

    def _pickled_samples(self, rows: _Rows) -> bytes:
        """Runs in a fork. A scene would arrive without its frames, so it is left to the pool."""
        found = self._samples(rows, self._read(rows))
        return bytes(pickled([own if own and own[0].item.sample.geometry is None else [] for own in found]))

    def _read(self, rows: _Rows) -> list[Sample | None]:
        with keeping_open():
            return map_calling_together(self._sample, [id_ for id_, _ in rows])

    def _sample(self, id_: SampleId) -> Sample | None:
        try:
            return self._sources[id_.source].sample(id_.row)
        except (DataError, RecipeError):
            return None

    def _samples(self, rows: _Rows, read: Sequence[Sample | None]) -> list[list[WaitingSample]]:
        """A row with any fault gives none, so that the pool reports the fault when it draws the row."""
        found: list[list[WaitingSample]] = [[] for _ in rows]
        for own, sample, (id_, index) in zip(found, read, rows, strict=True):
            try:
                if sample and not (built := self._items.build_all(sample, id_, index))[1]:
                    own += built[0]
            except (DataError, RecipeError):
                continue
        return found
