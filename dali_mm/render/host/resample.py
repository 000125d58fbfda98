"""Crops and resizes an image in one antialiased resample, with Pillow's filters.

The region's edges are floats, and the source's edge pixels repeat outside it. With V and H the matrices of
vertical and horizontal weights, each channel becomes ``round(V @ image @ H.T)``. Sixteen output rows are
computed at a time: the vertical pass runs along the source's bytes, and then the block is transposed so that
the horizontal pass has one row in each SIMD lane.
"""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.render.host.simd import LANES, load, prefetch, splat, store, transpose
from dali_mm.util.compiled import inlined_part, is_uncompiled, kernel, kernel_part, read_only, zeros

Bytes = NDArray[np.uint8]
Weights = NDArray[np.float32]
Starts = NDArray[np.int64]
Axis = tuple[float, float, int, int, int]
"""One axis of a resample: the region's start and end, the output's length and the source's, and the number of
the filter's lobes."""

LOBES = {"linear": 1, "cubic": 2, "lanczos": 3}
_RUN = 4 * LANES
"""The number of bytes that the vertical pass takes at once. Four sums hide the latency of a multiply-add."""


def resampled(image: Bytes, view: ViewMap, filter_: str) -> Bytes:
    """Returns a view of an RGB or grey image [h, w, 3 or 1] as [3, H, W], turned and mirrored as it says."""
    height, width, channels = image.shape
    is_rgb = channels == 3 and image.dtype == np.uint8 and image.flags.c_contiguous
    if is_rgb and view == ViewMap.whole(view.size, Size(width, height)):
        planes = np.empty((3, height, width), np.uint8)
        _split(read_only(image).ravel(), *planes.reshape(3, -1))
        return planes
    if channels not in (1, 3) or image.dtype != np.uint8 or not image.flags.c_contiguous:
        raise ValueError(f"expected contiguous RGB or grey pixels, but got an array of shape {image.shape}")
    rows = float(view.top), float(view.bottom), view.size.height, height, LOBES[filter_]
    columns = float(view.left), float(view.right), view.size.width, width, LOBES[filter_]
    image = np.pad(image, ((0, 0), (0, _RUN), (0, 0))) if channels * width < _RUN else image
    planes = np.empty((3, *view.size[::-1]), np.uint8)
    _resample(read_only(image), rows, columns, planes)
    if channels == 1:
        planes[1:] = planes[0]
    return turned(planes, view)


def is_resize_uncompiled() -> bool:
    """Returns whether the first resize will have to compile its kernel."""
    return is_uncompiled(_resample)


def turned(planes: Bytes, view: ViewMap) -> Bytes:
    """Returns ``planes`` [3, H, W], turned and mirrored as the view says."""
    planes = np.rot90(planes, view.turn, axes=(1, 2)) if view.turn else planes
    return np.ascontiguousarray(planes[..., ::-1] if view.is_mirrored else planes)


def resized(planes: Bytes, size: Size, filter_: str) -> Bytes:
    """Returns the whole of ``planes`` [3, H, W], resized to ``size``."""
    return resampled(
        interleaved(planes), ViewMap.whole(Size(planes.shape[2], planes.shape[1]), size), filter_
    )


def interleaved(planes: Bytes) -> Bytes:
    """Returns ``planes`` [3, H, W] as pixels [H, W, 3]."""
    return np.asarray(cv2.merge(list(planes)))


@kernel
def _split(pixels: Bytes, red: Bytes, green: Bytes, blue: Bytes) -> None:
    """OpenCV writes past the caches, so that the next kernel would have to fetch the planes again."""
    for index in range(len(red)):
        at = np.uint64(3 * index)
        red[index], green[index], blue[index] = (
            pixels[at],
            pixels[at + np.uint64(1)],
            pixels[at + np.uint64(2)],
        )


@kernel_part
def _lanczos(x: float, sine: float) -> float:
    """Returns the Lanczos-3 weight at distance ``x``. ``sine`` is sin(pi x / 3), which gives sin(pi x)."""
    if x < 1e-5 or x >= 3:
        return 1.0 if x < 3 else 0.0
    return 3 * sine * sine * (3 - 4 * sine * sine) / (math.pi * x) ** 2


@kernel_part
def _cubic(x: float) -> float:
    if x < 1:
        return (1.5 * x - 2.5) * x * x + 1
    return ((2.5 - 0.5 * x) * x - 4) * x + 2 if x < 2 else 0.0


@kernel_part
def _taps(
    start: float, end: float, out_length: int, source_length: int, lobes: int
) -> tuple[Starts, Weights]:
    """Returns each output pixel's first source pixel and its weights. No tap lies outside the source."""
    step = (end - start) / out_length
    stretch = max(step, 1.0)
    support, angle = lobes * stretch, math.pi / 3 / stretch
    reach = math.ceil(2 * support - 1e-6)
    taps = min(reach, source_length)
    firsts, weights = (
        zeros(out_length, np.int64),
        zeros(out_length * taps, np.float32).reshape(out_length, taps),
    )
    for out in range(out_length):
        centre = start + step * (out + 0.5) - 0.5
        lowest = math.floor(centre - support) + 1
        firsts[out] = first = max(0, min(lowest, source_length - taps))
        # The sines are evenly spaced, so a recurrence gives each from the previous two.
        previous_sine = sine = twice_cosine = total = 0.0
        if lobes == 3:
            previous_sine, sine = math.sin(angle * (lowest - 1 - centre)), math.sin(angle * (lowest - centre))
            twice_cosine = 2 * math.cos(angle)
        for pixel in range(lowest, lowest + reach):
            x = abs(pixel - centre) / stretch
            if lobes == 3:
                weight = _lanczos(x, sine)
            elif lobes == 2:
                weight = _cubic(x)
            else:
                weight = max(0.0, 1 - x)
            weights[out, max(0, min(pixel, source_length - 1)) - first] += weight
            total += weight
            previous_sine, sine = sine, twice_cosine * sine - previous_sine
        for tap in range(taps):
            weights[out, tap] *= 1 / total
    return firsts, weights


@kernel
def _resample(image: Bytes, vertical_axis: Axis, horizontal_axis: Axis, planes: Bytes) -> None:
    """Fills ``planes`` [3, H, W] from ``image``. A grey image fills only the first plane.

    The two passes take turns along each block of rows, so that what they share stays in the fastest cache.
    """
    (tops, vertical), (lefts, horizontal) = _taps(*vertical_axis), _taps(*horizontal_axis)
    (_, height, width), channels = planes.shape, image.shape[2]
    for x in range(width):
        lefts[x] *= channels  # From here on, columns count bytes of the image.
    pitch, reach = channels * image.shape[1], channels * horizontal.shape[1]
    block_rows = 0
    for block in range(0, height, LANES):
        block_rows = max(block_rows, tops[min(block + LANES, height) - 1] + vertical.shape[1] - tops[block])
    source_rows, strip = zeros(block_rows * _RUN, np.float32), zeros(LANES * _RUN, np.float32)
    capacity = 2 * reach + 3 * _RUN
    columns = zeros(capacity * LANES, np.float32)
    finished = zeros(channels * (width + LANES) * LANES, np.uint8).reshape(channels, width + LANES, LANES)

    for block in range(0, height, LANES):
        rows = min(LANES, height - block)
        x = 0
        first = end = min(lefts[0], pitch - _RUN)  # ``columns`` holds the source's columns between these.
        while x < width:
            run = min(end, pitch - _RUN)  # The last run overlaps the one before, to stay inside the row.
            if run + _RUN - first > capacity:
                kept = min(lefts[x], run)
                for column in range(kept, end):
                    store(columns, (column - kept) * LANES, load(columns, (column - first) * LANES))
                first = kept
            _vertical_pass(image, run, tops, vertical, block, rows, source_rows, strip)
            for part in range(0, _RUN, LANES):
                transpose(strip, part, _RUN, columns, (run + part - first) * LANES, LANES)
            end = run + _RUN
            while x < width and lefts[np.uint64(x)] + reach <= end:
                _horizontal_pass(columns, lefts[np.uint64(x)] - first, horizontal, x, finished)
                x += 1
        _write_block(finished, block, rows, planes)


@inlined_part
def _vertical_pass(
    image: Bytes,
    run: int,
    tops: Starts,
    weights: Weights,
    block: int,
    rows: int,
    source_rows: Weights,
    strip: Weights,
) -> None:
    """Fills ``strip`` with ``rows`` output rows from ``block`` on, for the bytes from ``run`` on."""
    pitch, taps, first_row = image.shape[2] * image.shape[1], weights.shape[1], tops[np.uint64(block)]
    for row in range(tops[np.uint64(block + rows - 1)] + taps - first_row):
        offset = (first_row + row) * pitch + run
        # More rows are read at once than the hardware prefetcher can track.
        prefetch(image, offset + 2 * _RUN)
        for part in range(0, _RUN, LANES):
            store(source_rows, row * _RUN + part, load(image, offset + part))
    for row in range(rows):
        sum0 = sum1 = sum2 = sum3 = splat(0)
        offset = (tops[np.uint64(block + row)] - first_row) * _RUN
        for tap in range(taps):
            weight = splat(weights[np.uint64(block + row), np.uint64(tap)])
            sum0 = sum0 + load(source_rows, offset) * weight
            sum1 = sum1 + load(source_rows, offset + LANES) * weight
            sum2 = sum2 + load(source_rows, offset + 2 * LANES) * weight
            sum3 = sum3 + load(source_rows, offset + 3 * LANES) * weight
            offset += _RUN
        store(strip, row * _RUN, sum0)
        store(strip, row * _RUN + LANES, sum1)
        store(strip, row * _RUN + 2 * LANES, sum2)
        store(strip, row * _RUN + 3 * LANES, sum3)


@inlined_part
def _horizontal_pass(columns: Weights, first: int, weights: Weights, x: int, finished: Bytes) -> None:
    """Computes column ``x`` of ``finished`` [channels, columns, rows] from ``columns[first:]``."""
    red = green = blue = splat(0)
    offset = first * LANES
    if len(finished) == 1:
        for tap in range(weights.shape[1]):
            red = red + load(columns, offset + tap * LANES) * splat(weights[np.uint64(x), np.uint64(tap)])
        store(finished, x * LANES, red)
        return
    for tap in range(weights.shape[1]):
        weight = splat(weights[np.uint64(x), np.uint64(tap)])
        red = red + load(columns, offset) * weight
        green = green + load(columns, offset + LANES) * weight
        blue = blue + load(columns, offset + 2 * LANES) * weight
        offset += 3 * LANES
    store(finished, x * LANES, red)
    store(finished, (finished.shape[1] + x) * LANES, green)
    store(finished, (2 * finished.shape[1] + x) * LANES, blue)


@kernel_part
def _write_block(finished: Bytes, block: int, rows: int, planes: Bytes) -> None:
    """Transposes ``finished`` [channels, columns, rows] into ``rows`` rows of ``planes`` from ``block``."""
    _, height, width = planes.shape
    tile = zeros(LANES * LANES, np.uint8)
    for channel in range(len(finished)):
        for x in range(0, width, LANES):
            start = (channel * finished.shape[1] + x) * LANES
            if rows == LANES and x + LANES <= width:
                transpose(finished, start, LANES, planes, (channel * height + block) * width + x, width)
                continue
            transpose(finished, start, LANES, tile, 0, LANES)
            for row in range(rows):
                for column in range(min(LANES, width - x)):
                    planes[channel, block + row, x + column] = tile[row * LANES + column]
