"""Concatenates samples, and computes the indexes, labels and three-axis RoPE positions of their tokens."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.render import PICTURES, Render
from dali_mm.core.segments import IGNORED, Segment, TextSegment
from dali_mm.text.chat import Chat
from dali_mm.text.pieces import Piece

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
            start += (length := segment.length)
            if isinstance(segment, GridSegment):
                position += segment.extent + 2
            else:
                position += 1 if isinstance(segment, UnusedPosition) else length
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


def indexes_in_samples(lengths: Sequence[int]) -> Indexes:
    """Returns each token's index in its sample, for concatenated samples of these lengths."""
    starts = np.array([0, *accumulate(lengths)][:-1], np.int64)
    return np.arange(sum(lengths)) - starts.repeat(lengths)


def labels_of(segments: Sequence[Segment]) -> Indexes:
    """Returns a label for every token, unshifted. Tokens without loss get ``IGNORED``."""
    starts = [0, *accumulate([segment.length for segment in segments])]
    labels = np.full(starts[-1], IGNORED, np.int64)
    for segment, start in zip(segments, starts, strict=False):
        if own := segment.labels:
            labels[start : start + len(own)] = as_indexes(own)
    return labels


def as_indexes(values: Sequence[int]) -> Indexes:
    """Returns integers as an int64 array, in a third of the time that NumPy takes."""
    return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)


def rope_positions(placed: Sequence[Placed]) -> Indexes:
    """Returns the RoPE positions [3, length] on the time, row and column axes.

    Text advances all three axes together. A token of a grid is offset by its own frame, row and column.
    """
    lengths = [segment.length for segment, _, _ in placed]
    shifts = np.array([position - start for _, start, position in placed], np.int64)
    positions = np.tile(shifts.repeat(lengths) + np.arange(sum(lengths)), (3, 1))
    for (segment, start, position), length in zip(placed, lengths, strict=True):
        if isinstance(segment, GridSegment):
            cells = positions[:, start + 1 : start + length - 1]
            np.add(_cells(segment.grid), position + 1, out=cells)
            if segment.times:
                cells[0] = np.repeat(segment.times, segment.grid.rows * segment.grid.columns) + (position + 1)
            positions[:, start + length - 1] = position + 1 + segment.extent
    return positions


@lru_cache(maxsize=256)
def _cells(grid: Grid) -> Indexes:
    return np.indices(grid).reshape(3, -1)


def tokenised(chat: Chat, parts: Sequence[Any]) -> list[Segment]:
    """Returns one text segment for each run of chat pieces among ``parts``, and the segments unchanged."""
    segments: list[Segment] = []
    ids: list[int] = []
    labels: list[int] = []  # They end at the last token with loss.
    texts: list[Piece] = []
    part: Any
    for part in (*parts, None):
        is_piece = type(part) is Piece
        if is_piece and isinstance(part.value, str):
            texts.append(part)
            continue
        runs = chat.encode(texts) if texts else []
        if is_piece:
            runs.append(((part.value,), part.loss))
        for run, has_loss in runs:
            if has_loss and run:
                labels += [IGNORED] * (len(ids) - len(labels))
                labels += run
            ids += run
        texts = []
        if not is_piece:
            if ids:
                segments.append(TextSegment(tuple(ids), tuple(labels)))
                ids, labels = [], []
            if part is not None:
                segments.append(part)
    return segments


def text_segment(ids: tuple[int, ...], has_loss: bool) -> TextSegment:
    """Returns a segment of the ids, which are also its labels if it has loss."""
    return TextSegment(ids, ids if has_loss else ())
