"""Resizes an image along a smooth map, such as that of a lens, with the filters of a plain resize.

One pass filters along the image's rows and one along its columns, as Pillow does. Here each pixel has a place
and a filter width of its own, so the weights are computed in the SIMD lanes, one lane for each row. A pass
writes its result transposed, so the same kernel makes both.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Floats, Size
from dali_mm.render.host.resample import LOBES, Bytes
from dali_mm.render.host.simd import (
    LANES,
    absolute,
    greater,
    lesser,
    load,
    splat,
    store,
    transpose,
    where_less,
)
from dali_mm.util.compiled import inlined_part, inner_part, kernel, read_only, zeros

Singles = NDArray[np.float32]


def _lanczos_terms() -> tuple[float, ...]:
    """Returns Lanczos-3 as a polynomial in the squared distance, which is 0 at 3 and off by about 0.001."""
    squares = 4.5 + 4.5 * np.cos(np.linspace(0.01, np.pi, 200))
    weights = np.sinc(np.sqrt(squares)) * np.sinc(np.sqrt(squares) / 3)
    return tuple(np.polymul(np.polyfit(squares, weights / (9 - squares), 6, w=9 - squares), [-1, 9]).tolist())


_LANCZOS = _lanczos_terms()


def warped(image: Bytes, grid: Floats, cell: int, size: Size, filter_: str) -> Bytes:
    """Returns the planes [3, H, W] that an RGB image has along a grid. The image's edges repeat outside it.

    ``grid`` [2, rows, columns] has the x and y in the image, from its corner, of the corners of squares of
    ``cell`` output pixels. It reaches one square past each side, and must not fold back.
    """
    if image.shape[2:] != (3,) or not image.size or not np.isfinite(grid).all():
        raise ValueError(f"cannot take a finite grid from {image.shape} pixels")
    if grid.shape != (2, *(-(-side // cell) + 3 for side in size[::-1])):
        raise ValueError(f"a grid of {grid.shape} does not cover {size} pixels")
    lobes, (xs, ys) = LOBES[filter_], grid
    top = min(max(0, math.floor(ys.min()) - lobes), len(image) - 1)
    rows = image[top : max(top + 1, math.ceil(ys.max()) + lobes)]
    across = _filtered(rows[None], ys.T[1:-1] - top, xs.T[1:-1], cell, size.width, lobes)
    knots = np.broadcast_to((np.arange(xs.shape[1]) - 1.0) * cell, ys[1:-1].shape)
    return _filtered(across[..., None], knots, ys[1:-1] - top, cell, size.height, lobes)


def _filtered(pixels: Bytes, knots: Floats, places: Floats, cell: int, count: int, lobes: int) -> Bytes:
    """Returns [3, count, rows] from ``pixels`` [1, rows, columns, 3] or [3, rows, columns, 1].

    The edge before each ``cell`` output pixels is a line, which is at ``places`` in the rows at ``knots``.
    """
    rows, columns = pixels.shape[1:3]
    if min(rows, columns) < LANES:
        pixels = np.pad(pixels, ((0, 0), (0, LANES), (0, LANES), (0, 0)), "edge")
    out, lines = np.empty((3, count, pixels.shape[1]), np.uint8), np.array([knots, places], np.float32)
    _filter_rows(read_only(np.ascontiguousarray(pixels, np.uint8)), lines, cell, lobes, out)
    return out[..., :rows]


@kernel
def _filter_rows(pixels: Bytes, lines: Singles, cell: int, lobes: int, out: Bytes) -> None:
    (planes, rows, length, step), edges = pixels.shape, lines.shape[1]
    pitch, to_channel = length * step, LANES if planes == 1 else length * LANES
    columns, tile = zeros(3 * length * LANES, np.float32), zeros(LANES * LANES, np.uint8)
    places, passed = zeros(edges * LANES, np.float32), zeros(edges, np.int64)
    for start in range(0, rows, LANES):
        block = min(start, rows - LANES)
        lowest, highest, widest = _place(lines, block, start - block, passed, places)
        reach = lobes * max(widest / cell, 1.0) + 1
        first = step * int(min(max(lowest - reach, 0), length - 1))
        stop = step * int(min(max(highest + reach, 0), length - 1) + 1)
        for plane in range(planes):
            for byte in range(first, stop, LANES):
                run = min(byte, pitch - LANES)
                transpose(pixels, (plane * rows + block) * pitch + run, pitch, tile, 0, LANES)
                for line in range(LANES):
                    store(columns, (plane * pitch + run + line) * LANES, load(tile, line * LANES))
        for edge in range(edges - 1):
            _filter_cell(columns, length, step * LANES, to_channel, places, edge, cell, lobes, out, block)


@inner_part
def _place(
    lines: Singles, block: int, again: int, passed: NDArray[np.int64], places: Singles
) -> tuple[float, float, float]:
    """Fills ``places`` with where each edge crosses a block's rows. Returns their range and widest gap."""
    lowest, highest, widest = np.inf, -np.inf, 0.0
    for edge in range(lines.shape[1]):
        knot = 0 if again else passed[edge]
        for lane in range(LANES):
            row = block + lane + 0.5
            while knot + 2 < lines.shape[2] and lines[0, edge, knot + 1] < row:
                knot += 1
            gap = max(lines[0, edge, knot + 1] - lines[0, edge, knot], 1e-6)
            share, place = min(max((row - lines[0, edge, knot]) / gap, 0.0), 1.0), lines[1, edge, knot]
            place += share * (lines[1, edge, knot + 1] - place) - 0.5
            places[edge * LANES + lane], lowest, highest = place, min(lowest, place), max(highest, place)
            widest = max(widest, place - places[(edge - 1) * LANES + lane] if edge else 0.0)
        passed[edge] = knot
    return lowest, highest, widest


@inner_part
def _filter_cell(
    columns: Singles,
    length: int,
    to_column: int,
    to_channel: int,
    places: Singles,
    edge: int,
    cell: int,
    lobes: int,
    out: Bytes,
    block: int,
) -> None:
    """Writes the output pixels that follow an edge, for the rows of one block."""
    (_, count, rows), at = out.shape, edge * LANES
    low = next_low = np.inf
    high = next_high = -np.inf
    for lane in range(at, at + LANES):
        before, after = places[np.uint64(lane)], places[np.uint64(lane + LANES)]
        support = lobes * max((after - before) / cell, 1.0)
        low, next_low = min(low, before - support), min(next_low, after - support)
        high, next_high = max(high, before + support), max(next_high, after + support)
    start, extent = load(places, at), load(places, at + LANES) - load(places, at)
    step = splat(1) / greater(extent / splat(cell), splat(1))
    for x in range(edge * cell, min(count, edge * cell + cell)):
        share = (x - edge * cell + 0.5) / cell
        first = math.floor(low + share * (next_low - low)) + 1
        distance = (splat(first) - start - extent * splat(share)) * step
        red = green = blue = total = splat(0)
        for column in range(first, math.ceil(high + share * (next_high - high))):
            weight, offset = _weight(distance, lobes), min(max(column, 0), length - 1) * to_column
            red = red + load(columns, offset) * weight
            green = green + load(columns, offset + to_channel) * weight
            blue = blue + load(columns, offset + 2 * to_channel) * weight
            total, distance = total + weight, distance + step
        scale = splat(1) / total
        store(out, x * rows + block, red * scale)
        store(out, (count + x) * rows + block, green * scale)
        store(out, (2 * count + x) * rows + block, blue * scale)


@inlined_part
def _weight(distance: Any, lobes: int) -> Any:
    if lobes == 3:
        square, weight = lesser(distance * distance, splat(9)), splat(_LANCZOS[0])
        for index in range(1, len(_LANCZOS)):
            weight = weight * square + splat(_LANCZOS[index])
        return weight
    x = lesser(absolute(distance), splat(lobes))
    if lobes == 1:
        return splat(1) - x
    inner = (splat(1.5) * x - splat(2.5)) * x * x + splat(1)
    return where_less(x, splat(1), inner, ((splat(2.5) - splat(0.5) * x) * x - splat(4)) * x + splat(2))
