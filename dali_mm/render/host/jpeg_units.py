"""Computes the pixels of a JPEG's units at some eighths of their size, from their low frequencies.

A unit is the blocks of all channels that cover one place. Sixteen units of a row are computed together, one
in each SIMD lane.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.render.host.jpeg_codes import BLOCK, Bytes, Shorts
from dali_mm.render.host.simd import LANES, greater, lesser, load, splat, store, transpose
from dali_mm.util.compiled import inner_part

Floats = NDArray[np.float32]
Layout = tuple[int, int, int]
"""The number of channels, and of a unit's blocks of brightness across and down."""

ZIGZAG = np.argsort(sorted(range(64), key=lambda n: (n // 8 + n % 8, divmod(n, 8)[(n // 8 + n % 8 + 1) % 2])))
"""The index in the file of the coefficient at each place of a block."""
PLANES = 4 * 16 * 16 * LANES
"""The size of the flat planes [channel, y, x, LANES]. The fourth holds what is half done."""
_HALF_DONE, _ROW = 3 * 256, 3 * 256 + 128


def _cosines() -> Floats:
    """Returns the weights [subsampling - 1, eighths, pixel, frequency] of the first half of the pixels."""
    spread, eighths, pixel, frequency = np.ogrid[1:3, :9, :8, :8]
    weights = np.cos(np.pi * (pixel + 0.5) * frequency / np.maximum(1, spread * eighths))
    weights[1] *= np.cos(np.pi * frequency[0] / 32) ** 3  # libjpeg enlarges colour with a triangular filter.
    return np.asarray(weights / np.where(frequency, 2, 8**0.5), np.float32)


_COSINES = _cosines()


@inner_part
def transform(blocks: Shorts, steps: Bytes, layout: Layout, eighths: int, planes: Floats) -> None:
    """Fills the planes with the brightness and the colour of the units."""
    _, across, down = layout
    for block in range(len(blocks) // BLOCK):
        channel = max(0, block - across * down + 1)
        wide, high = (across, down) if channel else (1, 1)
        first = 256 * channel if channel else eighths * (16 * (block // across) + block % across)
        for v in range(min(high * eighths, 8)):
            for u in range(min(wide * eighths, 8)):
                index = ZIGZAG[np.uint64(8 * v + u)]
                step = splat(steps[np.uint64(64 * channel + index)])
                store(planes, (_ROW + u) * LANES, load(blocks, block * BLOCK + index * LANES) * step)
            _pass(planes, _ROW, _HALF_DONE + 16 * v, 1, wide, eighths)
        for x in range(wide * eighths):
            _pass(planes, _HALF_DONE + x, first + x, 16, high, eighths)


@inner_part
def _pass(planes: Floats, source: int, target: int, stride: int, spread: int, eighths: int) -> None:
    """Computes a line of pixels from as many frequencies. Mirrored pixels differ in the sign of odd ones."""
    count = spread * eighths
    for pixel in range((count + 1) >> 1):
        even = odd = splat(0)
        place = np.uint64(spread - 1), np.uint64(eighths), np.uint64(pixel)
        for frequency in range(8):
            if frequency < count:
                value = load(planes, (source + frequency * stride) * LANES)
                value = value * splat(_COSINES[place[0], place[1], place[2], frequency])
                even, odd = (even, odd + value) if frequency % 2 else (even + value, odd)
        store(planes, (target + pixel * stride) * LANES, even + odd)
        store(planes, (target + (count - 1 - pixel) * stride) * LANES, even - odd)


@inner_part
def convert_line(planes: Floats, channels: int, y: int, width: int, line: Bytes) -> None:
    """Fills the flat ``line`` [x, channel, LANES] with a line of the units in RGB or grey."""
    for x in range(width):
        at = (16 * y + x) * LANES
        grey = _level(planes, at) + splat(128)
        if channels == 1:
            store(line, x * LANES, grey)
            continue
        blue, red = _level(planes, at + 256 * LANES), _level(planes, at + 512 * LANES)
        store(line, 3 * x * LANES, grey + red * splat(1.402))
        store(line, (3 * x + 1) * LANES, grey - blue * splat(0.344136) - red * splat(0.714136))
        store(line, (3 * x + 2) * LANES, grey + blue * splat(1.772))


@inner_part
def _level(planes: Floats, at: int) -> Any:
    """Returns a channel's values, which libjpeg limits to 8 bits before it converts them."""
    return lesser(greater(load(planes, at), splat(-128)), splat(127))


@inner_part
def write_line(line: Bytes, length: int, out: Bytes, at: int) -> None:
    """Writes ``length`` bytes of each unit in turn from ``at`` on, and up to 15 spare ones after them."""
    # A unit's last part runs over into the next unit, so the parts are written from the last to the first.
    for part in range((length - 1) // LANES * LANES, -1, -LANES):
        transpose(line, part * LANES, LANES, out, at + part, length)
