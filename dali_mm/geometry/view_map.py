"""The mapping from a source image to a view. A view's colour, depth and intrinsics all derive from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.turns import QuarterTurn, turn_size

Indexes = NDArray[np.int64]

_ORIENTATIONS = dict(
    enumerate([(0, False), (0, True), (2, False), (2, True), (3, True), (3, False), (1, True), (1, False)], 1)
)
"""For each EXIF orientation, the anticlockwise quarter turns to upright, and whether a flip follows."""


@dataclass(frozen=True, slots=True)
class ViewMap:
    """A rectangle of the source image, which is resized to ``size`` and then rotated by ``turn``.

    The edges are in pixels from the top left corner of the first pixel, like Pillow's ``box``. They may lie
    outside the source image.
    """

    left: float
    top: float
    right: float
    bottom: float
    size: Size
    turn: QuarterTurn = QuarterTurn.NONE
    is_mirrored: bool = False
    """Whether the view is flipped horizontally, after any turn. Posed views are never flipped, because no
    camera sees a mirrored world."""

    @staticmethod
    @lru_cache(1024)
    def whole(source: Size, size: Size) -> "ViewMap":
        """Returns the map that resizes the whole source image to ``size``."""
        return ViewMap(0, 0, source.width, source.height, size)

    @classmethod
    def between(cls, source: Camera, output: Camera, turn: QuarterTurn = QuarterTurn.NONE) -> Self:
        """Returns the map that resamples an image of camera ``source`` into one of camera ``output``.

        Each output pixel is taken from the point of the source image that lies on the same ray.
        """
        scale_x, scale_y = source.fx / output.fx, source.fy / output.fy
        left = source.cx + 0.5 - (output.cx + 0.5) * scale_x
        top = source.cy + 0.5 - (output.cy + 0.5) * scale_y
        return cls(
            left,
            top,
            left + output.size.width * scale_x,
            top + output.size.height * scale_y,
            output.size,
            turn,
        )

    def camera(self, source: Camera) -> Camera:
        """Returns the camera of the view before any turn. It undoes ``between``."""
        x, y = self.size.width / (self.right - self.left), self.size.height / (self.bottom - self.top)
        cx, cy = (source.cx + 0.5 - self.left) * x - 0.5, (source.cy + 0.5 - self.top) * y - 0.5
        return Camera(source.fx * x, source.fy * y, cx, cy, self.size)

    @property
    def turned_size(self) -> Size:
        """The size of the view after the rotation."""
        return turn_size(self.size, self.turn)

    @property
    def shrinks(self) -> bool:
        """Whether the view is downscaled, judged by its width."""
        return self.right - self.left > self.size.width

    def rescaled(self, source: Size, other: Size) -> "ViewMap":
        """Returns the map that takes the same view from an image of size ``other`` instead of ``source``."""
        x, y = other.width / source.width, other.height / source.height
        return replace(
            self, left=self.left * x, top=self.top * y, right=self.right * x, bottom=self.bottom * y
        )

    def shifted(self, x: float, y: float) -> "ViewMap":
        """Returns the map whose rectangle lies so far to the right and down."""
        return replace(
            self, left=self.left + x, top=self.top + y, right=self.right + x, bottom=self.bottom + y
        )

    def of_turned_source(self, source: Size) -> "ViewMap":
        """Returns the map that takes the same view, without a turn, from a source that has been turned."""
        left, top, right, bottom = self.left, self.top, self.right, self.bottom
        width, height = source
        for _ in range(self.turn % 4):
            left, top, right, bottom = top, width - right, bottom, width - left
            width, height = height, width
        return ViewMap(left, top, right, bottom, self.turned_size, is_mirrored=self.is_mirrored)

    def of_stored_source(self, source: Size, orientation: int) -> "ViewMap":
        """Returns the map that takes the same view from an image before its EXIF orientation is applied.

        ``source`` is the size of the upright image. The view itself must not have a turn.
        """
        turns, is_mirrored = _ORIENTATIONS[orientation]
        left, right = (
            (source.width - self.right, source.width - self.left) if is_mirrored else (self.left, self.right)
        )
        unturned = replace(self, left=left, right=right, turn=QuarterTurn.of(-turns)).of_turned_source(source)
        return replace(unturned, turn=QuarterTurn.of(turns), is_mirrored=is_mirrored != self.is_mirrored)

    def part_inside(self, source: Size) -> float:
        """Returns the fraction of the rectangle's area that lies within the source image, from 0 to 1."""
        width = max(0, min(self.right, source.width) - max(self.left, 0))
        height = max(0, min(self.bottom, source.height) - max(self.top, 0))
        area = width * height
        if not area:
            return 0.0
        return area / ((self.right - self.left) * (self.bottom - self.top))

    def nearest(self) -> tuple[Indexes, Indexes]:
        """Returns the indexes for nearest-neighbour sampling, before the rotation.

        They are the source row of each output row, and the source column of each output column.
        """
        rows, columns = nearest_of([self])
        return rows[0], columns[0]

    def samples_square(self, source: Size, top: int, left: int, side: int) -> bool:
        """Returns whether ``nearest`` stays within the source image and picks a pixel of a given square.

        ``top``, ``left`` and ``side`` describe the square, in pixels of the source image.
        """
        for start, end, count, length, square_start in (
            (self.top, self.bottom, self.size.height, source.height, top),
            (self.left, self.right, self.size.width, source.width, left),
        ):
            step = (end - start) / count
            index = min(max(0, math.ceil((square_start - start) / step - 0.5)), count - 1)
            if not (start + 0.5 * step >= 0 and start + (count - 0.5) * step < length):
                return False
            if not square_start <= start + (index + 0.5) * step < square_start + side:
                return False
        return True


def nearest_of(views: Sequence[ViewMap]) -> tuple[Indexes, Indexes]:
    """Returns ``ViewMap.nearest`` for views of one size: rows as [views, H] and columns as [views, W]."""
    edges = np.array([(view.top, view.bottom, view.left, view.right) for view in views], float)
    top, bottom, left, right = edges.T[..., None]
    return _nearest(top, bottom, views[0].size.height), _nearest(left, right, views[0].size.width)


def _nearest(start: Floats, end: Floats, count: int) -> Indexes:
    return np.floor(start + (np.arange(count) + 0.5) * ((end - start) / count)).astype(np.int64)
