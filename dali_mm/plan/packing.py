"""Which of the waiting rows make the next step. The aims, in order: budget, mandatory sources, age, fill."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from dali_mm.core.step import Item, Shape
from dali_mm.geometry.camera import Size

MAX_WAIT = 64
"""Steps within which a row is used, unless mandatory sources leave it no room."""

_SLACK = 0.002
"""The part of the budget that may stay empty so that older rows go first."""
_EXACT_ROWS = 128
"""Only the choice among this many youngest rows is searched; older ones are taken as they fit."""


@dataclass(frozen=True, slots=True, eq=False)
class Waiting:
    """An item before its views are framed. ``tokens`` leaves them out; ``shape`` is the one it insists on."""

    item: Item
    since: int
    tokens: int
    has_views: bool
    shape: Shape | None


@dataclass(frozen=True, slots=True)
class Pack:
    shape: Shape | None
    rows: tuple[Waiting, ...]
    tokens: int


@dataclass(frozen=True, slots=True)
class Budget:
    tokens: int
    sample_tokens: int
    view_tokens: Callable[[Size], int]

    def cost(self, row: Waiting, shape: Shape | None) -> int:
        """The row's length in a step of this Shape, or more than the budget if it cannot be in one."""
        if not row.has_views:
            return row.tokens
        if shape is None or row.shape not in (None, shape):
            return self.tokens + 1
        tokens = row.tokens + shape.views * self.view_tokens(shape.size)
        return tokens if tokens <= self.sample_tokens else self.tokens + 1

    def is_full(self, tokens: int) -> bool:
        return tokens >= self.tokens - int(self.tokens * _SLACK)


def pack(
    waiting: Sequence[Waiting], budget: Budget, mandatory: Collection[str], shapes: Sequence[Shape], step: int
) -> Pack | None:
    """None if no step can hold a row of each mandatory source.

    ``waiting`` is oldest first. ``shapes`` is the Shape drawn for the step and then its smaller fallbacks.
    """

    @cache
    def cheapest(source: str, shape: Shape | None) -> int:
        costs = (budget.cost(row, shape) for row in waiting if row.item.id.source == source)
        return min(costs, default=budget.tokens + 1)

    for anchor, shape in _openings(waiting, shapes, step):
        others = [source for source in mandatory if source != anchor.item.id.source]
        room = budget.tokens - budget.cost(anchor, shape) - sum(cheapest(source, shape) for source in others)
        if room < 0:
            continue
        rows = [anchor]
        for source in others:
            room += cheapest(source, shape)
            own = (row for row in waiting if row.item.id.source == source)
            rows.append(next(row for row in own if budget.cost(row, shape) <= room))
            room -= budget.cost(rows[-1], shape)
        rest = [row for row in waiting if row not in rows]
        if shape not in shapes:  # Scenes would rather wait for a drawn Shape than take a row's.
            rest.sort(key=lambda row: row.has_views and row.shape is None)
        costs = [budget.cost(row, shape) for row in rest]
        rows += [rest[index] for index in _fill(costs, room, int(budget.tokens * _SLACK))]
        tokens = sum(budget.cost(row, shape) for row in rows)
        return Pack(shape if any(row.has_views for row in rows) else None, tuple(rows), tokens)
    return None


def _openings(
    waiting: Sequence[Waiting], shapes: Sequence[Shape], step: int
) -> Iterator[tuple[Waiting, Shape | None]]:
    """A row to build the step around, and a Shape, best first.

    A smaller Shape than the drawn one costs the agreement between ranks. It is used when nothing else works,
    or when some row would pass ``MAX_WAIT`` unless the oldest leaves in every step from now on.
    """
    urgent = any(step - row.since + place >= MAX_WAIT - 1 for place, row in enumerate(waiting))
    wanted = dict.fromkeys(row.shape or shapes[0] for row in waiting if row.has_views)
    for fallbacks in (shapes,) if urgent else ((), shapes):
        for anchor in waiting:
            own = [anchor.shape or shapes[0]] if anchor.has_views else []
            candidates = own if anchor.shape else [*own, *wanted, *fallbacks]
            yield from ((anchor, shape) for shape in candidates or (None,))


def _fill(costs: Sequence[int], room: int, slack: int) -> list[int]:
    """Of the subsets that come within ``slack`` of ``room``, or else nearest, the one with the oldest rows."""
    fitting = [index for index, cost in enumerate(costs) if cost <= room]
    taken = []
    for index in fitting[:-_EXACT_ROWS]:
        if costs[index] <= room:
            taken.append(index)
            room -= costs[index]
    searched = fitting[-_EXACT_ROWS:]
    # Bit s of sums[k] is set when some subset of the last k rows costs s.
    within = (2 << room) - 1
    sums = list(accumulate(reversed(searched), lambda bits, i: (bits | bits << costs[i]) & within, initial=1))
    least = min(sums.pop().bit_length() - 1, room - slack)
    for index in searched:
        later, cost = sums.pop(), costs[index]
        if cost <= room and (later & (2 << room - cost) - 1).bit_length() - 1 >= least - cost:
            taken.append(index)
            room, least = room - cost, least - cost
    return taken
