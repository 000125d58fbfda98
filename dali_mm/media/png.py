"""PNG's chunk structure, and a decoder for 16-bit grey that is three times as fast as Pillow's."""

import struct
import zlib

import deflate
import numba
import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size

SIGNATURE = b"\x89PNG\r\n\x1a\n"
END = b"IEND\xaeB`\x82"


def is_plain_grey16(data: bytes) -> bool:
    """Whether this is a 16-bit grey PNG without interlacing."""
    return data[:16] == SIGNATURE + b"\0\0\0\rIHDR" and data[24:29] == b"\x10\0\0\0\0"


def png_size(data: bytes) -> Size:
    return Size(*struct.unpack_from(">II", data, 16))


def bit_depth(data: bytes) -> int:
    return data[24]


def checked_image_data(name: str, data: bytes) -> list[memoryview]:
    """The compressed pixels, after checking each chunk's CRC and that the file has its end."""
    view, at = memoryview(data), len(SIGNATURE)
    pieces: list[memoryview] = []
    while at + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        end = at + 8 + length
        if end + 4 > len(data):
            break
        if zlib.crc32(view[at + 4 : end]) != int.from_bytes(view[end : end + 4]):
            raise DataError(f"{name}: the PNG chunk at byte {at} fails its CRC", Reason.BAD_FILE)
        if kind == b"IEND":
            return pieces
        if kind == b"IDAT":
            pieces.append(view[at + 8 : end])
        at = end + 4
    raise DataError(f"{name}: the PNG is cut short", Reason.BAD_FILE)


def decode_grey16(name: str, data: bytes) -> NDArray[np.uint16]:
    """Decodes a file for which ``is_plain_grey16`` holds and whose size the caller has checked."""
    width, height = png_size(data)
    expected = height * (1 + 2 * width)
    try:
        filtered = deflate.zlib_decompress(b"".join(checked_image_data(name, data)), expected)
    except deflate.DeflateError:
        filtered = b""
    values = np.empty((height, width), np.uint16)
    if len(filtered) != expected or not _unfilter(np.frombuffer(filtered, np.uint8), values):
        raise DataError(f"{name}: the PNG's pixel data is damaged", Reason.BAD_FILE)
    return values


@numba.njit(inline="always")
def _paeth(left: int, above: int, corner: int) -> int:
    """Whichever of the three is nearest to left + above - corner, in a form without branches."""
    low, high = min(left, above), max(left, above)
    threshold = 3 * corner - left - above
    nearest = low if high <= threshold else corner
    return high if threshold <= low else nearest


@numba.njit(cache=True, nogil=True)
def _unfilter(filtered: NDArray[np.uint8], values: NDArray[np.uint16]) -> bool:
    """Undoes each row's filter, on the high and the low bytes apart. False for an unknown filter."""
    height, width = values.shape
    above = np.zeros(width, np.uint16)
    for y in range(height):
        start = y * (1 + 2 * width)
        kind, line, row = filtered[start], filtered[start + 1 : start + 1 + 2 * width], values[y]
        high = low = corner_high = corner_low = 0
        if kind == 0:
            for x in range(width):
                row[x] = line[2 * x] << 8 | line[2 * x + 1]
        elif kind == 1:
            for x in range(width):
                high, low = (line[2 * x] + high) & 255, (line[2 * x + 1] + low) & 255
                row[x] = high << 8 | low
        elif kind == 2:
            for x in range(width):
                row[x] = (line[2 * x] + (above[x] >> 8)) << 8 | (line[2 * x + 1] + above[x]) & 255
        elif kind == 3:
            for x in range(width):
                high = (line[2 * x] + ((high + (above[x] >> 8)) >> 1)) & 255
                low = (line[2 * x + 1] + ((low + (above[x] & 255)) >> 1)) & 255
                row[x] = high << 8 | low
        elif kind == 4:
            for x in range(width):
                above_high, above_low = numba.int64(above[x] >> 8), numba.int64(above[x] & 255)
                high = (line[2 * x] + _paeth(high, above_high, corner_high)) & 255
                low = (line[2 * x + 1] + _paeth(low, above_low, corner_low)) & 255
                row[x] = high << 8 | low
                corner_high, corner_low = above_high, above_low
        else:
            return False
        above = row
    return True
