"""Undoes the row filters of a 16-bit grey or 8-bit colour PNG, in bands of sixteen rows.

Each byte is its stored value plus a prediction from the bytes to its left, above it and above left. No two
pixels of a row or a column can therefore be computed together, but all pixels of a diagonal can. Each row of
a band is shifted one pixel further right than the row above, which turns the diagonals into columns. A
transposition then turns those columns into SIMD vectors.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from dali_mm.util.compiled import kernel, kernel_part, zeros

_BAND = 16

_INT = ir.IntType(32)


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _pixels(array_type).as_pointer())


def _pixels(array_type: Any) -> Any:
    """Returns the type of a vector that holds one element of the array for each row of a band."""
    return ir.VectorType(ir.IntType(array_type.dtype.bitwidth), _BAND)


def _as_bytes(builder: Any, pixels: Any) -> Any:
    return builder.bitcast(pixels, ir.VectorType(ir.IntType(8), _BAND * pixels.type.element.width // 8))


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    low = [lane // 2 + _BAND * (lane % 2) for lane in range(_BAND)]
    for _ in range(4):  # Interleaving the two halves log2(16) times is a transposition.
        pairs = zip(rows[: _BAND // 2], rows[_BAND // 2 :], strict=True)
        rows = [
            _shuffle(builder, *pair, [lane + shift for lane in low])
            for pair in pairs
            for shift in (0, _BAND // 2)
        ]
    return rows


def _prediction(builder: Any, *pixels: Any) -> Any:
    """Emits the prediction of each byte by its row's filter type: none, left, above, their mean, or Paeth.

    ``pixels`` is four vectors: the filter types, and the pixels to the left, above and above left.
    """
    narrow = [_as_bytes(builder, vector) for vector in pixels]
    wide = ir.VectorType(ir.IntType(16), narrow[0].type.count)
    filter_type, left, above, corner = (builder.zext(vector, wide) for vector in narrow)

    def constant(value: int) -> Any:
        return ir.Constant(wide, [value] * wide.count)

    def where_at_least(first: Any, second: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.icmp_signed("<", first, second), otherwise, then)

    low, high = where_at_least(left, above, above, left), where_at_least(left, above, left, above)
    left_plus_above = builder.add(left, above)
    # The Paeth predictor is whichever of left, above and corner is nearest to left + above - corner.
    threshold = builder.sub(builder.mul(corner, constant(3)), left_plus_above)
    paeth = where_at_least(low, threshold, high, where_at_least(threshold, high, low, corner))
    predicted = constant(0)
    for number, value in enumerate((left, above, builder.lshr(left_plus_above, constant(1)), paeth), 1):
        predicted = builder.select(builder.icmp_signed("==", filter_type, constant(number)), value, predicted)
    return builder.trunc(predicted, narrow[0].type)


@intrinsic
def _unfilter_square(typing: Any, band: Any, pitch: Any, column: Any, state: Any) -> Any:
    """Unfilters sixteen columns of rows 1 to 16 of ``band`` in place. Row 0 is the finished row above them.

    ``band`` is indexed as a flat array of pixels. ``state`` holds three vectors: the rows' filter types, the
    previous column, and the pixels above that column.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        index_type = args[1].type
        starts = (builder.add(args[2], builder.mul(args[1], index_type(row))) for row in range(_BAND + 1))
        row_pointers = [_pointer(context, builder, band, args[0], start) for start in starts]
        state_pointers = [
            _pointer(context, builder, state, args[3], index_type(_BAND * index)) for index in range(3)
        ]
        top, *rows = (builder.load(pointer, align=2) for pointer in row_pointers)
        filter_types, left, corner = (builder.load(pointer, align=2) for pointer in state_pointers)
        columns = []
        for index, stored in enumerate(_transposed(builder, rows)):
            above = _shuffle(builder, left, top, [_BAND + index, *range(_BAND - 1)])
            total = builder.add(
                _as_bytes(builder, stored), _prediction(builder, filter_types, left, above, corner)
            )
            left, corner = builder.bitcast(total, _pixels(band)), above
            columns.append(left)
        for value, pointer in zip(
            [*_transposed(builder, columns), left, corner], row_pointers[1:] + state_pointers[1:], strict=True
        ):
            builder.store(value, pointer, align=2)
        return context.get_dummy_value()

    return types.void(band, types.intp, types.intp, state), emit


@kernel
def unfilter(filtered: NDArray[np.uint8], values: NDArray[np.uint16]) -> bool:
    """Fills ``values`` [H, W] from a PNG's decompressed rows, and returns False if a filter type is unknown.

    Bounds are not checked, so ``filtered`` must hold every row: one byte for its filter type, and two bytes
    for each pixel.
    """
    height, width = values.shape
    pitch = (width + 2 * _BAND - 1) // _BAND * _BAND
    band, state = zeros((_BAND + 1) * pitch, np.uint16).reshape(_BAND + 1, pitch), zeros(3 * _BAND, np.uint16)
    for top in range(0, height, _BAND):
        rows = min(_BAND, height - top)
        state[:] = 0
        for row in range(rows):
            line = filtered[(top + row) * (1 + 2 * width) :]
            if line[0] > 4:
                return False
            state[row] = line[0] * 0x101  # Both bytes of a pixel get the row's filter type.
            shifted_row = band[row + 1, row:].view(np.uint8)
            for offset in range(2 * width):
                shifted_row[offset] = line[np.uint64(offset + 1)]
        for column in range(0, pitch, _BAND):
            _unfilter_square(band, pitch, column, state)
        for row in range(rows):
            finished, out = band[row + 1, row:], values[top + row]
            for x in range(width):
                out[x] = finished[x] >> 8 | finished[x] << 8  # PNG has the high byte first.
        last_row = band[rows, rows - 1 :]
        for x in range(width):
            band[0, x] = last_row[x]
    return True


@kernel
def unfilter_colour(filtered: NDArray[np.uint8], channels: int, rgb: NDArray[np.uint8]) -> bool:
    """Fills ``rgb`` [H, W, 3] as ``unfilter`` does, from RGB rows or from RGBA rows, which go onto white.

    In the band every pixel has four bytes, of which the last is unused without alpha.
    """
    height, width, _ = rgb.shape
    pitch = (width + 2 * _BAND - 1) // _BAND * _BAND
    band, state = zeros((_BAND + 1) * pitch, np.uint32).reshape(_BAND + 1, pitch), zeros(3 * _BAND, np.uint32)
    for top in range(0, height, _BAND):
        rows = min(_BAND, height - top)
        state[:] = 0
        for row in range(rows):
            line = filtered[(top + row) * (1 + channels * width) :]
            if line[0] > 4:
                return False
            state[row] = line[0] * 0x1010101
            _load_row(line[1:], channels, band[row + 1, row : row + width])
        for column in range(0, pitch, _BAND):
            _unfilter_square(band, pitch, column, state)
        for row in range(rows):
            _store_row(band[row + 1, row : row + width], channels, rgb[top + row].reshape(-1))
        last_row = band[rows, rows - 1 :]
        for x in range(width):
            band[0, x] = last_row[x]
    return True


@kernel_part
def _load_row(line: NDArray[np.uint8], channels: int, pixels: NDArray[np.uint32]) -> None:
    if channels == 4:
        target = pixels.view(np.uint8)
        for offset in range(len(target)):
            target[offset] = line[offset]
        return
    for x in range(len(pixels)):
        red, green, blue = line[np.uint64(3 * x)], line[np.uint64(3 * x + 1)], line[np.uint64(3 * x + 2)]
        pixels[x] = red | green << 8 | blue << 16


@kernel_part
def _store_row(pixels: NDArray[np.uint32], channels: int, rgb: NDArray[np.uint8]) -> None:
    for x in range(len(pixels)):
        pixel = pixels[x]
        alpha = np.uint16(pixel >> 24 if channels == 4 else 255)
        for channel in range(3):
            # On white, alpha scales the distance from white. The shifts divide by 255, with rounding.
            distance = np.uint16(np.uint16(~pixel >> 8 * channel & 255) * alpha + 128)
            rgb[np.uint64(3 * x + channel)] = 255 - (np.uint16(distance + (distance >> 8)) >> 8)
