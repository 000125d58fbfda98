"""Decodes a JPEG at some eighths of its size, and measures on a sample of its units what that loses."""

import math
from typing import NamedTuple

import numpy as np

from dali_mm.geometry.camera import Size
from dali_mm.media.jpeg_scan import Scan
from dali_mm.render.host import jpeg_codes
from dali_mm.render.host.jpeg_codes import BLOCK, SLACK, Bytes, Integers, Shorts, read_unit, unstuff
from dali_mm.render.host.jpeg_units import PLANES, Floats, Layout, convert_line, transform, write_line
from dali_mm.render.host.simd import LANES, absolute, aligned, copy_bytes, load, splat, store
from dali_mm.util.compiled import inner_part, kernel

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


def reduced_size(size: Size, eighths: int) -> Size:
    """Returns the size of the reduced image, whose last row and column may stand for fewer pixels."""
    return Size(-(-size.width * eighths // 8), -(-size.height * eighths // 8))


def bytes_needed(data: bytes | memoryview, scan: Scan, size: Size, eighths: int) -> int:
    """Returns the size of the buffer that ``decode_reduced`` needs."""
    return math.prod(reduced_size(size, eighths)) * scan.channels + LANES + len(data) + SLACK


def decode_reduced(
    data: bytes | memoryview, scan: Scan, size: Size, eighths: int, tolerance: Tolerance, buffer: Bytes
) -> Bytes | None:
    """Returns the pixels [H, W, 1 or 3] in ``buffer``, or None if they lose too much or the scan is odd."""
    if len(buffer) < bytes_needed(data, scan, size, eighths) or not 0 < eighths <= 8:
        raise ValueError(f"cannot decode {eighths} eighths of {size} into {len(buffer)} bytes")
    width, height = reduced_size(size, eighths)
    unit, count = Size(8 * scan.across, 8 * scan.down), height * width * scan.channels
    columns, rows = -(-size.width // unit.width), -(-size.height // unit.height)
    left, top, right, bottom = tolerance.box
    run = LANES * unit.width
    runs = range(int(max(0, left) // run), math.ceil(min(right, size.width) / run))
    lines = range(int(max(0, top) // unit.height), math.ceil(min(bottom, size.height) / unit.height))
    is_measured = np.zeros((rows, -(-columns // LANES)), bool)
    inside = is_measured[lines.start : lines.stop, runs.start : runs.stop]
    share = max(_LEAST_SHARE, _LEAST_SAMPLES / max(1, inside.size))
    inside[:] = (np.arange(inside.size) * _GOLDEN % 1 < share).reshape(inside.shape)
    interval = scan.interval or columns * rows
    is_done = _decode(
        np.frombuffer(memoryview(data).toreadonly(), np.uint8),
        (scan.start, interval, columns, np.count_nonzero(is_measured), eighths),
        (scan.channels, scan.across, scan.down),
        jpeg_codes.look_up_tables(scan.codes),
        np.frombuffer(scan.steps, np.uint8),
        (is_measured, tolerance.weights, tolerance.limit),
        (
            np.empty(-(-columns * rows // interval), np.int64),
            np.zeros(scan.channels, np.int64),
            np.zeros((scan.across * scan.down + scan.channels - 1) * BLOCK, np.int16),
            np.empty(48 * LANES, np.uint8),
            np.empty((scan.down * eighths, (columns + LANES) * scan.across * eighths * 3 + LANES), np.uint8),
        ),
        buffer[count + LANES :],
        pixels := buffer[:count].reshape(height, width, scan.channels),
    )
    return pixels if is_done else None


@kernel
def _decode(
    data: Bytes,
    numbers: tuple[int, int, int, int, int],
    layout: Layout,
    tables: tuple[Shorts, Integers],
    steps: Bytes,
    measuring: tuple[Bytes, Floats, float],
    scratch: tuple[Integers, Integers, Shorts, Bytes, Bytes],
    codes: Bytes,
    pixels: Bytes,
) -> bool:
    """Fills ``pixels`` and up to 15 bytes after them. Its arrays are made outside, which saves compiling."""
    (start, interval, columns, samples, eighths), (channels, across, down) = numbers, layout
    (is_measured, weights, limit), (ends, means, blocks, line, strip) = measuring, scratch
    if not unstuff(data, start, codes, ends):
        return False
    planes, length, pitch = aligned(PLANES), across * eighths * channels, pixels.shape[1] * channels
    position, done, units, loss, measured = np.int64(0), 0, 0, 0.0, 0
    for row in range(len(is_measured)):
        for column in range(0, columns, LANES):
            lanes = min(LANES, columns - column)
            for lane in range(lanes):
                position, units = read_unit(codes, position, tables, lane, blocks, means), units + 1
                if not 0 <= position <= 8 * ends[done]:
                    return False
                if units == (done + 1) * interval or units == columns * len(is_measured):
                    if position <= 8 * ends[done] - 8:
                        return False
                    position, done = 8 * ends[done], done + 1
                    for channel in range(channels):
                        means[channel] = 0
            if is_measured[row, column // LANES]:
                loss += _loss(blocks, steps, layout, eighths, weights, planes, line, lanes)
                measured += 1
                if (
                    loss > limit * (3 * measured + samples) / 4
                ):  # A picture that starts badly is given up early.
                    return False
            transform(blocks, steps, layout, eighths, planes)
            for y in range(down * eighths):
                convert_line(planes, channels, y, across * eighths, line)
                write_line(line, length, strip, y * strip.shape[1] + column * length)
            for index in range(len(blocks)):
                blocks[np.uint64(index)] = 0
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
