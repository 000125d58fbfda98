"""One antialiased resample from a rectangle in floats, with Pillow's filters and a repeated edge.

With V and H the matrices of vertical and horizontal weights, each channel becomes ``round(V @ image @ H.T)``.
Sixteen output rows are made at a time: the vertical pass runs along the source's bytes, then the block is
transposed so that the horizontal pass has one of the rows in each lane.
"""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.view_map import ViewMap
from dali_mm.graph.kernels.simd import LANES, load, multiply_add, splat, store, transpose

Bytes = NDArray[np.uint8]
Weights = NDArray[np.float32]
Starts = NDArray[np.int64]

_RUN = 4 * LANES
"""Bytes that the vertical pass takes at once: four sums hide the latency of a multiply-add."""


def resample(image: Bytes, view: ViewMap, filter_: str) -> Bytes:
    """From contiguous [h, w, 3] to planar [3, H, W], turned as the view says."""
    (height, width, _), lanczos = image.shape, filter_ == "lanczos"
    if 3 * width < _RUN:
        image = np.pad(image, ((0, 0), (0, _RUN // 3 + 1 - width), (0, 0)))
    tops, vertical = _taps(float(view.top), float(view.bottom), view.size.height, height, lanczos)
    lefts, horizontal = _taps(float(view.left), float(view.right), view.size.width, width, lanczos)
    planes = np.empty((3, view.size.height, view.size.width), np.uint8)
    _resample(image, tops, vertical, lefts, horizontal, planes)
    return np.ascontiguousarray(np.rot90(planes, view.turn, axes=(1, 2))) if view.turn else planes


@numba.njit(inline="always", error_model="numpy")
def _filter(x: float, lanczos: bool) -> float:
    x = abs(x)
    if lanczos:
        if x < 1e-6 or x >= 3:
            return 1.0 if x < 3 else 0.0
        third = math.sin(math.pi * x / 3)  # sin(3a) follows from sin(a), which saves one call.
        return 3 * third * third * (3 - 4 * third * third) / (math.pi * x) ** 2
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return ((2.5 - 0.5 * x) * x - 4) * x + 2 if x < 2 else 0.0


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _taps(start: float, end: float, count: int, length: int, lanczos: bool) -> tuple[Starts, Weights]:
    """Each output pixel's first source pixel and weights. All of them lie inside the source."""
    step = (end - start) / count
    stretch = max(step, 1.0)
    support = (3 if lanczos else 2) * stretch
    reach = math.ceil(2 * support)
    taps = min(reach, length)
    firsts, weights = np.empty(count, np.int64), np.zeros((count, taps), np.float32)
    for out in range(count):
        centre = start + (out + 0.5) * step - 0.5
        lowest = math.floor(centre - support) + 1
        firsts[out] = first = max(0, min(lowest, length - taps))
        total = 0.0
        for pixel in range(lowest, lowest + reach):
            weight = _filter((pixel - centre) / stretch, lanczos)
            weights[out, max(0, min(pixel, length - 1)) - first] += weight
            total += weight
        for tap in range(taps):
            weights[out, tap] /= total
    return firsts, weights


@numba.njit(inline="always")
def _aligned(count: int) -> Weights:
    """Zeros that start on a cache line."""
    spare = np.zeros(count + LANES, np.float32)
    return spare[(-np.int64(spare.ctypes.data) & 63) // 4 :]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _resample(
    image: Bytes, tops: Starts, vertical: Weights, lefts: Starts, horizontal: Weights, planes: Bytes
) -> None:
    pitch = 3 * image.shape[1]
    _, height, width = planes.shape
    first, end = 3 * lefts[0], 3 * (lefts[width - 1] + horizontal.shape[1])
    first = min(first, pitch - _RUN)
    span, padded = max(end - first, _RUN), (width + LANES - 1) // LANES * LANES
    strip, tile = _aligned(LANES * _RUN), _aligned(LANES * LANES)
    columns, narrowed = _aligned(span * LANES), _aligned(3 * padded * LANES)
    last_tile = np.empty(LANES, np.uint8)

    for block in range(0, height, LANES):
        rows = min(LANES, height - block)
        for run in range(0, span, _RUN):
            run = min(run, span - _RUN)  # The last run overlaps the one before, to stay inside the row.
            for row in range(rows):
                a = b = c = d = splat(0)
                at = tops[block + row] * pitch + first + run
                for tap in range(vertical.shape[1]):
                    weight = splat(vertical[np.uint64(block + row), np.uint64(tap)])
                    a = multiply_add(load(image, at), weight, a)
                    b = multiply_add(load(image, at + LANES), weight, b)
                    c = multiply_add(load(image, at + 2 * LANES), weight, c)
                    d = multiply_add(load(image, at + 3 * LANES), weight, d)
                    at += pitch
                store(strip, row * _RUN, a)
                store(strip, row * _RUN + LANES, b)
                store(strip, row * _RUN + 2 * LANES, c)
                store(strip, row * _RUN + 3 * LANES, d)
            for part in range(0, _RUN, LANES):
                transpose(strip, part, _RUN, columns, (run + part) * LANES)

        for x in range(width):
            red = green = blue = splat(0)
            at = (3 * lefts[x] - first) * LANES
            for tap in range(horizontal.shape[1]):
                weight = splat(horizontal[x, tap])
                red = multiply_add(load(columns, at), weight, red)
                green = multiply_add(load(columns, at + LANES), weight, green)
                blue = multiply_add(load(columns, at + 2 * LANES), weight, blue)
                at += 3 * LANES
            store(narrowed, x * LANES, red)
            store(narrowed, (padded + x) * LANES, green)
            store(narrowed, (2 * padded + x) * LANES, blue)

        for channel in range(3):
            for x in range(0, width, LANES):
                transpose(narrowed, (channel * padded + x) * LANES, LANES, tile, 0)
                for row in range(rows):
                    values = load(tile, row * LANES)
                    if x + LANES <= width:
                        store(planes, (channel * height + block + row) * width + x, values)
                    else:
                        store(last_tile, 0, values)
                        for lane in range(width - x):
                            planes[channel, block + row, x + lane] = last_tile[lane]
