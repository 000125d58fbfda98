"""The one map from which a view's colour, depth and intrinsics all derive."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.turns import QuarterTurn, turn_size

Indexes = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class ViewMap:
    """A rectangle of the source, stretched onto ``size`` and then turned.

    The edges count from the first pixel's corner, like Pillow's ``box``, and may lie outside the source.
    """

    left: float
    top: float
    right: float
    bottom: float
    size: Size
    turn: QuarterTurn = QuarterTurn.NONE
    is_mirrored: bool = False
    """Left for right. Only for pictures, since no camera sees a mirrored world."""

    @classmethod
    def whole(cls, source: Size, size: Size) -> Self:
        return cls(0, 0, source.width, source.height, size)

    @classmethod
    def between(cls, source: Camera, output: Camera, turn: QuarterTurn = QuarterTurn.NONE) -> Self:
        """The map under which each pixel of ``output`` shows the ray that it has in ``source``."""
        x, y = source.fx / output.fx, source.fy / output.fy
        left = source.cx + 0.5 - (output.cx + 0.5) * x
        top = source.cy + 0.5 - (output.cy + 0.5) * y
        return cls(left, top, left + output.size.width * x, top + output.size.height * y, output.size, turn)

    @property
    def turned_size(self) -> Size:
        return turn_size(self.size, self.turn)

    @property
    def shrinks(self) -> bool:
        return self.right - self.left > self.size.width

    def part_inside(self, source: Size) -> float:
        """How much of the rectangle lies within the source, from 0 to 1."""
        across = max(0, min(self.right, source.width) - max(self.left, 0))
        down = max(0, min(self.bottom, source.height) - max(self.top, 0))
        return across * down and across * down / ((self.right - self.left) * (self.bottom - self.top))

    def nearest(self) -> tuple[Indexes, Indexes]:
        """The source row of each output row and the source column of each output column, before the turn."""
        rows, columns = nearest_of([self])
        return rows[0], columns[0]

    def samples_inside(self, source: Size, top: int, left: int, side: int) -> bool:
        """Whether ``nearest`` stays within the source, and takes a pixel of that square."""
        for start, end, count, length, first in (
            (self.top, self.bottom, self.size.height, source.height, top),
            (self.left, self.right, self.size.width, source.width, left),
        ):
            step = (end - start) / count
            near = min(max(0, math.ceil((first - start) / step - 0.5)), count - 1)
            if not (start + 0.5 * step >= 0 and start + (count - 0.5) * step < length):
                return False
            if not first <= start + (near + 0.5) * step < first + side:
                return False
        return True


def nearest_of(views: Sequence[ViewMap]) -> tuple[Indexes, Indexes]:
    """[views, H] and [views, W], for views of one size."""
    top, bottom, left, right = np.array([(v.top, v.bottom, v.left, v.right) for v in views], float).T[
        ..., None
    ]
    return _nearest(top, bottom, views[0].size.height), _nearest(left, right, views[0].size.width)


def _nearest(start: Floats, end: Floats, count: int) -> Indexes:
    return np.floor(start + (np.arange(count) + 0.5) * ((end - start) / count)).astype(np.int64)
