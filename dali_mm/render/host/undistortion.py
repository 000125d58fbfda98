"""Makes the view of an image that was taken through a lens.

The part of the image that the view shows is undistorted and then resized. For a mild lens the other order
gives the same and is faster. The part is then shrunk with the view's own filter, whose width follows the
lens's scale, but to twice as many pixels on each side. The view's pixels are interpolated between those.
"""

import math
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Floats, Size
from dali_mm.geometry.undistortion import Undistortion
from dali_mm.geometry.view_map import ViewMap
from dali_mm.render.host.remap import Bytes, remapped
from dali_mm.render.host.resample import interleaved, resampled, resampled_between, turned

_MIN_SHRINKING, _MAX_SPREAD = 1.3, 0.02
"""The image is shrunk first if the view shrinks so much, and the filter's width is no further off."""
_OVERSAMPLING = 2
_MAX_DETAIL = 3
"""An image is undistorted at no more than about so many times the view's size."""
_SHARPNESS = 0.62
"""This changes least of what a view keeps of a larger image."""
_CELL = 4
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
    extent = np.array([view.right - view.left, view.bottom - view.top])
    shrinking = scale * (extent / view.size).min()
    if shrinking > _MIN_SHRINKING:
        grid = scale * _grid(undistortion, view, size, _CELL)
        if (columns := _following(grid[0])) and (rows := _following(grid[1].T)):
            image = interleaved(resampled_between(image, columns[0], rows[0], filter_, _OVERSAMPLING))
            maps = _maps(np.array([columns[1], rows[1].T]), _CELL, view.size)
            return interleaved(turned(remapped(image, *maps, _SHARPNESS), view))
    if shrinking > _MIN_SHRINKING * _MAX_DETAIL:
        step = shrinking / _MAX_DETAIL
        across, down = (np.arange(0, side + step, step) for side in image.shape[1::-1])
        image, scale = interleaved(resampled_between(image, across, down, "lanczos")), scale / step
    larger = Size(*(max(1, round(side)) for side in scale * extent))
    cell = 2 * _CELL if shrinking > 1 else 2
    maps = _maps(scale * _grid(undistortion, replace(view, size=larger), size, cell), cell, larger)
    if shrinking > 1:
        image = interleaved(remapped(image, *maps, _SHARPNESS))
    else:  # A view that keeps all detail has exactly the pixels of OpenCV's undistortion.
        image = np.asarray(cv2.remap(image, *maps, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE))
    whole = replace(view, left=0, top=0, right=larger.width, bottom=larger.height)
    return interleaved(resampled(image, whole, filter_))


def _grid(undistortion: Undistortion, view: ViewMap, size: Size, cell: int) -> Floats:
    """Returns the places [2, rows, columns] in the image, from its corner, of squares of the view's pixels.

    The lens is evaluated once for each square, and for one more on each side.
    """
    steps = np.array([view.right - view.left, view.bottom - view.top]) / view.size
    x, y = ((np.arange(-(-side // cell) + 2) - 0.5) * cell for side in view.size)
    grid = np.array(
        undistortion.positions(view.left + x * steps[0] - 0.5, view.top + y * steps[1] - 0.5, size)
    )
    # A frame may reach past its image, and the lens is not meant for rays far outside.
    reach = 2 * cell * steps.max()
    return np.asarray(np.nan_to_num(grid, copy=False).clip(-reach, max(size) + reach) + 0.5)


def _following(places: Floats) -> tuple[Floats, Floats] | None:
    """Returns the edges of oversampled pixels that follow the lens's scale along one axis of a grid.

    The grid's places among those pixels come second. It returns None if the scale varies across the axis.
    """
    gaps = np.diff(places[::4], axis=1)
    usual = gaps.mean(axis=0)
    if usual.min() < _CELL / 2 or (gaps / usual).std() > _MAX_SPREAD:
        return None
    # The outer rows of the grid may reach further than its mean row, which goes on straight to cover them.
    line = places[::4].mean(axis=0)
    before, after = (
        np.arange(1, 2 + math.ceil(reach / gap)) * gap
        for reach, gap in ((line[0] - places.min(), usual[0]), (places.max() - line[-1], usual[-1]))
    )
    line = np.concatenate([line[0] - before[::-1], line, line[-1] + after])
    counts = _OVERSAMPLING * _CELL * np.arange(len(line))
    return np.interp(np.arange(counts[-1] + 1), counts, line), np.interp(places, line, counts)


def _maps(grid: Floats, cell: int, size: Size) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the column and the row [H, W] in the image of each pixel between the grid's places."""
    places = grid - 0.5
    bend = (1 + 0.5 / cell**2) / 12  # A straight line misses a curve by this share of its second differences.
    places[:, 1:-1] -= bend * np.diff(places, 2, axis=1)
    places[:, :, 1:-1] -= bend * np.diff(places, 2, axis=2)
    inner = slice(cell, cell + size.height), slice(cell, cell + size.width)
    columns, rows = (cv2.resize(one, None, fx=cell, fy=cell)[inner] for one in places.astype(np.float32))
    return columns, rows
