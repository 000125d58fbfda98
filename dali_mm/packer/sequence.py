"""Lays samples end to end: ids and their indexes, three-axis RoPE positions, labels and splits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.step import Grid, Segment
from dali_mm.text.chat import Chat, Piece

IGNORED = -100
"""The label of a slot without loss."""

Indexes = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Placed:
    """A segment with the index of its first slot in the pack, and that slot's position in its sample."""

    segment: Segment
    start: int
    position: int

    def text_indexes(self) -> Sequence[int]:
        end = self.start + self.segment.length
        return (self.start, end - 1) if self.segment.grid else range(self.start, end)

    def grid_indexes(self) -> range:
        return range(self.start + 1, self.start + self.segment.length - 1)

    def label_indexes(self) -> range:
        first = self.start + self.segment.length - 1 if self.segment.grid else self.start
        return range(first, first + len(self.segment.labels))


def place(samples: Sequence[Sequence[Segment]]) -> Iterator[Placed]:
    start = 0
    for segments in samples:
        position = 0
        for segment in segments:
            yield Placed(segment, start, position)
            start += segment.length
            position += len(segment.ids) + _reach(segment) + segment.gap


def joined(runs: Sequence[Sequence[int]]) -> Indexes:
    if all(isinstance(run, range) for run in runs):
        return np.concatenate(
            [np.empty(0, np.int64), *(np.arange(run[0], run[-1] + 1) for run in runs if run)]
        )
    return np.fromiter(chain.from_iterable(runs), np.int64)


def positions(placed: Sequence[Placed]) -> Indexes:
    """[3, length]: time, row and column. Text advances all three; a grid advances each by its own axis."""
    out = np.empty((3, sum(one.segment.length for one in placed)), np.int64)
    for one in placed:
        slots, grid = out[:, one.start : one.start + one.segment.length], one.segment.grid
        if grid is None:
            slots[:] = np.arange(one.position, one.position + one.segment.length)
        else:
            slots[:, 0] = one.position
            np.add(_cells(grid), one.position + 1, out=slots[:, 1:-1])
            if one.segment.ticks:
                slots[0, 1:-1] = np.repeat(one.segment.ticks, grid.rows * grid.columns) + (one.position + 1)
            slots[:, -1] = one.position + 1 + _reach(one.segment)
    return out


@lru_cache(maxsize=16)
def _cells(grid: Grid) -> Indexes:
    return np.indices(grid).reshape(3, -1)


def _reach(segment: Segment) -> int:
    """The positions that its grid takes up."""
    if segment.grid is None:
        return 0
    frames, rows, columns = segment.grid
    return max(segment.ticks[-1] + 1 if segment.ticks else frames, rows, columns)


def splits(segments: Sequence[Segment]) -> list[tuple[int, str]]:
    """The length and attention mode of each run of slots that attends as one."""
    found: list[tuple[int, str]] = []
    open_split = None
    for segment in segments:
        if not segment.length:
            continue
        if segment.split is not None and segment.split == open_split:
            found[-1] = (found[-1][0] + segment.length, found[-1][1])
        else:
            found.append((segment.length, segment.attention))
        open_split = segment.split
    return found


def text_segments(chat: Chat, parts: Sequence[Piece | Segment]) -> Iterator[Segment]:
    """Tokenises the pieces among the parts. A token with loss is its own label."""
    for is_text, run in groupby(parts, lambda part: isinstance(part, Piece) and isinstance(part.value, str)):
        same: list[Any] = list(run)
        if is_text:
            yield from starmap(_text, chat.encode(same))
        else:
            yield from (
                part if isinstance(part, Segment) else _text((part.value,), part.loss) for part in same
            )


def _text(ids: tuple[int, ...], loss: bool) -> Segment:
    return Segment(ids, labels=ids if loss else ())
