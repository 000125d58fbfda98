"""The one map from which a view's colour, depth and intrinsics all derive."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.turns import QuarterTurn, turn_size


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

    def nearest(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The source row of each output row and the source column of each output column, before the turn."""
        return (
            _nearest(self.top, self.bottom, self.size.height),
            _nearest(self.left, self.right, self.size.width),
        )


def _nearest(start: float, end: float, count: int) -> NDArray[np.int64]:
    return np.floor(start + _centres(count) * ((end - start) / count)).astype(np.int64)


@lru_cache
def _centres(count: int) -> NDArray[np.float64]:
    return np.arange(count, dtype=np.float64) + 0.5
