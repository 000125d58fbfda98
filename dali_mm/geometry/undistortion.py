"""Resamples an image that was taken through a lens into the image of a pinhole camera."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.lens import Lens

_MAX_WIDENING = 4 / 3
"""The largest factor by which the focal length is divided. More would blur the middle of a fisheye image."""
_WIDENINGS = np.arange(1, 343) * (_MAX_WIDENING / 342)
_POINTS_PER_EDGE = 33
_ROWS_PER_BAND = 64
_MAX_SIDE = 32766
"""OpenCV's ``remap`` holds coordinates in 16 bits."""


@dataclass(frozen=True, slots=True)
class Undistortion:
    """The removal of a lens's distortion from the images of a camera, at any resolution.

    The result has the size and the principal point of the source. Its focal lengths are those of the source
    divided by ``widening``.
    """

    source: Camera
    lens: Lens
    widening: float

    @property
    def camera(self) -> Camera:
        """The pinhole camera of the undistorted image."""
        source = self.source
        return Camera(source.fx / self.widening, source.fy / self.widening, source.cx, source.cy, source.size)

    def nearest(self, values: NDArray[Any], fill: float = 0) -> NDArray[Any]:
        """Returns the undistorted ``values`` [H, W, ...], each taken from the nearest source pixel.

        A pixel whose ray misses the source gets the value ``fill``.
        """
        height, width = values.shape[:2]
        if values.ndim == 2 and values.dtype in (np.uint16, np.float32):  # This is depth.
            return cv2.remap(
                values, *_nearest_positions(self, height, width), cv2.INTER_NEAREST, borderValue=(fill,)
            )
        pixels = values.reshape(height * width, *values.shape[2:])
        pixels = np.concatenate([pixels, np.full_like(pixels[:1], fill)])
        return pixels.take(_nearest_indexes(self, height, width), axis=0)

    def positions(self, columns: Floats, rows: Floats, size: Size) -> tuple[Floats, Floats]:
        """Returns the source's column and row [rows, columns] that a grid of undistorted pixels shows.

        All count the pixels of images of ``size``.
        """
        source, output = self.source.resized(size), self.camera.resized(size)
        x, y = self.lens.distort((columns - output.cx) / output.fx, (rows[:, None] - output.cy) / output.fy)
        return x * source.fx + source.cx, y * source.fy + source.cy

    def points(self, fractions: Floats) -> Floats:
        """Returns where points [N, 2] of the source lie in the undistorted image, or NaN if they leave it.

        Both are given as fractions of the width and height, which count from the image's top left corner.
        """
        source, size = self.source, np.array(self.source.size)
        focal, centre = np.array([source.fx, source.fy]), np.array([source.cx, source.cy]) + 0.5
        rays = self.lens.undistort(*((fractions * size - centre) / focal).T)
        moved = (np.column_stack(rays) * focal / self.widening + centre) / size
        return np.where(((moved >= 0) & (moved < 1)).all(axis=1, keepdims=True), moved, np.nan)


@lru_cache(maxsize=4096)
def widest_undistortion(source: Camera, lens: Lens) -> Undistortion:
    """Returns the undistortion with the widest view whose pixels all lie inside the source image.

    Raises ``DataError`` if there is none, which means that the intrinsics or the lens are wrong.
    """
    width, height = source.size
    steps = np.linspace(0, 1, _POINTS_PER_EDGE)
    zeros, ones = np.zeros_like(steps), np.ones_like(steps)
    x = (np.concatenate([steps, steps, zeros, ones]) * (width - 1) - source.cx) / source.fx
    y = (np.concatenate([zeros, ones, steps, steps]) * (height - 1) - source.cy) / source.fy
    x, y = lens.distort(x * _WIDENINGS[:, None], y * _WIDENINGS[:, None])
    with np.errstate(all="ignore"):
        columns, rows = x * source.fx + source.cx, y * source.fy + source.cy
        is_inside = (abs(columns - (width - 1) / 2) < width / 2) & (abs(rows - (height - 1) / 2) < height / 2)
        # Far from the centre a lens's polynomial turns back, and maps rays to pixels that do not show them.
        moves_outwards = np.diff(x * x + y * y, axis=0, prepend=0) > 0
    usable = _WIDENINGS[np.logical_and.accumulate((is_inside & moves_outwards).all(axis=1))]
    if not len(usable) or usable[-1] < 0.25 or max(source.size) > _MAX_SIDE:
        raise DataError(
            f"the lens distortion of a {source.size} image cannot be removed; do the intrinsics and the "
            "distortion coefficients belong to this image?",
            Reason.BAD_FILE,
        )
    return Undistortion(source, lens, float(usable[-1]))


@lru_cache(maxsize=4)
def _nearest_positions(
    undistortion: Undistortion, height: int, width: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    positions = _source_positions(undistortion, height, width)
    for one in positions:
        np.floor(np.add(one, 0.5, out=one), out=one)
    return positions


def _source_positions(
    undistortion: Undistortion, height: int, width: int
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Returns the column and the row of the source that each pixel shows, for images of this size."""
    size, lens = Size(width, height), undistortion.lens
    if lens.model == "pinhole":  # OpenCV knows this model, and takes a tenth of the time.
        terms = np.array(
            [lens.k1, lens.k2, lens.p1, lens.p2, lens.k3, lens.k4, lens.k5, lens.k6, lens.sx1, 0, lens.sy1, 0]
        )
        source, output = (
            camera.resized(size).matrix() for camera in (undistortion.source, undistortion.camera)
        )
        maps: Any = cv2.initUndistortRectifyMap(source, terms, np.eye(3), output, size, cv2.CV_32FC1)
        return maps[0], maps[1]
    columns, rows = np.empty((2, height, width), np.float32)
    for top in range(0, height, _ROWS_PER_BAND):  # Bands keep the temporary arrays in the CPU's cache.
        band = slice(top, top + _ROWS_PER_BAND)
        columns[band], rows[band] = undistortion.positions(
            np.arange(width, dtype=float), np.arange(height, dtype=float)[band], size
        )
    return columns, rows


@lru_cache(maxsize=4)
def _nearest_indexes(undistortion: Undistortion, height: int, width: int) -> NDArray[np.int32]:
    """Returns each pixel's index in the flattened source, or -1 if its ray misses the source."""
    columns, rows = _nearest_positions(undistortion, height, width)
    is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    return np.where(is_inside, rows.astype(np.int32) * width + columns.astype(np.int32), -1)
