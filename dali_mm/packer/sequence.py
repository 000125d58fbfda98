"""Concatenates samples, and computes the indexes, labels and three-axis RoPE positions of their tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.render import PICTURES, Render
from dali_mm.core.segments import IGNORED, Segment, TextSegment
from dali_mm.text.chat import Chat, Piece

Indexes = NDArray[np.int64]


class Grid(NamedTuple):
    """The number of visual tokens along the time, height and width axes."""

    frames: int
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        """The total number of tokens in the grid."""
        return self.frames * self.rows * self.columns


@dataclass(frozen=True, slots=True)
class GridSegment(Segment):
    """A grid of visual tokens between the two ids that open and close it."""

    markers: tuple[int, int]
    grid: Grid
    output: str
    """The name of the output that holds the grid's pixels."""
    renders: tuple[Render, ...] = ()
    labels: tuple[int, ...] = ()
    times: tuple[int, ...] = ()
    """The position on the time axis of each frame of the grid. By default it is the frame's number."""

    @property
    def length(self) -> int:
        """The number of tokens in the grid, plus the two markers."""
        return self.grid.tokens + 2

    @property
    def images(self) -> int:
        """The count towards ``packing.max_images``: 1 if the output is ``PICTURES``, and otherwise 0."""
        return int(self.output == PICTURES)

    @property
    def extent(self) -> int:
        """The number of RoPE positions that the grid spans between its markers."""
        frames = self.times[-1] + 1 if self.times else self.grid.frames
        return max(frames, self.grid.rows, self.grid.columns)


@dataclass(frozen=True, slots=True)
class UnusedPosition(Segment):
    """A segment without tokens that advances the RoPE position by one."""


class Placed(NamedTuple):
    """A segment with the index and the RoPE position of its first token.

    ``start`` counts tokens across all concatenated samples. ``position`` restarts at 0 in each sample.
    """

    segment: Segment
    start: int
    position: int

    @property
    def stop(self) -> int:
        """The index after the segment's last token."""
        return self.start + self.segment.length


def place_segments(samples: Sequence[Sequence[Segment]]) -> list[Placed]:
    """Concatenates the samples, and returns each segment with its first index and RoPE position."""
    placed, start = [], 0
    for segments in samples:
        position = 0
        for segment in segments:
            placed.append(Placed(segment, start, position))
            start += segment.length
            if isinstance(segment, GridSegment):
                position += segment.extent + 2
            elif isinstance(segment, UnusedPosition):
                position += 1
            else:
                position += segment.length
    return placed


def length_of(segments: Sequence[Segment]) -> int:
    """Returns the total number of tokens in the segments."""
    return sum([segment.length for segment in segments])


def joined(runs: Sequence[Sequence[int]]) -> Indexes:
    """Concatenates runs of integers into one int64 array."""
    if all(isinstance(run, range) for run in runs):
        return np.concatenate(
            [np.empty(0, np.int64), *(np.arange(run[0], run[-1] + 1) for run in runs if run)]
        )
    return np.fromiter(chain.from_iterable(runs), np.int64)


def labels_of(segments: Sequence[Segment]) -> Indexes:
    """Returns a label for every token, unshifted. Tokens without loss get ``IGNORED``."""
    labels = np.full(length_of(segments), IGNORED, np.int64)
    start = 0
    for segment in segments:
        if segment.labels:
            labels[start : start + len(segment.labels)] = segment.labels
        start += segment.length
    return labels


def rope_positions(placed: Sequence[Placed]) -> Indexes:
    """Returns the RoPE positions [3, length] on the time, row and column axes.

    Text advances all three axes together. A token of a grid is offset by its own frame, row and column.
    """
    positions = np.empty((3, placed[-1].stop if placed else 0), np.int64)
    for segment, start, position in placed:
        tokens = positions[:, start : start + segment.length]
        if isinstance(segment, GridSegment):
            tokens[:, 0] = position
            np.add(_cells(segment.grid), position + 1, out=tokens[:, 1:-1])
            if segment.times:
                cells_per_frame = segment.grid.rows * segment.grid.columns
                tokens[0, 1:-1] = np.repeat(segment.times, cells_per_frame) + (position + 1)
            tokens[:, -1] = position + 1 + segment.extent
        else:
            tokens[:] = np.arange(position, position + segment.length)
    return positions


@lru_cache(maxsize=16)
def _cells(grid: Grid) -> Indexes:
    return np.indices(grid).reshape(3, -1)


def tokenised(chat: Chat, parts: Sequence[Piece | Segment]) -> Iterator[Segment]:
    """Yields text segments for the chat pieces among ``parts``, and yields segments unchanged."""
    for is_text, run in groupby(parts, lambda part: isinstance(part, Piece) and isinstance(part.value, str)):
        neighbours: list[Any] = list(run)
        if is_text:
            for ids, has_loss in chat.encode(neighbours):
                yield text_segment(ids, has_loss)
        else:
            for part in neighbours:
                yield part if isinstance(part, Segment) else text_segment((part.value,), part.loss)


def text_segment(ids: tuple[int, ...], has_loss: bool) -> TextSegment:
    """Returns a segment of the ids, which are also its labels if it has loss."""
    return TextSegment(ids, ids if has_loss else ())
