"""Draws rows by weight, keeps them waiting, and cuts them into steps."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from dali_mm.core.format import Format
from dali_mm.core.recipe import Recipe
from dali_mm.core.sample import SampleId, Skip, Source
from dali_mm.core.step import Item, Position, Shape, Step
from dali_mm.errors import DataError, Reason
from dali_mm.plan.items import Items
from dali_mm.plan.packing import MAX_WAIT, Budget, Pack, Waiting, pack
from dali_mm.plan.shapes import Shapes
from dali_mm.plan.stream import Stream

LOOKAHEAD_ROWS = 48
"""Rows that may always be left waiting. The oldest leaves in each step, so none reaches ``MAX_WAIT``."""
LOOKAHEAD_STEPS = 20
"""More may wait while each source's rows would be used up in this many steps, at its rate so far."""
GIVE_UP = 4 * MAX_WAIT
"""Steps after which a row that never fits beside the mandatory sources is skipped."""

_LEAST_DRAW = 4
_MOST_WAITING = 512
_DOUBT_STEPS = 8
"""Steps in which a source is taken to have given nothing, so that its first few do not set its rate."""


class Planner:
    """Yields steps whose views are not yet framed; ``Items.frame`` finishes them."""

    def __init__(
        self, recipe: Recipe, sources: Mapping[str, Source], format_: Format, rank: int, world_size: int
    ) -> None:
        self.items = Items(recipe, format_, rank)
        self._on_error = recipe.on_error
        self._budget = Budget(format_.limits.row, format_.limits.sample, format_.view_tokens)
        self._rows = format_.limits.rows
        options = dict(zip(sources, recipe.sources, strict=True))
        self._streams = {
            name: Stream(name, source, options[name], recipe, rank, world_size)
            for name, source in sources.items()
        }
        self._mandatory = [name for name in sources if options[name].mandatory]
        self._shapes = None
        if scenes := {name: source.unframed for name, source in sources.items() if source.unframed}:
            text = max(sum(segment.length for segment in format_.lay_out(s)) for s in scenes.values())
            share = self._budget.tokens // max(1, len(scenes.keys() & self._mandatory))
            room = min(share, self._budget.sample_tokens) - text
            self._shapes = Shapes(recipe.views, format_, room, recipe.seed)
        self._step = 0
        self._waiting: list[Waiting] = []
        self._skips: list[Skip] = []

    def steps(self, start: Position) -> Iterator[Step]:
        """From ``start`` on. The last step of a finite run may be empty, to carry what was skipped."""
        self._restore(start)
        while self._waiting or not all(stream.has_ended for stream in self._streams.values()):
            self._give_up_on_stuck_rows()
            items: list[Item] = []
            shape = None
            for row in range(self._rows):
                chosen = self._choose(() if row else self._mandatory)
                taken, shape = set(chosen.rows), shape or chosen.shape
                own = [replace(one.item, row=row) for one in self._waiting if one in taken]
                items += sorted(own, key=lambda item: item.sample.geometry is None)
                self._waiting = [one for one in self._waiting if one not in taken]
            self._step += 1
            skips, self._skips = tuple(self._skips), []
            yield Step(self._step - 1, shape, tuple(items), skips, self._position(start.end))

    def drawn_shape(self, step: int) -> Shape | None:
        """What all ranks' scenes take in that step, if the recipe has scenes."""
        return self._shapes.draw(step) if self._shapes else None

    def would_admit(self, source: str, row: int) -> bool:
        try:
            self.items.lay_out(self._streams[source].source, SampleId(source, 0, row), 0, 0)
        except DataError:
            return False
        return True

    def _choose(self, mandatory: Sequence[str]) -> Pack:
        """Packs a row, and draws further samples for as long as they may give a fuller one."""
        shapes: list[Shape] = []
        if self._shapes:
            drawn = self._shapes.draw(self._step)
            shapes = [drawn, *self._shapes.smaller(drawn)]
        present = {row.item.id.source for row in self._waiting}
        for name in mandatory:
            if name not in present:
                self._draw(self._streams[name])
        while True:
            chosen = pack(self._waiting, self._budget, mandatory, shapes, self._step)
            if chosen is None and mandatory and len(self._waiting) < _MOST_WAITING:
                for name in [*mandatory] * _LEAST_DRAW:
                    self._draw(self._streams[name])
                continue
            chosen = chosen or pack(self._waiting, self._budget, (), shapes, self._step) or Pack(None, (), 0)
            if not self._looks_further(chosen):
                return chosen
            self._draw_for(self._budget.tokens - chosen.tokens, chosen.shape or next(iter(shapes), None))

    def _looks_further(self, chosen: Pack) -> bool:
        running = [stream for stream in self._streams.values() if not stream.has_ended]
        if self._budget.is_full(chosen.tokens) or not running:
            return False
        taken = set(chosen.rows)
        left = [row for row in self._waiting if row not in taken]
        counts = Counter(row.item.id.source for row in left)
        if all(stream.source.unframed and counts[stream.name] for stream in running):
            return False  # One scene costs what another does.
        if sum(self._step - row.since <= MAX_WAIT for row in left) < LOOKAHEAD_ROWS:
            return True
        if len(left) >= _MOST_WAITING or self._step - left[0].since >= MAX_WAIT // 2:
            return False
        return all(
            counts[name] * (self._step + _DOUBT_STEPS) <= LOOKAHEAD_STEPS * (stream.admitted - counts[name])
            for name, stream in self._streams.items()
        )

    def _draw_for(self, tokens: int, shape: Shape | None) -> None:
        drawn = 0
        while tokens > 0 or drawn < _LEAST_DRAW:
            running = [stream for stream in self._streams.values() if not stream.has_ended]
            if not running:
                return
            if row := self._draw(min(running, key=lambda stream: stream.due)):
                tokens -= self._budget.cost(row, row.shape or shape)
                drawn += 1

    def _draw(self, stream: Stream) -> Waiting | None:
        """The stream's next usable row, or None at its end."""
        while not stream.has_ended:
            if row := self._admit(stream, stream.next_index(), self._step):
                stream.admitted += 1
                for reason, message in row.item.sample.left_out:
                    self._skip(Skip(stream.name, row.item.id.row, reason, message, "listing"))
                return row
        return None

    def _admit(self, stream: Stream, index: int, since: int) -> Waiting | None:
        id_ = stream.id_at(index)
        try:
            row = self.items.lay_out(stream.source, id_, index, since)
        except DataError as error:
            skip = Skip(stream.name, id_.row, error.reason, str(error))
        else:
            stream.bad_run.end()
            self._waiting.append(row)
            return row
        self._skip(skip)
        stream.bad_run.extend(skip)
        return None

    def _skip(self, skip: Skip) -> None:
        skip.raise_if(self._on_error)
        self._skips.append(skip)

    def _give_up_on_stuck_rows(self) -> None:
        while self._mandatory and self._waiting and self._step - self._waiting[0].since >= GIVE_UP:
            id_ = self._waiting.pop(0).item.id
            cause = f"in {GIVE_UP} steps it never fitted beside the mandatory sources"
            self._skip(Skip(id_.source, id_.row, Reason.NO_ROOM, cause))

    def _position(self, end: int | None) -> Position:
        names, streams = list(self._streams), self._streams.values()
        return Position(
            step=self._step,
            cursors=tuple((stream.position, stream.admitted) for stream in streams),
            waiting=tuple((names.index(r.item.id.source), r.item.index, r.since) for r in self._waiting),
            backlog=tuple(span for stream in streams for span in stream.backlog),
            end=end,
        )

    def _restore(self, start: Position) -> None:
        streams = list(self._streams.values())
        self._step, self._waiting, self._skips = start.step, [], []
        for number, (stream, cursor) in enumerate(zip(streams, start.cursors, strict=True)):
            stream.move_to(*cursor, (span for span in start.backlog if span.source == number))
        for source, index, since in start.waiting:
            self._admit(streams[source], index, since)
