"""Makes the view of an image that was taken through a lens, and removes the distortion at the view's size.

The part of the image that the view shows is first shrunk with the view's own filter, but to twice as many
pixels on each side as the view has. That image is so smooth that linear interpolation between them is enough.
"""

import math
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Size
from dali_mm.geometry.undistortion import Undistortion
from dali_mm.geometry.view_map import ViewMap
from dali_mm.render.host.resample import interleaved, resampled

_MIN_SHRINKING = 1.25
"""A view that shrinks less is interpolated from the image itself."""
_OVERSAMPLING = 2
_NARROWING = 0.9
"""The filter is made so much narrower, since the interpolation after it blurs a little too."""
_MAX_SPREAD = 0.12
"""If the lens's scale varies more than this, one filter does not suit the whole view. The distortion is then
removed before the image is shrunk."""
_MARGIN = 3


def undistorted_view(
    image: NDArray[np.uint8], undistortion: Undistortion, view: ViewMap, filter_: str
) -> NDArray[np.uint8]:
    """Returns the pixels [H, W, 3] that ``view`` takes from the image without its distortion."""
    (width, height), size = view.size, Size(image.shape[1], image.shape[0])
    steps = np.array([(view.right - view.left) / width, (view.bottom - view.top) / height])
    shrinks = steps.min() > _MIN_SHRINKING
    cell = 4 if shrinks else 2  # The lens is evaluated once for a square of so many pixels of the view.
    # The centres of the grid's cells, with one more on each side, which resizing then interpolates between.
    x, y = ((np.arange(-(-side // cell) + 2) - 0.5) * cell for side in view.size)
    grid = np.array(
        undistortion.positions(view.left + x * steps[0] - 0.5, view.top + y * steps[1] - 0.5, size)
    )
    # A frame may reach past its image, and the lens is not meant for rays far outside.
    grid = np.nan_to_num(grid, copy=False).clip(-cell * steps.max(), max(size) + cell * steps.max())
    if shrinks:
        local_steps = np.diff(grid[0, ::4], axis=1) / cell, np.diff(grid[1, :, ::4], axis=0) / cell
        if any(one.std() > _MAX_SPREAD * one.mean() for one in local_steps):
            full = Size(round(width * steps[0]), round(height * steps[1]))
            larger = ViewMap(view.left, view.top, view.right, view.bottom, full)
            pixels = undistorted_view(image, undistortion, larger, filter_)
            whole = replace(view, left=0, top=0, right=full.width, bottom=full.height)
            return interleaved(resampled(pixels, whole, filter_))
        steps = np.array([one.mean() for one in local_steps]) / _OVERSAMPLING
        start = grid.min(axis=(1, 2)) - _MARGIN * steps
        counts = Size(*(math.ceil(count) + _MARGIN for count in (grid.max(axis=(1, 2)) - start) / steps))
        end = start + counts * steps
        part = ViewMap(start[0], start[1], end[0], end[1], counts)
        image = interleaved(resampled(image, part, filter_, _OVERSAMPLING * _NARROWING))
        grid = (grid + 0.5 - start[:, None, None]) / steps[:, None, None] - 0.5
    else:  # Linear interpolation misses a curve by this share of its second differences.
        grid[:, 1:-1] -= 3 / 32 * np.diff(grid, 2, axis=1)
        grid[:, :, 1:-1] -= 3 / 32 * np.diff(grid, 2, axis=2)
    inner = slice(cell, cell + height), slice(cell, cell + width)
    columns, rows = (cv2.resize(one, None, fx=cell, fy=cell)[inner] for one in grid.astype(np.float32))
    interpolation = cv2.INTER_LINEAR if shrinks else cv2.INTER_CUBIC
    remapped = cv2.remap(image, columns, rows, interpolation, borderMode=cv2.BORDER_REPLICATE)
    pixels = np.rot90(np.asarray(remapped, np.uint8), view.turn)
    return np.ascontiguousarray(pixels[:, ::-1] if view.is_mirrored else pixels)
