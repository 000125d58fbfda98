"""One rank's walk through one source."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import islice

from dali_mm.core.media import Clip
from dali_mm.core.position import Span
from dali_mm.core.sample import Sample, SampleId, Source
from dali_mm.plan.order import Order, share_index, share_length
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sources import SourceEntry
from dali_mm.util.threads import FETCHERS, Workers, result_of

_VIDEOS_AHEAD = 8


class Stream:
    """Gives its backlog, then its own share. A row's index counts through the shuffled passes end to end."""

    def __init__(
        self,
        name: str,
        source: Source,
        options: SourceEntry,
        weight: float,
        recipe: Recipe,
        rank: int,
        world_size: int,
    ) -> None:
        self.name, self.source, self.weight = name, source, weight
        repeat = options.repeat
        self._rows_ahead = FETCHERS if options.has_urls and not source.is_indexed else 0
        self._rows, self._repeat, self._rank, self._world_size = len(source), repeat, rank, world_size
        self._order = Order(source.blocks, (recipe.seed, "order", name)) if recipe.shuffle else None
        self._length: int | None = None
        if recipe.epochs is not None:
            self._length = share_length(len(source) * repeat * recipe.epochs, rank, world_size)
        self.move_to(0, 0, ())

    def move_to(
        self, position: int, admitted: int, backlog: Iterable[Span], fetchers: Workers | None = None
    ) -> None:
        self._fetchers, self._fetching = fetchers, dict[int, Future[Sample]]()
        self.position = position
        """Rows drawn from its own share, good or bad."""
        self.admitted = admitted
        self.backlog = deque(backlog)
        self._backlog_rows = sum(span.length for span in self.backlog)

    @property
    def rows_left(self) -> int:
        """Of a finite run."""
        return self._backlog_rows + max(0, (self._length or 0) - self.position)

    @property
    def has_ended(self) -> bool:
        return self._length is not None and not self.rows_left

    @property
    def due(self) -> float:
        """When its next row is due, on a clock that all sources share. The earliest is drawn next."""
        if self._length is None:
            return (self.admitted + 0.5) / self.weight
        return (self._length - self.rows_left + 0.5) / max(1, self._length)

    def next_index(self) -> int:
        if not self.backlog:
            self.position += 1
            return share_index(self.position - 1, self._rows, self._rank, self._world_size)
        span = self.backlog.popleft()
        self._backlog_rows -= 1
        if span.length > 1:
            self.backlog.appendleft(span._replace(start=span.start + 1))
        return share_index(span.start, self._rows, span.rank, span.world_size)

    def sample(self, index: int, row: int) -> Sample:
        """Rows are read ahead if they lie in an object store, or once one has had a video to scan."""
        if not (self._fetchers and self._rows_ahead):
            sample = self.source.sample(row)
            if Clip in [type(part) for turn in sample.turns for part in turn.parts]:
                self._rows_ahead = self._rows_ahead or _VIDEOS_AHEAD * (not self.source.is_indexed)
            return sample
        own = self._fetching.pop(index, None)
        for later in islice(self._upcoming(), self._rows_ahead):
            if later not in self._fetching:
                self._fetching[later] = self._fetchers.submit(self.source.sample, self.id_at(later).row)
        threads = self._fetchers.threads
        return result_of(own, lambda: threads) if own else self.source.sample(row)

    def _upcoming(self) -> Iterator[int]:
        end = self.position + FETCHERS if self._length is None else self._length
        for span in (
            *islice(self.backlog, FETCHERS),
            Span(0, self._rank, self._world_size, self.position, end),
        ):
            for position in range(span.start, span.stop):
                yield share_index(position, self._rows, span.rank, span.world_size)

    def id_at(self, index: int) -> SampleId:
        pass_, place = divmod(index, self._rows)
        epoch, copy = divmod(pass_, self._repeat)
        row = self._order.row(pass_, place) if self._order else place
        return SampleId(self.name, epoch, self.source.row_at(row), copy)
