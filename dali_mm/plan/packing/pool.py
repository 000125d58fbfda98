"""The samples that a rank has drawn from its sources and that wait to be packed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np

from dali_mm.core.position import KnownEnd, OpenEnd, Position
from dali_mm.core.sample import Skip, Source
from dali_mm.core.step import Shape
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Size
from dali_mm.plan.error_budget import ErrorBudget
from dali_mm.plan.items import ItemBuilder
from dali_mm.plan.mixture import Clock, Ledger, amount_of, has_schedule, source_weights
from dali_mm.plan.packing.choice import ChosenStep, WaitingSample
from dali_mm.plan.row_sizes import RowSizes
from dali_mm.plan.stream import Stream
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.util.threads import Workers, stop_if_asked

LaysOutAhead = Callable[[Stream], list[WaitingSample]]
"""Is told of each draw, and may give the samples of that row."""
Entries = tuple[tuple[int, ...], ...]


class Pool:
    """Draws one rank's samples from the sources by weight, and holds them until a step takes them."""

    def __init__(
        self,
        recipe: ResolvedRecipe,
        sources: Mapping[str, Source],
        items: ItemBuilder,
        rank: int,
        world_size: int,
        view_tokens: Callable[[WaitingSample, Shape | None], int],
    ) -> None:
        """``view_tokens`` gives a sample's tokens of views in a Shape, or else estimates them."""
        self._recipe, self._sources, self._view_tokens = recipe, sources, view_tokens
        self._has_schedule = has_schedule(recipe)
        self._items, self.is_finite = items, recipe.epochs is not None
        self._new_error_budget = partial(ErrorBudget, recipe, {name: len(sources[name]) for name in sources})
        self._error_budget = self._new_error_budget()
        weights = source_weights(recipe, sources)
        self.streams = {
            name: Stream(name, sources[name], options, weight, recipe, rank, world_size)
            for name, options, weight in zip(sources, recipe.sources, weights, strict=True)
        }
        self._numbers = {name: number for number, name in enumerate(sources)}
        self.step = 0
        self.waiting: list[WaitingSample] = []
        """The samples that wait for a step, oldest first."""
        self.bags: list[int] = []
        """If the first waiting samples are already divided, the size of each sequence or batch."""
        self.window: list[ChosenStep] = []
        """The steps that are chosen already, in their order. Their samples are not among ``waiting``."""
        self._saved_window: tuple[Entries, Entries] = (), ()
        self.sizes: Mapping[str, RowSizes] = {}
        """The known sizes of each source's rows. With them, the pool holds stand-ins for most samples."""
        self.new_layout_ahead: Callable[[], LaysOutAhead] | None = None
        self._laid_out_ahead: LaysOutAhead | None = None
        self.recent_work = (0.0, 0.0)
        self._mixture: Clock | Ledger = Clock(())
        self._skips: list[Skip] = []
        self._start = Position.start(len(sources))

    def running(self) -> list[Stream]:
        """Returns the streams that have a weight above 0 and rows left to draw."""
        return [stream for stream in self.streams.values() if stream.weight and not stream.has_ended]

    def ends_within(self, samples: int) -> bool:
        """Returns whether the run is finite and has at most that many samples left, waiting or undrawn."""
        return (
            self.is_finite
            and len(self.waiting) + sum(stream.rows_left for stream in self.streams.values()) <= samples
        )

    def drift(self, since: int) -> float:
        """Returns the share of the mixture that a schedule has moved between that step and this one."""
        if not self._has_schedule:
            return 0.0
        then, now = (source_weights(self._recipe, self._sources, step) for step in (max(0, since), self.step))
        return float(np.abs(np.divide(then, sum(then)) - np.divide(now, sum(now))).sum() / 2)

    def waiting_tokens(self) -> int:
        """Returns the total length of the waiting samples, without their views."""
        return sum([sample.tokens for sample in self.waiting])

    def draw(self, source: str | None = None) -> Sequence[WaitingSample]:
        """Adds the samples of the next usable row to the pool and returns them. Most rows give one sample.

        The row comes from ``source`` if one is named, and otherwise from the source that is due first. The
        list is empty if no row is left.
        """
        while stream := self.streams[source] if source else self._mixture.next_stream(self.step):
            while not stream.has_ended:
                samples, errors = self._next_row(stream)
                if samples:
                    self.waiting += samples
                    stream.admitted += len(samples)
                    if type(self._mixture) is Ledger:
                        self._mixture.charge(stream.name, sum(map(self._amount, samples)), self.step)
                    item = samples[0].item
                    for error in errors:
                        self.skip(Skip(stream.name, item.id.row, error.reason, str(error)))
                    for reason, message in item.sample.left_out:
                        self.skip(Skip(stream.name, item.id.row, reason, message, "listing"))
                    return samples
            if source:
                break
        return ()

    def take(self, samples: Collection[WaitingSample], shape: Shape | None = None) -> list[WaitingSample]:
        """Removes the samples of a step of this Shape from the pool, and returns them oldest first."""
        if shape and type(self._mixture) is Ledger:  # Only now is the length of a scene known.
            for sample in samples:
                excess = self._amount(sample, shape) - self._amount(sample)
                self._mixture.charge(sample.item.id.source, excess, self.step)
        chosen = set(samples)
        taken = [sample for sample in self.waiting if sample in chosen]
        self.waiting = [sample for sample in self.waiting if sample not in chosen]
        return taken

    def hold(self, window: list[ChosenStep]) -> None:
        """Keeps these steps as the ``window``."""
        samples = [sample for step in window for sample in step.samples]
        self.window, self._saved_window = window, (self._saved(samples), tuple(map(_saved_step, window)))

    def next_of_window(self) -> ChosenStep:
        """Removes the first step of the window, and returns it."""
        step, (samples, steps) = self.window.pop(0), self._saved_window
        self._saved_window = samples[len(step.samples) :], steps[1:]
        return step

    def skip(self, skip: Skip) -> None:
        """Records a skip in the current step. Raises if it is damage and ``on_error`` is ``raise``."""
        self._error_budget.add_skip(skip)
        self._skips.append(skip)

    def end_step(self) -> tuple[Skip, ...]:
        """Advances to the next step, and returns the finished step's skips."""
        self.step += 1
        skips, self._skips = tuple(self._skips), []
        return skips

    def position(self, end: OpenEnd | KnownEnd) -> Position:
        """Returns the position from which the current step is made."""
        streams, (of_window, window) = self.streams.values(), self._saved_window
        return Position(
            step=self.step,
            cursors=tuple((stream.position, stream.admitted) for stream in streams),
            waiting=of_window + self._saved(self.waiting),
            backlog=tuple(span for stream in streams for span in stream.backlog),
            end=end,
            bags=tuple(self.bags),
            histories=self._start.histories,
            first_epoch=self._start.first_epoch,
            credits=self._mixture.credits,
            recent_work=self.recent_work,
            window=window,
        )

    def restore(self, start: Position, fetchers: Workers | None) -> None:
        """Moves to a saved position, and reads the samples that were waiting there again."""
        streams = list(self.streams.values())
        self.step, self.waiting, self._skips = start.step, [], []
        self._error_budget, self._start = self._new_error_budget(), start
        for number, (stream, cursor) in enumerate(zip(streams, start.cursors, strict=True)):
            backlog = (span for span in start.backlog if span.source == number)
            stream.move_to(*cursor, backlog, start.history(number), fetchers, start.first_epoch)
        is_plain = self._recipe.weigh_by == "samples" and not self._has_schedule
        self._mixture = Clock(streams) if is_plain else Ledger(self._recipe, streams, start.credits)
        self.recent_work = start.recent_work
        self._laid_out_ahead = self.new_layout_ahead() if self.new_layout_ahead else None
        found, window = iter(self._laid_out_again(start.waiting)), []
        for views, width, height, *counts in start.window:
            sequences = [[*chain(*islice(found, count))] for count in counts]
            window.append(ChosenStep(Shape(views, Size(width, height)) if views else None, sequences))
        self.hold([step for step in window if step.samples])
        self.waiting = [*chain(*found)]
        self.bags = list(start.bags) if sum(start.bags) <= len(self.waiting) == len(start.waiting) else []

    def _laid_out_again(self, entries: Entries) -> list[list[WaitingSample]]:
        """Returns the samples of each saved entry. Rows are read in the order in which they were drawn."""
        since_by_row = {(source, index): since for source, index, since, *_ in entries}
        streams, rows, found = list(self.streams.values()), sorted(since_by_row), {}
        for place, (source, index) in enumerate(rows):
            later = (other for own, other in islice(rows, place + 1, None) if own == source)
            found[source, index], _ = self._lay_out(
                streams[source], index, since_by_row[source, index], later
            )
        return [
            [sample for sample in found[source, index] if part in ([], [sample.item.part])]
            for source, index, _, *part in entries
        ]

    def _saved(self, samples: Iterable[WaitingSample]) -> Entries:
        """Returns samples as ``Position.waiting`` lists them."""
        numbers = self._numbers
        return tuple(
            [
                (numbers[one.item.id.source], one.item.draw_index, one.since)
                + (() if one.item.part is None else (one.item.part,))
                for one in samples
            ]
        )

    def _amount(self, sample: WaitingSample, shape: Shape | None = None) -> int:
        views = self._view_tokens(sample, shape) if sample.has_views else 0
        return amount_of(sample.item, sample.tokens + views, self._recipe.weigh_by)

    def _next_row(self, stream: Stream) -> tuple[list[WaitingSample], list[DataError]]:
        index = stream.next_index()
        if self.sizes:
            stand_ins = self.sizes[stream.name].samples(stream.source_index(index), self.step)
            if stand_ins:
                self._error_budget.add_usable_sample(stream.name)
            if stand_ins is not None:
                return stand_ins, []
        if self._laid_out_ahead and (samples := self._laid_out_ahead(stream)):
            self._error_budget.add_usable_sample(stream.name)
            for sample in samples:
                sample.since = self.step
            return samples, []
        return self._lay_out(stream, index, self.step)

    def _lay_out(
        self, stream: Stream, index: int, since: int, later: Iterator[int] | None = None
    ) -> tuple[list[WaitingSample], list[DataError]]:
        """Returns the usable samples of the row at ``index``, and the errors of its other samples.

        If the row has no usable sample, a skip is recorded and both lists are empty.
        """
        stop_if_asked()
        id_ = stream.id_at(index)
        try:
            samples, errors = self._items.build_all(stream.sample(index, id_.row, later), id_, index, since)
        except DataError as error:
            skip = Skip(stream.name, id_.row, error.reason, str(error))
        else:
            self._error_budget.add_usable_sample(stream.name)
            return samples, errors
        self.skip(skip)
        self._error_budget.add_lost_sample(skip)
        return [], []


def _saved_step(step: ChosenStep) -> tuple[int, ...]:
    """Returns a step as ``Position.window`` lists it."""
    views, size = step.shape or (0, (0, 0))
    return views, *size, *map(len, step.sequences)
