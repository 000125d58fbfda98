"""Carries positions across a change of the world size, or of a source's rows.

Every pass that some rank has begun is closed. The rows that are left of those passes become a backlog, which
is divided among the new ranks and drawn first. Later passes are shared as if the run had always had the new
world size. ``after_growth`` and ``at_start_of_pass`` take a position that ``reshard`` has made for the old
number of rows.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from dali_mm.core.position import History, Position, Span
from dali_mm.plan.order import share_index, share_length, share_start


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
    mean_work, mean_tokens = map(fmean, zip(*(position.recent_work for position in positions), strict=True))
    return Position(
        step,
        tuple(cursors),
        own_parts,
        tuple(backlog),
        histories=positions[0].histories,
        first_epoch=positions[0].first_epoch,
        recent_work=(mean_work, mean_tokens),
    )


def without_window(position: Position) -> Position:
    """Returns the position with the rows of its window in the backlog, to be drawn by the current weights."""
    count = sum(sum(step[3:]) for step in position.window)
    rows = sorted(entry[:2] for entry in position.waiting[:count] if len(entry) == 3)
    parts = sorted(
        (entry for entry in position.waiting[:count] if len(entry) > 3), key=lambda entry: entry[2]
    )
    returned = Counter(source for source, _ in rows)
    return replace(
        position,
        cursors=tuple(
            (drawn, max(0, used - returned[n])) for n, (drawn, used) in enumerate(position.cursors)
        ),
        waiting=(*parts, *position.waiting[count:]),
        backlog=(*(Span(source, 0, 1, index, index + 1) for source, index in rows), *position.backlog),
        window=(),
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


def after_growth(
    position: Position,
    old_positions: Sequence[Position],
    source: int,
    old_rows: int,
    rows: int,
    rank: int,
    world_size: int,
) -> Position:
    """Returns the position after rows were appended. They follow the old rows of each unfinished pass."""
    passes = passes_begun(old_positions, source, old_rows)
    backlog = [
        run for span in position.backlog if span.source == source for run in _runs(span, old_rows, rows)
    ]
    for pass_ in range(max(0, min(_passes_finished(old_positions, source, old_rows), passes - 1)), passes):
        # Each pass deals its remainder to other ranks.
        share = (rank + passes - 1 - pass_) % world_size
        first = pass_ * rows + old_rows + share_start(rows - old_rows, share, world_size)
        if count := share_length(rows - old_rows, share, world_size):
            backlog.append(Span(source, 0, 1, first, first + count))
    backlog.sort(key=lambda span: span.start // rows)
    waiting = [
        (source, index // old_rows * rows + index % old_rows, *rest)
        for waiting_source, index, *rest in position.waiting
        if waiting_source == source
    ]
    history = position.history(source)
    history = history._replace(earlier_sizes=(*history.earlier_sizes, (passes, old_rows)))
    return _with_source(
        position, source, share_length(passes * rows, rank, world_size), waiting, backlog, history
    )


def at_start_of_pass(
    position: Position,
    old_positions: Sequence[Position],
    source: int,
    old_rows: int,
    rows: int,
    rank: int,
    world_size: int,
) -> Position:
    """Returns the position after the rows were replaced, which is the start of the first unfinished pass."""
    drawn = share_length(_passes_finished(old_positions, source, old_rows) * rows, rank, world_size)
    return _with_source(position, source, drawn, (), (), History())


def _passes_finished(old_positions: Sequence[Position], source: int, old_rows: int) -> int:
    """Returns the number of passes of which no row is left to draw or waits for a step."""
    next_indexes = []
    for old_rank, old in enumerate(old_positions):
        next_indexes.append(share_index(old.cursors[source][0], old_rows, old_rank, len(old_positions)))
        next_indexes += [index for waiting_source, index, *_ in old.waiting if waiting_source == source]
        next_indexes += [
            share_index(span.start, old_rows, span.rank, span.world_size)
            for span in old.backlog
            if span.source == source
        ]
    return min(next_indexes) // old_rows


def _runs(span: Span, old_rows: int, rows: int) -> Iterator[Span]:
    """Yields the span's rows of each pass as a run of consecutive indexes into passes of ``rows`` rows."""
    start = span.start
    while start < span.stop:
        pass_, offset = divmod(share_index(start, old_rows, span.rank, span.world_size), old_rows)
        stop = min(span.stop, share_length((pass_ + 1) * old_rows, span.rank, span.world_size))
        first = pass_ * rows + offset
        yield Span(span.source, 0, 1, first, first + stop - start)
        start = stop


def _with_source(
    position: Position,
    source: int,
    drawn: int,
    waiting: Iterable[tuple[int, ...]],
    backlog: Iterable[Span],
    history: History,
) -> Position:
    cursors = list(position.cursors)
    cursors[source] = drawn, cursors[source][1]
    histories = [position.history(index) for index in range(len(cursors))]
    histories[source] = history
    other_waiting = [entry for entry in position.waiting if entry[0] != source]
    return replace(
        position,
        cursors=tuple(cursors),
        waiting=tuple(sorted([*other_waiting, *waiting], key=lambda entry: entry[2])),
        backlog=(*(span for span in position.backlog if span.source != source), *backlog),
        histories=tuple(histories),
    )
