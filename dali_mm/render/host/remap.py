"""Takes pixels from any places of an image by cubic interpolation, in under half of OpenCV's time."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.render.host.simd import LANES, load, splat, store, store_first, transpose
from dali_mm.util.compiled import inner_part, kernel, read_only, zeros

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

_PHASE_BITS = 8
_PHASES = 1 << _PHASE_BITS
"""A place is rounded to so many parts of a pixel."""


def remapped(image: Bytes, columns: Floats, rows: Floats, sharpness: float) -> Bytes:
    """Returns the planes [3, H, W] of an RGB image at these places [H, W]. Its edges repeat outside it.

    ``sharpness`` is how steeply the filter falls at a distance of one pixel, which is 0.75 in OpenCV.
    """
    if image.shape[2:] != (3,) or not image.size or columns.shape != rows.shape:
        raise ValueError(f"cannot take {columns.shape} and {rows.shape} places from {image.shape} pixels")
    image = read_only(np.ascontiguousarray(image, np.uint8))
    planes = np.empty((3, *rows.shape), np.uint8)
    _remap(image, np.ascontiguousarray(columns), np.ascontiguousarray(rows), _weights(sharpness), planes)
    return planes


@cache
def _weights(sharpness: float) -> Floats:
    """Returns, for each phase, the weights of the twelve bytes of four pixels, and then four zeros."""
    x = np.abs(np.arange(-1, 3) - np.arange(_PHASES)[:, None] / _PHASES)
    taps = np.where(x < 1, (x - 1) * ((2 - sharpness) * x * x - x - 1), -sharpness * (x - 1) * (x - 2) ** 2)
    return np.pad(taps.repeat(3, axis=1), ((0, 0), (0, 4))).astype(np.float32).ravel()


@kernel
def _remap(image: Bytes, columns: Floats, rows: Floats, weights: Floats, planes: Bytes) -> None:
    """Each pixel is a vector of the bytes of four pixels at first. Sixteen of those are summed together."""
    (_, height, width), (image_height, image_width, _) = planes.shape, image.shape
    xs, ys, sums = zeros(width + LANES, np.int32), zeros(width + LANES, np.int32), zeros(512, np.float32)
    inner_width, inner_height = np.uint64(max(0, image_width - 5)), np.uint64(max(0, image_height - 3))
    for y in range(height):
        _to_phases(columns[y], image_width, xs)
        _to_phases(rows[y], image_height, ys)
        for first in range(0, width, LANES):
            for lane in range(LANES):
                across, down = xs[np.uint64(first + lane)], ys[np.uint64(first + lane)]
                left, top, total = across >> _PHASE_BITS, down >> _PHASE_BITS, splat(0)
                taps = np.uint64((down & _PHASES - 1) * LANES)
                if np.uint64(left) < inner_width and np.uint64(top) < inner_height:
                    for tap in range(4):
                        line = load(image, 3 * ((top + tap) * image_width + left))
                        total = total + line * splat(weights[taps + np.uint64(3 * tap)])
                else:
                    total = _near_edge(image, top, left, weights, taps, sums)
                store(sums, lane * LANES, total * load(weights, (across & _PHASES - 1) * LANES))
            transpose(sums, 0, LANES, sums, 256, LANES)
            for channel in range(3):
                total, at = splat(0), (channel * height + y) * width + first
                for tap in range(4):
                    total = total + load(sums, 256 + (3 * tap + channel) * LANES)
                if first + LANES <= width:
                    store(planes, at, total)
                else:
                    store_first(planes, at, total, width - first)


@inner_part
def _to_phases(places: Floats, length: int, out: NDArray[np.int32]) -> None:
    """Fills ``out`` with the place of the first of each four pixels, in phases."""
    for x in range(len(places)):
        place = places[np.uint64(x)] if places[np.uint64(x)] > np.float32(-2) else np.float32(-2)
        place = place if place < np.float32(length + 1) else np.float32(length + 1)
        out[np.uint64(x)] = (
            np.int32(place * np.float32(_PHASES) + np.float32(2 * _PHASES + 0.5)) - 3 * _PHASES
        )


@inner_part
def _near_edge(image: Bytes, top: int, left: int, weights: Floats, taps: int, sums: Floats) -> Any:
    total = splat(0)
    for tap in range(4):
        row = min(max(top + tap, 0), len(image) - 1)
        for byte in range(12):
            sums[256 + byte] = image[row, min(max(left + byte // 3, 0), image.shape[1] - 1), byte % 3]
        total = total + load(sums, 256) * splat(weights[taps + np.uint64(3 * tap)])
    return total
