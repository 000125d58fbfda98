"""Reads the coefficients of a JPEG from its Huffman codes.

Reading the codes is nearly all of what libjpeg-turbo spends on a reduced image. This takes about 60% of that
time, because the stuffed bytes are removed beforehand, and one look-up gives two coefficients with their
values. Whatever is irregular ends the reading, and is left for libjpeg-turbo to judge.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dali_mm.media.jpeg_scan import HUFFMAN_BYTES, Scan
from dali_mm.render.host.simd import LANES, copy_bytes, load_word
from dali_mm.util.compiled import inlined_part, inner_part, kernel

Bytes = NDArray[np.uint8]
Shorts = NDArray[np.int16]
Integers = NDArray[np.int64]

BLOCK = 64 * LANES
"""The size of one block of sixteen units, as the flat [coefficient, LANES]."""
SLACK = 4096
"""More bytes than the codes of one unit can have. So the end of the data is checked once for each unit."""

_BITS = 10
"""The number of bits that are looked up at once."""
_LONG = 0xF000
"""Longer codes are the highest. As 16 bits they are at least this, unless a table has over 128 of them."""
_END = 128
"""The step of the code that ends a block."""


def unstuffed(data: Bytes, scan: Scan, units: int, codes: Bytes) -> Integers | None:
    """Copies a scan without its stuffed bytes and markers, and returns where each interval ends in ``codes``.

    It returns None unless the intervals are as many as the units need, and are rightly numbered.
    """
    if len(codes) < len(data) + SLACK:
        raise ValueError(f"{len(codes)} bytes are too few for the codes of a file of {len(data)}")
    ends = np.empty(-(-units // (scan.interval or units)), np.int64)
    return ends if _unstuff(data, scan.start, scan.next_marker, codes, ends) else None


@kernel
def _unstuff(data: Bytes, start: int, next_marker: int, codes: Bytes, ends: Integers) -> bool:
    at, written, interval = start, 0, 0
    while at + 1 < len(data):
        if at + 16 <= len(data):
            copy_bytes(data, at, codes, written)
            if not (_has_ff(load_word(data, at)) | _has_ff(load_word(data, at + 8))):
                at, written = at + 16, written + 16
                continue
        while at + 2 < len(data) and data[np.uint64(at)] != 0xFF:
            codes[np.uint64(written)] = data[np.uint64(at)]
            at, written = at + 1, written + 1
        codes[written], marker = 0xFF, data[at + 1] if data[at] == 0xFF else -1
        at, written = at + 2, written + (marker == 0)
        if marker:
            ends[interval], interval = written, interval + 1
            if marker != (next_marker if interval == len(ends) else 0xD0 + (interval - 1) % 8):
                break
            if interval == len(ends):
                return True
    return False


@inlined_part
def _has_ff(word: np.uint64) -> np.uint64:
    return (~word - np.uint64(0x0101010101010101)) & word & np.uint64(0x8080808080808080)


@lru_cache(8)  # Most files have the tables that the standard suggests.
def look_up_tables(codes: bytes) -> tuple[Shorts, Integers]:
    """Returns the single codes and the pairs of ``Scan.codes``. If a table is bad, there are none.

    A single code is its symbol times 256 plus its length, at the place that ``_index`` gives. A pair has one
    byte each for its length, the steps to its two coefficients and the step past them, and then two values.
    """
    tables = np.frombuffer(codes, np.uint8).reshape(-1, HUFFMAN_BYTES)
    singles = np.zeros((len(tables), (1 << _BITS) + 0x10000 - _LONG), np.int16)
    pairs = np.zeros((len(tables), 1 << _BITS), np.int64)
    if not _fill_tables(tables, singles, pairs):
        singles[:] = pairs[:] = 0
    return singles, pairs


@kernel
def _fill_tables(tables: Bytes, singles: Shorts, pairs: Integers) -> bool:
    for table in range(len(tables) - 1, -1, -1):
        code, at = 0, 16
        for length in range(1, 17):
            for _ in range(tables[table, length - 1]):
                symbol, after = np.int64(tables[table, at]), code + (1 << 16 - length)
                if after > 0xFFFF or (table % 2 == 0 and symbol > 11):
                    return False
                if length <= _BITS or code >= _LONG:
                    for index in range(_index(code), _index(after - 1) + 1):
                        singles[table, index] = symbol << 8 | length
                code, at = after, at + 1
        for entry in range(1 << _BITS):
            bits = np.uint64(entry) << np.uint64(64 - _BITS)
            length, step, value = _read(singles, table, bits)
            if not 0 < length <= _BITS:
                continue
            first = second = 1 if step == _END else step  # The end of a block writes a harmless zero.
            more, on, other = _read(singles, table | 1, bits << np.uint64(length))
            if step != _END and 0 < more <= _BITS - length:
                length, step, second = length + more, step + on, step + (1 if on == _END else on)
            else:
                other = value
            steps = first << 8 | second << 16 | step << 24
            pairs[table, entry] = length | steps | (value & 0xFFFF) << 32 | other << 48
    return True


@inlined_part
def _index(code: int) -> int:
    return code >> 16 - _BITS if code < _LONG else code - _LONG + (1 << _BITS)


@inner_part
def read_code(singles: Shorts, table: int, bits: np.uint64) -> tuple[int, int, int, int]:
    """Returns the length of the coefficient that ``bits`` start with, or 0 if they make no sense.

    The number of zeros before it, the number of its value's bits and its value follow.
    """
    single = singles[np.uint64(table), np.uint64(_index(np.int64(bits >> np.uint64(48))))]
    length, size = single & 255, single >> 8 & 15
    value = np.int64(bits << np.uint64(length) >> np.uint64(1) >> np.uint64(63 - size))
    value -= (1 << size) - 1 & 2 * value - (1 << size) >> 63  # The lower half is negative.
    return length + size, single >> 12 & 15, size, value


@inner_part
def _read(singles: Shorts, table: int, bits: np.uint64) -> tuple[int, int, int]:
    """Returns the length, the step and the value of a coefficient in a sequential scan."""
    length, zeros, size, value = read_code(singles, table, bits)
    return length, _END if table % 2 and size == 0 and zeros < 15 else zeros + 1, value


@inner_part
def read_run(
    codes: Bytes,
    ends: Integers,
    tables: tuple[Shorts, Integers],
    counts: tuple[int, int, int, int],
    position: int,
    blocks: Shorts,
    means: Integers,
) -> int:
    """Reads up to sixteen units of a sequential scan into ``blocks``, and returns the next bit, or -1.

    ``counts`` are the units before them, their own number, the units of an interval and those of the scan.
    """
    before, lanes, interval, total = counts
    for index in range(len(blocks)):
        blocks[np.uint64(index)] = 0
    done = before // interval
    for lane in range(lanes):
        position = _read_unit(codes, position, tables, lane, blocks, means)
        if not 0 <= position <= 8 * ends[done]:
            return -1
        if before + lane + 1 == min(total, (done + 1) * interval):
            if position <= 8 * ends[done] - 8:
                return -1
            position, done = 8 * ends[done], done + 1
            for channel in range(len(means)):
                means[channel] = 0
    return position


@inner_part
def _read_unit(
    codes: Bytes, position: int, tables: tuple[Shorts, Integers], lane: int, blocks: Shorts, means: Integers
) -> int:
    """Reads a unit from a bit on into one lane of the flat ``blocks``, which must hold zeros.

    ``means`` has each channel's last mean. Returns the next bit, or -1 if the codes make no sense.
    """
    (singles, pairs), at, count = tables, (position >> 3) + 7, 56 - (position & 7)
    bits, total = load_word(codes, at - 7) << np.uint64(position & 7), len(blocks) // BLOCK
    for block in range(total):
        channel = max(0, block - total + len(means))
        table, base, last = 2 * channel, BLOCK * block + lane, -1
        while last < 63:
            # Enough bits are always left for the look-up, so it need not wait for the new ones.
            pair = pairs[np.uint64(table), bits >> np.uint64(64 - _BITS)]
            bits |= load_word(codes, at) >> np.uint64(count)
            at, count = at + (63 - count >> 3), count | 56
            length, second = pair & 63, last + (pair >> 16 & 255)
            if length and second < 64:
                blocks[np.uint64(base + LANES * (last + (pair >> 8 & 255)))] = pair >> 32
                blocks[np.uint64(base + LANES * second)] = pair >> 48
                last += pair >> 24 & 255
            else:
                length, step, value = _read(singles, table, bits)
                last += step
                if length == 0 or (last > 63 and step != _END):
                    return -1
                if last < 64:
                    blocks[np.uint64(base + LANES * last)] = value
            bits, count, table = bits << np.uint64(length), count - length, table | 1
        means[channel] += blocks[np.uint64(base)]
        blocks[np.uint64(base)] = means[channel]
    return 8 * at - count
