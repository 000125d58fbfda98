"""Carries the position in one source across a change of the source's rows.

Both functions take a position that ``reshard`` has made for the old number of rows, in which all that is left
of the passes begun so far is in the backlog.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from dali_mm.core.position import History, Position, Span
from dali_mm.plan.order import share_index, share_length, share_start
from dali_mm.plan.reshard import passes_begun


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
