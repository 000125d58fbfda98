"""Makes the view of an image that was taken through a lens."""

import math
from dataclasses import replace

import cv2
import numpy as np

from dali_mm.geometry.camera import Floats, Size
from dali_mm.geometry.undistortion import Undistortion
from dali_mm.geometry.view_map import ViewMap
from dali_mm.render.host.resample import Bytes, interleaved, resampled, turned
from dali_mm.render.host.warp import warped

_MIN_SHRINKING, _MAX_SKEW = 1.3, 0.035
"""One warp makes the view if it shrinks so much, and the lens is so mild."""
_OVERSAMPLING = {"linear": 4, "cubic": 2, "lanczos": 2}
"""Any other view is resized from an undistorted image, which is at most so many times as large."""
_CELLS_PER_SIDE, _MIN_CELL, _MAX_CELL = 32, 3, 8
_PROBES = 8


def plain_view(undistortion: Undistortion, view: ViewMap, size: Size) -> ViewMap:
    """Returns a view of the distorted image that covers ``view``, and has its least shrinking."""
    x, y = np.linspace(view.left, view.right, _PROBES + 1), np.linspace(view.top, view.bottom, _PROBES + 1)
    grid = np.nan_to_num(undistortion.positions(x - 0.5, y - 0.5, size)).clip(-max(size), 2 * max(size))
    gaps = np.diff(grid[0], axis=1).min(), np.diff(grid[1], axis=0).min()
    start, end = grid.min(axis=(1, 2)) + 0.5, grid.max(axis=(1, 2)) + 0.5
    counts = (end - start) / np.maximum(gaps, 1e-3) / _PROBES * view.size
    return ViewMap(start[0], start[1], end[0], end[1], Size(*(max(1, math.ceil(count)) for count in counts)))


def undistorted_view(
    image: Bytes, undistortion: Undistortion, view: ViewMap, filter_: str, size: Size, scale: float = 1
) -> Bytes:
    """Returns the pixels [H, W, 3] that ``view`` takes from an image of ``size`` without its distortion.

    ``image`` has been decoded at ``scale`` times that size.
    """
    extent = scale * np.array([view.right - view.left, view.bottom - view.top])
    shrinking, cell = (extent / view.size).min(), _cell(view.size)
    if (
        shrinking > _MIN_SHRINKING
        and _skew(grid := scale * _grid(undistortion, view, size, cell)) < _MAX_SKEW
    ):
        return interleaved(turned(warped(image, grid, cell, view.size, filter_), view))
    larger = Size(*(max(1, round(side)) for side in extent / max(1, shrinking / _OVERSAMPLING[filter_])))
    if shrinking > 1:
        grid = scale * _grid(undistortion, replace(view, size=larger), size, cell := _cell(larger))
        image = interleaved(warped(image, grid, cell, larger, "lanczos"))
    else:  # A view that keeps all detail has the pixels of OpenCV's undistortion.
        grid = scale * _grid(undistortion, replace(view, size=larger), size, 2, shift=0.5) - 0.5
        inner = slice(2, 2 + larger.height), slice(2, 2 + larger.width)
        columns, rows = (cv2.resize(one, None, fx=2, fy=2)[inner] for one in grid.astype(np.float32))
        image = np.asarray(cv2.remap(image, columns, rows, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE))
    whole = replace(view, left=0, top=0, right=larger.width, bottom=larger.height)
    return interleaved(resampled(image, whole, filter_))


def _cell(size: Size) -> int:
    """Returns the side of the squares of pixels for which the lens is evaluated once."""
    return min(max(min(size) // _CELLS_PER_SIDE, _MIN_CELL), _MAX_CELL)


def _skew(grid: Floats) -> float:
    """Returns the mean slope of the view's rows against the image's, along which a warp filters."""
    ys = grid[1, 1:-1, 1:-1]
    return float(np.abs(np.diff(ys, axis=1)).mean() / max(np.diff(ys, axis=0).mean(), 1e-9))


def _grid(undistortion: Undistortion, view: ViewMap, size: Size, cell: int, shift: float = 0) -> Floats:
    """Returns the places [2, rows, columns] in the image, from its corner, of squares of the view's pixels.

    They are the squares' corners, plus ``shift`` times their side, and reach one square past each side.
    """
    steps = cell * np.array([view.right - view.left, view.bottom - view.top]) / view.size
    # A frame may reach past its image, and the lens is not meant for rays far outside.
    x, y = (
        (start + (np.arange(-(-side // cell) + 3) + shift - 1) * step).clip(-2 * step, length + 2 * step)
        - 0.5
        for start, side, step, length in zip((view.left, view.top), view.size, steps, size, strict=True)
    )
    reach = 3 * steps.max()
    grid = np.fmin(np.fmax(undistortion.positions(x, y, size), -reach), max(size) + reach) + 0.5
    bend = 1 / 12  # A straight line misses a curve by this share of its second differences.
    grid[:, 1:-1] -= bend * np.diff(grid, 2, axis=1)
    grid[:, :, 1:-1] -= bend * np.diff(grid, 2, axis=2)
    return np.asarray(grid)
