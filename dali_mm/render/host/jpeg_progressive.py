"""Reads the coefficients of a progressive JPEG, whose scans each add some frequencies or one more bit.

Each block has a mask of the coefficients that are not zero so far. With it, a scan that refines them passes
over many at once.
"""

import numpy as np

from dali_mm.geometry.camera import Size
from dali_mm.media.jpeg_scan import Coding
from dali_mm.render.host.jpeg_codes import (
    BLOCK,
    Bytes,
    Integers,
    Shorts,
    look_up_tables,
    read_code,
    unstuffed,
)
from dali_mm.render.host.simd import LANES, count_ones, load_word
from dali_mm.util.compiled import inner_part, kernel

Band = tuple[int, int, int, int, int]
"""A scan's first and last coefficient, whether it is a refinement, its shift, and its restart interval."""


def read_progressive(data: Bytes, coding: Coding, size: Size, codes: Bytes, blocks: Shorts) -> bool:
    """Fills ``blocks`` [rows, runs of units, blocks * BLOCK], or returns False if a scan is irregular."""
    luma = coding.across * coding.down
    rows, runs, count = *blocks.shape[:2], luma + coding.channels - 1
    column = np.arange(-(-size.width // (8 * coding.across)))[:, None]
    in_row = (column // LANES * count + np.arange(count)) * BLOCK + column % LANES
    places = np.arange(rows)[:, None, None] * (runs * count * BLOCK) + in_row
    brightness = places[..., :luma].reshape(rows, -1, coding.down, coding.across).swapaxes(1, 2)
    brightness = brightness.reshape(rows * coding.down, -1)[: -(-size.height // 8), : -(-size.width // 8)]
    alone = [
        np.ascontiguousarray(one).reshape(-1, 1) for one in (brightness, *places.transpose(2, 0, 1)[luma:])
    ]
    channel_of = np.maximum(0, np.arange(count) - luma + 1)
    masks = np.zeros(blocks.size // 64, np.int64)
    blocks[:] = 0
    for scan in coding.scans:
        order, tables = alone[scan.channels[0]], np.zeros(1, np.int64)
        if len(scan.channels) > 1:
            is_taken = np.isin(channel_of, scan.channels)
            order = np.ascontiguousarray(places.reshape(-1, count)[:, is_taken])
            tables = np.searchsorted(scan.channels, channel_of[is_taken])
        if (ends := unstuffed(data, scan, len(order), codes)) is None:
            return False
        band = scan.first, scan.last, int(scan.is_refinement), scan.shift, scan.interval or len(order)
        singles, means = look_up_tables(scan.codes)[0], np.zeros(3, np.int64)
        if not _read_scan(codes, ends, singles, band, order, tables, means, blocks.ravel(), masks):
            return False
    return True


@kernel
def _read_scan(
    codes: Bytes,
    ends: Integers,
    singles: Shorts,
    band: Band,
    order: Integers,
    tables: Integers,
    means: Integers,
    blocks: Shorts,
    masks: Integers,
) -> bool:
    """Reads the blocks that start at the places in ``order`` [units, blocks]."""
    first, _, is_refinement, shift, interval = band
    position = ends[0] * 0  # A literal would make Numba compile each part twice.
    for done in range(len(ends)):
        empty = means[0] = means[1] = means[2] = ends[0] * 0  # So many more blocks have nothing new.
        for unit in range(done * interval, min(len(order), (done + 1) * interval)):
            for block in range(len(tables)):
                at = order[np.uint64(unit), np.uint64(block)]
                if first and is_refinement:
                    position, empty = _refine(codes, position, singles, band, empty, blocks, masks, at)
                elif first and empty:
                    empty -= 1
                elif first:
                    position, empty = _begin(codes, position, singles, band, blocks, masks, at)
                elif is_refinement:
                    blocks[np.uint64(at)] |= _bits(codes, position, 1) << shift
                    position += 1
                else:
                    length, _, _, value = read_code(singles, 2 * tables[block], _peek(codes, position))
                    means[tables[block]] += value
                    blocks[np.uint64(at)] = means[tables[block]] << shift
                    position = position + length if length else -1
                if not 0 <= position <= 8 * ends[done]:
                    return False
        if position <= 8 * ends[done] - 8:
            return False
        position = 8 * ends[done]
    return True


@inner_part
def _peek(codes: Bytes, position: int) -> np.uint64:
    """Returns the bits from a position on, of which the first 57 are valid."""
    return np.uint64(load_word(codes, position >> 3) << np.uint64(position & 7))


@inner_part
def _bits(codes: Bytes, position: int, count: int) -> int:
    """Returns the next ``count`` bits, which may be up to 63."""
    word = _peek(codes, position) | np.uint64(codes[np.uint64((position >> 3) + 8)] >> 8 - (position & 7))
    return int(np.int64(word >> np.uint64(1) >> np.uint64(63 - count)))


@inner_part
def _begin(
    codes: Bytes, position: int, singles: Shorts, band: Band, blocks: Shorts, masks: Integers, at: int
) -> tuple[int, int]:
    """Reads a block's first bits. Returns the next position or -1, and the number of empty blocks to come."""
    (index, last, _, shift, _), mask, empty = band, 0, 0
    while index <= last:
        length, zeros, size, value = read_code(singles, 1, _peek(codes, position))
        position, index = position + length, index + zeros
        if length and size == 0 and zeros < 15:
            position, empty = position + zeros, (1 << zeros) + _bits(codes, position, zeros) - 1
            break
        if length == 0 or index > last:
            return -1, 0
        blocks[np.uint64(at + LANES * index)] = value << shift
        mask, index = mask | (size > 0) << index, index + 1
    masks[np.uint64(at // BLOCK * LANES + at % LANES)] |= mask
    return position, empty


@inner_part
def _refine(
    codes: Bytes,
    position: int,
    singles: Shorts,
    band: Band,
    empty: int,
    blocks: Shorts,
    masks: Integers,
    at: int,
) -> tuple[int, int]:
    """Is like ``_begin`` for a later bit. Each code is followed by a bit of each old value that it passes."""
    (first, last, _, shift, _), place = band, np.uint64(at // BLOCK * LANES + at % LANES)
    ahead = -1 << first & ~(-2 << last)
    old, new, corrections = masks[place] & ahead, 0, 0
    while ahead and not empty:
        length, zeros, size, value = read_code(singles, 1, _peek(codes, position))
        position += length
        if length and size == 0 and zeros < 15:
            position, empty = position + zeros, (1 << zeros) + _bits(codes, position, zeros)
            break
        free = ahead & ~old
        for _ in range(zeros):
            free &= free - 1
        if length == 0 or size > 1 or free == 0:
            return -1, 0
        passed = free ^ free - 1
        count, ahead, new = count_ones(old & ahead & passed), ahead & ~passed, new | free & passed & -size
        blocks[np.uint64(at + LANES * (count_ones(passed) - 1))] = value << shift
        corrections, position = corrections << count | _bits(codes, position, count), position + count
    count = count_ones(old & ahead)
    corrections, masks[place] = corrections << count | _bits(codes, position, count), masks[place] | new
    for bit in range(count_ones(old) - 1, -1, -1):
        index = np.uint64(at + LANES * (count_ones(old ^ old - 1) - 1))
        blocks[index] += (blocks[index] >> 15 | 1) * (corrections >> bit & 1) << shift
        old &= old - 1
    return position + count, max(0, empty - 1)
