"""Decodes a JPEG at some eighths of its size, and measures on a sample of its units what that loses."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Size
from dali_mm.media.jpeg_scan import Coding
from dali_mm.render.host.buffers import Allocate
from dali_mm.render.host.jpeg_codes import (
    BLOCK,
    SLACK,
    Bytes,
    Integers,
    Shorts,
    look_up_tables,
    read_run,
    unstuffed,
)
from dali_mm.render.host.jpeg_progressive import read_progressive
from dali_mm.render.host.jpeg_units import PLANES, Floats, Layout, convert_line, transform, write_line
from dali_mm.render.host.simd import LANES, absolute, copy_bytes, load, splat, store
from dali_mm.util.compiled import inner_part, kernel, zeros

_LEAST_SAMPLES, _LEAST_SHARE = 32, 1 / 24
"""So many runs of sixteen units are measured, and at least this share of them."""
_GOLDEN = (5**0.5 - 1) / 2
"""Its multiples spread the samples, so that no lines of text fall between them."""
_COLOUR_WEIGHT = 1.5
"""The changes of colour within a unit partly cancel in its mean."""


class Tolerance(NamedTuple):
    """What a reduced image may lose.

    A unit loses the root of the weighted sum of its squared coefficients, plus the change of its mean colour.
    """

    weights: Floats
    """The weights [channel, coefficient], in the order of the file."""
    limit: float
    """The greatest mean loss."""
    box: tuple[float, float, float, float]
    """The left, top, right and bottom of the part of the whole image that counts."""


def decode_reduced(
    data: bytes | memoryview,
    coding: Coding,
    size: Size,
    tolerances: Mapping[int, Tolerance],
    allocate: Allocate,
) -> tuple[Bytes, int] | None:
    """Returns the pixels [H, W, 1 or 3] at the first number of eighths that keeps to its tolerance, and that.

    It returns None if none does, or if a scan is irregular. A last row or column may stand for fewer pixels.
    """
    if not all(0 < eighths <= 8 for eighths in tolerances):
        raise ValueError(f"cannot decode {[*tolerances]} eighths of a picture")
    file, (channels, across, down) = np.frombuffer(memoryview(data).toreadonly(), np.uint8), coding[:3]
    columns, rows = -(-size.width // (8 * across)), -(-size.height // (8 * down))
    runs, run_size = (rows, -(-columns // LANES)), (across * down + channels - 1) * BLOCK
    kept_runs = runs if coding.is_progressive else (1, 1)
    codes_start = 2 * math.prod(kept_runs) * run_size
    pixels_start = codes_start + len(file) + SLACK
    memory = allocate(pixels_start + math.prod(_shape(size, max(tolerances), channels)) + LANES)
    blocks, codes = (
        memory[:codes_start].view(np.int16).reshape(*kept_runs, -1),
        memory[codes_start:pixels_start],
    )
    if coding.is_progressive:
        ends = np.empty(0, np.int64) if read_progressive(file, coding, size, codes, blocks) else None
    else:
        ends = unstuffed(file, coding.scans[0], columns * rows, codes)
    if ends is None:
        return None
    tables, interval = look_up_tables(coding.scans[0].codes), coding.scans[0].interval or columns * rows
    steps, line = np.frombuffer(coding.steps, np.uint8), np.empty(48 * LANES, np.uint8)
    for eighths, tolerance in tolerances.items():
        scan = codes, ends, tables, np.zeros(channels, np.int64), interval
        is_measured = _sample(runs, Size(8 * LANES * across, 8 * down), tolerance)
        measuring = is_measured, np.count_nonzero(is_measured), tolerance.weights, tolerance.limit
        strip = np.empty((down * eighths, (columns + LANES) * across * eighths * channels + LANES), np.uint8)
        pixels = np.ndarray(_shape(size, eighths, channels), np.uint8, memory[pixels_start:])
        if _decode(scan, blocks, steps, (coding[:3], columns, eighths), measuring, (line, strip), pixels):
            return pixels, eighths
    return None


def _shape(size: Size, eighths: int, channels: int) -> tuple[int, int, int]:
    return -(-size.height * eighths // 8), -(-size.width * eighths // 8), channels


def _sample(runs: tuple[int, int], run: Size, tolerance: Tolerance) -> NDArray[np.bool_]:
    """Returns which runs of sixteen units [rows, runs] are measured."""
    left, top, right, bottom = (
        max(0, edge) / side for edge, side in zip(tolerance.box, 2 * run, strict=True)
    )
    is_measured = np.zeros(runs, bool)
    inside = is_measured[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
    share = max(_LEAST_SHARE, _LEAST_SAMPLES / max(1, inside.size))
    inside[:] = (np.arange(inside.size) * _GOLDEN % 1 < share).reshape(inside.shape)
    return is_measured


@kernel
def _decode(
    scan: tuple[Bytes, Integers, tuple[Shorts, Integers], Integers, int],
    stored: Shorts,
    steps: Bytes,
    shape: tuple[Layout, int, int],
    measuring: tuple[NDArray[np.bool_], int, Floats, float],
    scratch: tuple[Bytes, Bytes],
    pixels: Bytes,
) -> bool:
    """Fills ``pixels`` and up to 15 bytes after them. Its arrays are made outside, which saves compiling.

    A sequential ``scan`` is read on the way. Without its intervals, all coefficients are ``stored`` already.
    """
    (codes, ends, tables, means, interval), (layout, columns, eighths) = scan, shape
    (is_measured, samples, weights, limit), (line, strip), (channels, across, down) = (
        measuring,
        scratch,
        layout,
    )
    planes, length, pitch = zeros(PLANES, np.float32), across * eighths * channels, pixels.shape[1] * channels
    position, loss, measured = np.int64(0), 0.0, 0
    for row in range(len(is_measured)):
        for column in range(0, columns, LANES):
            lanes, blocks = (
                min(LANES, columns - column),
                stored[0, 0] if len(ends) else stored[row, column // LANES],
            )
            if len(ends):
                counts = row * columns + column, lanes, interval, len(is_measured) * columns
                position = read_run(codes, ends, tables, counts, position, blocks, means)
                if position < 0:
                    return False
            if is_measured[row, column // LANES]:
                loss += _loss(blocks, steps, layout, eighths, weights, planes, line, lanes)
                measured += 1
                if loss > limit * (3 * measured + samples) / 4:  # A bad start is given up early.
                    return False
            transform(blocks, steps, layout, eighths, planes)
            for y in range(down * eighths):
                convert_line(planes, channels, y, across * eighths, line)
                write_line(line, length, strip, y * strip.shape[1] + column * length)
        for y in range(min(len(strip), len(pixels) - row * len(strip))):
            for x in range(0, pitch, LANES):  # What runs over is overwritten by the next row.
                copy_bytes(strip, y * strip.shape[1] + x, pixels, (row * len(strip) + y) * pitch + x)
    return True


@inner_part
def _loss(
    blocks: Shorts,
    steps: Bytes,
    layout: Layout,
    eighths: int,
    weights: Floats,
    planes: Floats,
    line: Bytes,
    lanes: int,
) -> float:
    """Returns the mean loss of the units. Their colour changes where pixels are cut off at black or white."""
    channels, across, down = layout
    energy = red = green = blue = splat(0)
    for block in range(len(blocks) // BLOCK):
        channel = max(0, block - across * down + 1)
        for index in range(64):
            value = load(blocks, block * BLOCK + index * LANES) * splat(steps[64 * channel + index])
            energy = energy + value * value * splat(weights[channel, index])
    for sign, side in ((1, 8), (-1, eighths)):
        transform(blocks, steps, layout, side, planes)
        share, next_ = splat(sign / (across * down * side * side)), LANES * (channels > 1)
        for y in range(down * side):
            convert_line(planes, channels, y, across * side, line)
            for at in range(0, across * side * channels * LANES, channels * LANES):
                red = red + load(line, at) * share
                green = green + load(line, at + next_) * share
                blue = blue + load(line, at + 2 * next_) * share
    store(planes, 0, energy)
    store(planes, LANES, (absolute(red) + absolute(green) + absolute(blue)) * splat(_COLOUR_WEIGHT / 3))
    total = 0.0
    for lane in range(lanes):
        total += math.sqrt(planes[lane]) + planes[LANES + lane]
    return total / lanes
