"""One antialiased resample from a rectangle in floats, with Pillow's filters and a repeated edge.

With V and H the matrices of vertical and horizontal weights, each channel becomes ``round(V @ image @ H.T)``.
Sixteen output rows are made at a time: the vertical pass runs along the source's bytes, then the block is
transposed so that the horizontal pass has one of the rows in each lane.
"""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.render.host.simd import LANES, aligned, load, prefetch, splat, store, store_first, transpose
from dali_mm.util.compiled import kernel

Bytes = NDArray[np.uint8]
Weights = NDArray[np.float32]
Starts = NDArray[np.int64]
Axis = tuple[float, float, int, int, int]
"""Its start and end in the source, the pixels of the output and of the source, and the filter's lobes."""

_LOBES = {"linear": 1, "cubic": 2, "lanczos": 3}
_RUN = 4 * LANES
"""Bytes that the vertical pass takes at once: four sums hide the latency of a multiply-add."""


class Resampler:
    """A view, and the window of its source that it reads."""

    def __init__(self, source: Size, view: ViewMap, filter_: str) -> None:
        self._view, lobes = view, _LOBES[filter_]
        self._down = float(view.top), float(view.bottom), view.size.height, source.height, lobes
        self._across = float(view.left), float(view.right), view.size.width, source.width, lobes
        (top, bottom), (left, right) = _span(*self._down), _span(*self._across)
        self.start, self.end = (top, left), (bottom, right)

    def __call__(self, window: Bytes, top: int, left: int) -> Bytes:
        """From [h, w, 3], which starts at that row and column, to [3, H, W], turned as the view says."""
        (height, width, channels), view = window.shape, self._view
        is_inside = top <= self.start[0] and left <= self.start[1] and self.end[0] <= top + height
        if not (is_inside and self.end[1] <= left + width and channels == 3 and window.flags.c_contiguous):
            raise ValueError(
                f"expected contiguous pixels from {self.start} to {self.end}, not {window.shape}"
            )
        if 3 * width < _RUN:
            window = np.pad(window, ((0, 0), (0, _RUN), (0, 0)))
        planes = np.empty((3, view.size.height, view.size.width), np.uint8)
        _resample(window, top, left, self._down, self._across, planes)
        planes = np.rot90(planes, view.turn, axes=(1, 2)) if view.turn else planes
        return np.ascontiguousarray(planes[..., ::-1] if view.is_mirrored else planes)


def _span(start: float, end: float, count: int, length: int, lobes: int) -> tuple[int, int]:
    """The source pixels that an axis reads, with one to spare on each side."""
    step = (end - start) / count
    support = lobes * max(step, 1.0)
    taps = min(math.ceil(2 * support), length)
    first, last = math.floor(start + step / 2 - 0.5 - support), math.floor(end - step / 2 - 0.5 - support) + 2
    return max(0, min(first, length - taps)), max(0, min(last, length - taps)) + taps


@numba.njit(inline="always", error_model="numpy")
def _lanczos(x: float, sine: float) -> float:
    """``sine`` is sin(pi x / 3), from which sin(pi x) follows."""
    if x < 1e-5 or x >= 3:
        return 1.0 if x < 3 else 0.0
    return 3 * sine * sine * (3 - 4 * sine * sine) / (math.pi * x) ** 2


@numba.njit(inline="always")
def _cubic(x: float) -> float:
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return ((2.5 - 0.5 * x) * x - 4) * x + 2 if x < 2 else 0.0


@numba.njit(error_model="numpy")
def _taps(start: float, end: float, count: int, length: int, lobes: int) -> tuple[Starts, Weights]:
    """Each output pixel's first source pixel and weights. All of them lie inside the source."""
    step = (end - start) / count
    stretch = max(step, 1.0)
    support, angle = lobes * stretch, math.pi / 3 / stretch
    reach = math.ceil(2 * support)
    taps, advance = min(reach, length), 2 * math.cos(angle)
    firsts, weights = np.empty(count, np.int64), np.zeros((count, taps), np.float32)
    for out in range(count):
        centre = start + (out + 0.5) * step - 0.5
        lowest = math.floor(centre - support) + 1
        firsts[out] = first = max(0, min(lowest, length - taps))
        # Evenly spaced sines follow from the two before them.
        before, sine = math.sin(angle * (lowest - 1 - centre)), math.sin(angle * (lowest - centre))
        total = 0.0
        for pixel in range(lowest, lowest + reach):
            x = abs(pixel - centre) / stretch
            weight = _lanczos(x, sine) if lobes == 3 else _cubic(x) if lobes == 2 else max(0.0, 1 - x)
            weights[out, max(0, min(pixel, length - 1)) - first] += weight
            total += weight
            before, sine = sine, advance * sine - before
        for tap in range(taps):
            weights[out, tap] *= 1 / total
    return firsts, weights


@kernel
def _resample(image: Bytes, top: int, left: int, down: Axis, across: Axis, planes: Bytes) -> None:
    (tops, vertical), (lefts, horizontal) = _taps(*down), _taps(*across)
    pitch = 3 * image.shape[1]
    _, height, width = planes.shape
    padded = (width + LANES - 1) // LANES * LANES
    strip, tile = aligned(LANES * _RUN), aligned(LANES * LANES)
    columns, narrowed = aligned(pitch * LANES), aligned(3 * padded * LANES)

    for block in range(0, height, LANES):
        rows = min(LANES, height - block)
        for run in range(0, pitch, _RUN):
            run = min(run, pitch - _RUN)  # The last run overlaps the one before, to stay inside the row.
            for row in range(rows):
                a = b = c = d = splat(0)
                at = (tops[block + row] - top) * pitch + run
                for tap in range(vertical.shape[1]):
                    weight = splat(vertical[np.uint64(block + row), np.uint64(tap)])
                    a = a + load(image, at) * weight
                    b = b + load(image, at + LANES) * weight
                    c = c + load(image, at + 2 * LANES) * weight
                    d = d + load(image, at + 3 * LANES) * weight
                    prefetch(image, at + 2 * _RUN)  # More rows are open than the processor would follow.
                    at += pitch
                store(strip, row * _RUN, a)
                store(strip, row * _RUN + LANES, b)
                store(strip, row * _RUN + 2 * LANES, c)
                store(strip, row * _RUN + 3 * LANES, d)
            for part in range(0, _RUN, LANES):
                transpose(strip, part, _RUN, columns, (run + part) * LANES)

        for x in range(width):
            red = green = blue = splat(0)
            at = 3 * (lefts[x] - left) * LANES
            for tap in range(horizontal.shape[1]):
                weight = splat(horizontal[x, tap])
                red = red + load(columns, at) * weight
                green = green + load(columns, at + LANES) * weight
                blue = blue + load(columns, at + 2 * LANES) * weight
                at += 3 * LANES
            store(narrowed, x * LANES, red)
            store(narrowed, (padded + x) * LANES, green)
            store(narrowed, (2 * padded + x) * LANES, blue)

        for channel in range(3):
            for x in range(0, width, LANES):
                transpose(narrowed, (channel * padded + x) * LANES, LANES, tile, 0)
                for row in range(rows):
                    values = load(tile, row * LANES)
                    at = (channel * height + block + row) * width + x
                    if x + LANES <= width:
                        store(planes, at, values)
                    else:
                        store_first(planes, at, values, width - x)
