"""Which of the waiting rows make the next step. The aims, in order: budget, mandatory sources, age, fill."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from dali_mm.core.step import Item, Shape
from dali_mm.geometry.camera import Size
from dali_mm.plan.packing.subset_sums import fill

MAX_WAIT = 64
"""Steps within which a row is used, unless mandatory sources leave it no room."""

_SLACK = 0.002
"""The part of the budget that may stay empty so that older rows go first."""


@dataclass(frozen=True, slots=True, eq=False)
class WaitingSample:
    """An item before its views are framed. ``tokens`` leaves them out; ``shape`` is the one it insists on."""

    item: Item
    since: int
    tokens: int
    has_views: bool
    shape: Shape | None
    images: int = 0
    pixels: int = 0


@dataclass(frozen=True, slots=True)
class Pack:
    shape: Shape | None
    rows: tuple[WaitingSample, ...]
    tokens: int

    @classmethod
    def of(cls, rows: Sequence[WaitingSample]) -> "Pack":
        """Of rows without views."""
        return cls(None, tuple(rows), sum(row.tokens for row in rows))


@dataclass(frozen=True, slots=True)
class Budget:
    tokens: int
    sample_tokens: int
    view_tokens: Callable[[Size], int]
    images: int | None = None
    pixels: int | None = None
    """What is left of the step's."""

    def cost(self, row: WaitingSample, shape: Shape | None) -> int:
        """The row's length in a step of this Shape, or more than the budget if it cannot be in one."""
        if self.pixels is not None and row.pixels > self.pixels:
            return self.tokens + 1
        if not row.has_views:
            return row.tokens
        if shape is None or row.shape not in (None, shape):
            return self.tokens + 1
        tokens = row.tokens + shape.views * self.view_tokens(shape.size)
        return tokens if tokens <= self.sample_tokens else self.tokens + 1

    def is_full(self, tokens: int) -> bool:
        return tokens >= self.tokens - int(self.tokens * _SLACK)


def pack(
    waiting: Sequence[WaitingSample],
    budget: Budget,
    mandatory: Collection[str],
    shapes: Sequence[Shape],
    step: int,
) -> Pack | None:
    """None if no step can hold a row of each mandatory source.

    ``waiting`` is oldest first, and holds a row of each mandatory source. ``shapes`` is the Shape drawn for
    the step and then its smaller fallbacks.
    """

    @cache
    def cheapest(shape: Shape | None) -> list[WaitingSample]:
        """Of each mandatory source. Holding only these back leaves the most choice to the search."""
        rows = ([row for row in waiting if row.item.id.source == source] for source in mandatory)
        return [min(own, key=lambda row: budget.cost(row, shape)) for own in rows]

    def room_beside(rows: Sequence[WaitingSample], shape: Shape | None) -> int:
        return budget.tokens - sum(budget.cost(row, shape) for row in rows)

    for anchor, shape in _openings(waiting, shapes, step):
        rows = [anchor, *(row for row in cheapest(shape) if row.item.id.source != anchor.item.id.source)]
        image_room = None if budget.images is None else budget.images - sum(row.images for row in rows)
        pixel_room = math.inf if budget.pixels is None else budget.pixels - sum(row.pixels for row in rows)
        if min(room := room_beside(rows, shape), image_room or 0, pixel_room) < 0:
            continue
        rest = [row for row in waiting if row not in rows]
        if shapes and shape not in shapes and room_beside(cheapest(shapes[-1]), shapes[-1]) >= 0:
            # Scenes wait for a step of their own, or a few rows with views would set every scene's Shape.
            rest = [row for row in rest if row.shape or not row.has_views]
        rest.sort(key=lambda row: row.shape is None)  # Rows that fit any step are kept for filling gaps.
        costs = [budget.cost(row, shape) for row in rest]
        for index in fill(costs, room, int(budget.tokens * _SLACK), [row.images for row in rest], image_room):
            if rest[index].pixels <= pixel_room:
                rows.append(rest[index])
                pixel_room -= rest[index].pixels
        tokens = budget.tokens - room_beside(rows, shape)
        return Pack(shape if any(row.has_views for row in rows) else None, tuple(rows), tokens)
    return None


def _openings(
    waiting: Sequence[WaitingSample], shapes: Sequence[Shape], step: int
) -> Iterator[tuple[WaitingSample, Shape | None]]:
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
