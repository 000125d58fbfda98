"""Converts the saved positions of all ranks into the position of one rank under a new world size.

Every pass that some rank has begun is closed. The rows that are left of those passes become a backlog, which
is divided among the new ranks and drawn first. Later passes are shared as if the run had always had the new
world size.
"""

from collections.abc import Iterator, Sequence

from dali_mm.core.position import Position, Span
from dali_mm.plan.order import share_length, share_start


def reshard(positions: Sequence[Position], rows: Sequence[int], rank: int, world_size: int) -> Position:
    """Returns the position from which ``rank`` continues under the new ``world_size``.

    ``positions`` is in the order of the old ranks, and ``rows`` holds each source's number of rows.
    """
    cursors, backlog = [], []
    for source, row_count in enumerate(rows):
        drawn = [position.cursors[source][0] for position in positions]
        closed_rows = passes_begun(positions, source, row_count) * row_count
        waiting = sorted(
            index
            for position in positions
            for waiting_source, index, _, *part in position.waiting
            if waiting_source == source and not part
        )
        spans = [span for position in positions for span in position.backlog if span.source == source]
        spans += [
            Span(source, old_rank, len(drawn), cursor, share_length(closed_rows, old_rank, len(drawn)))
            for old_rank, cursor in enumerate(drawn)
        ]
        # Waiting samples are dealt out in turn. The other rows are cut into runs, so a rank reads few blocks.
        backlog += [Span(source, 0, 1, index, index + 1) for index in waiting[rank::world_size]]
        total = len(waiting) + sum(span.length for span in spans)
        first, stop = (
            share_start(total, new_rank, world_size) - share_start(len(waiting), new_rank, world_size)
            for new_rank in (rank, rank + 1)
        )
        backlog += _cut(spans, first, stop)
        used = sum(position.cursors[source][1] for position in positions) - len(waiting)
        cursors.append((share_length(closed_rows, rank, world_size), used // len(positions)))
    step = max(position.step for position in positions)
    # Some of a row's several samples cannot join the backlog, because it would give the whole row again.
    parts = sorted(entry for position in positions for entry in position.waiting if len(entry) > 3)
    own_parts = tuple(sorted(parts[rank::world_size], key=lambda entry: entry[2]))
    return Position(
        step,
        tuple(cursors),
        own_parts,
        tuple(backlog),
        histories=positions[0].histories,
        first_epoch=positions[0].first_epoch,
    )


def passes_begun(positions: Sequence[Position], source: int, rows: int) -> int:
    """Returns the number of passes over a source of which any rank has drawn a row."""
    last_drawn = max(
        (position.cursors[source][0] - 1) * len(positions) + rank for rank, position in enumerate(positions)
    )
    return last_drawn // rows + 1


def _cut(spans: Sequence[Span], first: int, stop: int) -> Iterator[Span]:
    """Yields the parts of the spans that hold rows ``first`` to ``stop``, counted through all the spans."""
    for span in spans:
        low, high = max(first, 0), min(stop, span.length)
        if low < high:
            yield span._replace(start=span.start + low, stop=span.start + high)
        first, stop = first - span.length, stop - span.length
