"""Draws one rank's rows from one source."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice

from dali_mm.core.media import Clip
from dali_mm.core.position import History, Span
from dali_mm.core.sample import Sample, SampleId, Source
from dali_mm.plan.order import GrowingOrder, share_index, share_length
from dali_mm.plan.scene_weights import weights_by_frames
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sources import SourceEntry
from dali_mm.util.threads import FETCHERS, Workers, result_of

_VIDEOS_AHEAD = 8


class Stream:
    """The rows that one rank draws from one source: first its backlog, and then its own share of each pass.

    A drawn row is identified by its index in the source's shuffled passes, laid end to end.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        options: SourceEntry,
        weight: float,
        recipe: ResolvedRecipe,
        rank: int,
        world_size: int,
    ) -> None:
        self.name, self.source, self.weight = name, source, weight
        repeat = options.repeat
        self._rows_ahead = FETCHERS if options.has_urls and not source.is_indexed else 0
        self._rows, self._repeat, self._rank, self._world_size = len(source), repeat, rank, world_size
        self._order_key = (recipe.seed, "order", name) if recipe.shuffle else None
        self._scene_weights = weights_by_frames(recipe, name, options, source)
        self._length: int | None = None
        if recipe.epochs is not None:
            self._length = share_length(len(source) * repeat * recipe.epochs, rank, world_size)
        self.move_to(0, 0, (), History())

    def move_to(
        self,
        position: int,
        admitted: int,
        backlog: Iterable[Span],
        history: History,
        fetchers: Workers | None = None,
        first_epoch: int = 0,
    ) -> None:
        """Continues from a saved cursor and backlog. ``fetchers`` are threads that may read rows ahead."""
        self._order, self._first_epoch = None, first_epoch
        if self._order_key:
            key = (*self._order_key, "from", first_epoch) if first_epoch else self._order_key
            self._order = GrowingOrder(self.source.blocks, key, history.earlier_sizes)
        self._mixed_share = history.mixed_share
        self._fetchers = fetchers
        self._fetching: dict[int, Future[Sample]] = {}
        self.position = position
        """The number of rows drawn from the rank's own share, whether or not they were usable."""
        self.admitted = admitted
        """The number of drawn rows that were usable."""
        self.backlog = deque(backlog)
        self._backlog_rows = sum(span.length for span in self.backlog)

    @property
    def rows_left(self) -> int:
        """The number of rows that are still to be drawn. It is meaningful only in a finite run."""
        return self._backlog_rows + max(0, (self._length or 0) - self.position)

    @property
    def has_ended(self) -> bool:
        """Whether the run is finite and all of this stream's rows have been drawn."""
        return self._length is not None and not self.rows_left

    @property
    def due(self) -> float:
        """The time at which the next row is due, on a clock that all sources share.

        The pool draws from the stream that is due first, which interleaves the sources evenly.
        """
        if self._length is None:
            return (self.admitted + 0.5) / self.weight
        length = self._length * self._mixed_share
        return (length - self.rows_left + 0.5) / max(1, length)

    def next_index(self) -> int:
        """Advances by one row, and returns that row's index in the shuffled passes."""
        if not self.backlog:
            self.position += 1
            return share_index(self.position - 1, self._rows, self._rank, self._world_size)
        span = self.backlog.popleft()
        self._backlog_rows -= 1
        if span.length > 1:
            self.backlog.appendleft(span._replace(start=span.start + 1))
        return share_index(span.start, self._rows, span.rank, span.world_size)

    def sample(self, index: int, row: int, later: Iterator[int] | None = None) -> Sample:
        """Returns the sample of ``row``, which was drawn at ``index``, and may start reading later rows.

        Rows are read ahead if they are in an object store, or once a row has had a video that needed
        scanning. ``later`` has their indexes, if they are not the ``upcoming`` ones.
        """
        if not (self._fetchers and self._rows_ahead):
            self.note(sample := self.source.sample(row))
            return sample
        future, submit = self._fetching.get(index), self._fetchers.submit
        self._fetching = {
            other: self._fetching.get(other) or submit(self.source.sample, self.id_at(other).row)
            for other in islice(later or self.upcoming(self._rows_ahead), self._rows_ahead)
        }
        threads = self._fetchers.threads
        return result_of(future, lambda: threads) if future else self.source.sample(row)

    @property
    def is_read_on_threads(self) -> bool:
        """Whether the rows are slow to read, so that ``sample`` reads them ahead."""
        return bool(self._fetchers and self._rows_ahead)

    def note(self, sample: Sample) -> None:
        """Learns from a row that has been read whether the source has videos to scan."""
        has_video = Clip in [type(part) for turn in sample.turns for part in turn.parts]
        if has_video and not self._rows_ahead and not self.source.is_indexed:
            self._rows_ahead = _VIDEOS_AHEAD

    def upcoming(self, count: int) -> Iterator[int]:
        """Returns up to so many of the indexes that ``next_index`` will return next, without advancing."""
        end = self.position + count if self._length is None else self._length
        spans = chain(self.backlog, [Span(0, self._rank, self._world_size, self.position, end)])
        indexes = (
            share_index(position, self._rows, span.rank, span.world_size)
            for span in spans
            for position in range(span.start, span.stop)
        )
        return islice(indexes, count)

    def source_index(self, index: int) -> int:
        """Returns the index, among the source's rows, of the row at ``index`` in the shuffled passes."""
        pass_, offset = divmod(index, self._rows)
        return self._order.row(pass_, offset) if self._order else offset

    def id_at(self, index: int) -> SampleId:
        """Returns the id of the sample at that index in the shuffled passes."""
        pass_, row = index // self._rows, self.source_index(index)
        epoch, copy = divmod(pass_, self._repeat)
        if self._scene_weights:
            row, copy = self._scene_weights.scene_at(pass_, row)
        return SampleId(self.name, self._first_epoch + epoch, self.source.row_at(row), copy)
