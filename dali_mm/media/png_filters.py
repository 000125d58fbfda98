"""Undoes the row filters of a 16-bit grey PNG, sixteen rows at once.

Each byte is its stored value plus a prediction from the bytes to its left, above it and above left. So no two
pixels of a row or a column can be done together, but all of a diagonal can. Each row of a band is moved one
pixel further right than the last, which makes the diagonals columns, and a transposition makes those vectors.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from dali_mm.util.compiled import kernel

_BAND = 16

_INT = ir.IntType(32)
_PIXELS = ir.VectorType(ir.IntType(16), _BAND)
_BYTES, _WIDE = (ir.VectorType(ir.IntType(bits), 2 * _BAND) for bits in (8, 16))


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _PIXELS.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    low = [lane // 2 + _BAND * (lane % 2) for lane in range(_BAND)]
    for _ in range(4):  # Interleaving the two halves log2(16) times is a transposition.
        pairs = zip(rows[: _BAND // 2], rows[_BAND // 2 :], strict=True)
        rows = [
            _shuffle(builder, *pair, [lane + by for lane in low]) for pair in pairs for by in (0, _BAND // 2)
        ]
    return rows


def _prediction(builder: Any, *pixels: Any) -> Any:
    """Of each byte, by its row's kind of filter: none, left, above, their mean, or Paeth's."""
    kind, left, above, corner = (builder.zext(builder.bitcast(one, _BYTES), _WIDE) for one in pixels)

    def each(value: int) -> Any:
        return ir.Constant(_WIDE, [value] * 2 * _BAND)

    def unless_less(first: Any, second: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.icmp_signed("<", first, second), otherwise, then)

    low, high = unless_less(left, above, above, left), unless_less(left, above, left, above)
    both = builder.add(left, above)
    # Paeth's is whichever of the three is nearest to left + above - corner.
    threshold = builder.sub(builder.mul(corner, each(3)), both)
    paeth = unless_less(low, threshold, high, unless_less(threshold, high, low, corner))
    predicted = each(0)
    for number, value in enumerate((left, above, builder.lshr(both, each(1)), paeth), 1):
        predicted = builder.select(builder.icmp_signed("==", kind, each(number)), value, predicted)
    return builder.trunc(predicted, _BYTES)


@intrinsic
def _unfilter_square(typing: Any, band: Any, pitch: Any, column: Any, state: Any) -> Any:
    """Sixteen columns of rows 1 to 16 of the flat ``band``, in place; row 0 is the finished one above them.

    ``state`` holds three vectors: the kinds, the column before these, and the pixels above that column.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = args[1].type
        starts = (builder.add(args[2], builder.mul(args[1], whole(row))) for row in range(_BAND + 1))
        places = [_pointer(context, builder, band, args[0], start) for start in starts]
        kept = [_pointer(context, builder, state, args[3], whole(_BAND * index)) for index in range(3)]
        top, *rows = (builder.load(place, align=2) for place in places)
        kinds, left, corner = (builder.load(place, align=2) for place in kept)
        done = []
        for index, stored in enumerate(_transposed(builder, rows)):
            above = _shuffle(builder, left, top, [_BAND + index, *range(_BAND - 1)])
            total = builder.add(
                builder.bitcast(stored, _BYTES), _prediction(builder, kinds, left, above, corner)
            )
            left, corner = builder.bitcast(total, _PIXELS), above
            done.append(left)
        for value, place in zip(
            [*_transposed(builder, done), left, corner], places[1:] + kept[1:], strict=True
        ):
            builder.store(value, place, align=2)
        return context.get_dummy_value()

    return types.void(band, types.intp, types.intp, state), emit


@kernel
def unfilter(filtered: NDArray[np.uint8], values: NDArray[np.uint16]) -> bool:
    """Each row must be there: a byte for its kind, and two for each pixel. False for an unknown kind."""
    height, width = values.shape
    pitch = (width + 2 * _BAND - 1) // _BAND * _BAND
    band, state = np.zeros((_BAND + 1, pitch), np.uint16), np.zeros(3 * _BAND, np.uint16)
    for top in range(0, height, _BAND):
        rows = min(_BAND, height - top)
        state[:] = 0
        for row in range(rows):
            line = filtered[(top + row) * (1 + 2 * width) :]
            if line[0] > 4:
                return False
            state[row], moved = line[0] * 0x101, band[row + 1, row:].view(np.uint8)
            for at in range(2 * width):
                moved[at] = line[np.uint64(at + 1)]
        for column in range(0, pitch, _BAND):
            _unfilter_square(band, pitch, column, state)
        for row in range(rows):
            finished, out = band[row + 1, row:], values[top + row]
            for x in range(width):
                out[x] = finished[x] >> 8 | finished[x] << 8  # PNG has the high byte first.
        last = band[rows, rows - 1 :]
        for x in range(width):
            band[0, x] = last[x]
    return True
