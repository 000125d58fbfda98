"""From the positions of all ranks to that of one rank of another world size.

Every pass that some rank has begun is closed. What is left of those passes becomes a backlog, which is dealt
out and served first; later passes are shared as if the run had always had the new size.
"""

from collections.abc import Iterator, Sequence

from dali_mm.core.position import Position, Span
from dali_mm.plan.order import share_length, share_start


def reshard(positions: Sequence[Position], rows: Sequence[int], rank: int, world_size: int) -> Position:
    """``positions`` is in the order of the old ranks, and ``rows`` holds each source's length."""
    cursors, backlog = [], []
    for source, count in enumerate(rows):
        drawn = [position.cursors[source][0] for position in positions]
        last = max((cursor - 1) * len(drawn) + old for old, cursor in enumerate(drawn))
        closed = (last // count + 1) * count
        waiting = sorted(index for one in positions for own, index, _ in one.waiting if own == source)
        spans = [span for one in positions for span in one.backlog if span.source == source]
        spans += [
            Span(source, old, len(drawn), cursor, share_length(closed, old, len(drawn)))
            for old, cursor in enumerate(drawn)
        ]
        # WaitingSample rows are dealt in turn. The rest is cut into runs, so that a rank reads few blocks.
        backlog += [Span(source, 0, 1, index, index + 1) for index in waiting[rank::world_size]]
        total = len(waiting) + sum(span.length for span in spans)
        first, stop = (
            share_start(total, one, world_size) - share_start(len(waiting), one, world_size)
            for one in (rank, rank + 1)
        )
        backlog += _cut(spans, first, stop)
        used = sum(position.cursors[source][1] for position in positions) - len(waiting)
        cursors.append((share_length(closed, rank, world_size), used // len(positions)))
    return Position(max(one.step for one in positions), tuple(cursors), backlog=tuple(backlog))


def _cut(spans: Sequence[Span], first: int, stop: int) -> Iterator[Span]:
    """Rows ``first`` to ``stop`` of the spans, laid end to end."""
    for span in spans:
        low, high = max(first, 0), min(stop, span.length)
        if low < high:
            yield span._replace(start=span.start + low, stop=span.start + high)
        first, stop = first - span.length, stop - span.length
