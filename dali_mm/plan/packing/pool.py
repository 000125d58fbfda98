"""The rows that a rank has drawn by weight, and that wait for a step."""

from collections.abc import Collection, Mapping
from functools import partial

from dali_mm.core.position import Position
from dali_mm.core.sample import Skip, Source
from dali_mm.errors import DataError
from dali_mm.plan.error_budget import ErrorBudget
from dali_mm.plan.items import ItemBuilder
from dali_mm.plan.packing.choice import WaitingSample
from dali_mm.plan.stream import Stream
from dali_mm.recipe.recipe import Recipe
from dali_mm.util.threads import Workers, go_on


def source_weights(recipe: Recipe, sources: Mapping[str, Source]) -> list[float]:
    """Each source's claim on the samples."""
    rows = [len(source) for source in sources.values()]
    pairs = list(zip(recipe.sources, rows, strict=True))
    if recipe.epochs is not None:
        return [source.repeat * count for source, count in pairs]
    return [count / sum(rows) if source.weight == "size" else source.weight for source, count in pairs]


class Pool:
    def __init__(
        self, recipe: Recipe, sources: Mapping[str, Source], items: ItemBuilder, rank: int, world_size: int
    ) -> None:
        self._items, self._is_finite = items, recipe.epochs is not None
        self._new_error_budget = partial(ErrorBudget, recipe, {name: len(sources[name]) for name in sources})
        self._error_budget = self._new_error_budget()
        weights = source_weights(recipe, sources)
        self.streams = {
            name: Stream(name, sources[name], options, weight, recipe, rank, world_size)
            for name, options, weight in zip(sources, recipe.sources, weights, strict=True)
        }
        self.step = 0
        self.waiting: list[WaitingSample] = []
        """Oldest first."""
        self.bags: list[int] = []
        """If the waiting rows are already packed: the length of each run of them that makes a packed row."""
        self._skips: list[Skip] = []

    def running(self) -> list[Stream]:
        return [stream for stream in self.streams.values() if stream.weight and not stream.has_ended]

    def ends_within(self, rows: int) -> bool:
        """Whether a finite run has no more than these left, waiting or not yet drawn."""
        return self._is_finite and len(self.waiting) + sum(s.rows_left for s in self.streams.values()) <= rows

    def draw(self, source: str | None = None) -> WaitingSample | None:
        """The next usable row of that source, or of the one that is due. None at the end."""
        while streams := [self.streams[source]] if source else self.running():
            stream = min(streams, key=lambda stream: stream.due) if len(streams) > 1 else streams[0]
            while not stream.has_ended:
                if row := self._admit(stream, stream.next_index(), self.step):
                    stream.admitted += 1
                    for reason, message in row.item.sample.left_out:
                        self.skip(Skip(stream.name, row.item.id.row, reason, message, "listing"))
                    return row
            if source:
                break
        return None

    def take(self, rows: Collection[WaitingSample]) -> list[WaitingSample]:
        """Removes them, and gives them oldest first."""
        chosen = set(rows)
        taken = [row for row in self.waiting if row in chosen]
        self.waiting = [row for row in self.waiting if row not in chosen]
        return taken

    def skip(self, skip: Skip) -> None:
        self._error_budget.add_skip(skip)
        self._skips.append(skip)

    def end_step(self, end: int | None) -> tuple[tuple[Skip, ...], Position]:
        """What was skipped in it, and the position after it."""
        self.step += 1
        skips, self._skips = tuple(self._skips), []
        names, streams = list(self.streams), self.streams.values()
        return skips, Position(
            step=self.step,
            cursors=tuple((stream.position, stream.admitted) for stream in streams),
            waiting=tuple((names.index(r.item.id.source), r.item.draw_index, r.since) for r in self.waiting),
            backlog=tuple(span for stream in streams for span in stream.backlog),
            end=end,
            bags=tuple(self.bags),
        )

    def restore(self, start: Position, fetchers: Workers | None) -> None:
        streams = list(self.streams.values())
        self.step, self.waiting, self._skips = start.step, [], []
        self._error_budget = self._new_error_budget()
        for number, (stream, cursor) in enumerate(zip(streams, start.cursors, strict=True)):
            stream.move_to(*cursor, (span for span in start.backlog if span.source == number), fetchers)
        for source, index, since in start.waiting:
            self._admit(streams[source], index, since)
        self.bags = list(start.bags) if sum(start.bags) == len(self.waiting) else []

    def _admit(self, stream: Stream, index: int, since: int) -> WaitingSample | None:
        go_on()
        id_ = stream.id_at(index)
        try:
            row = self._items.build(stream.sample(index, id_.row), id_, index, since)
        except DataError as error:
            skip = Skip(stream.name, id_.row, error.reason, str(error))
        else:
            self._error_budget.add_usable_sample(stream.name)
            self.waiting.append(row)
            return row
        self.skip(skip)
        self._error_budget.add_lost_sample(skip)
        return None
