"""PNG's chunk structure, and a decoder for 16-bit grey that is five times as fast as Pillow's."""

import struct

import deflate
import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.media.png_filters import unfilter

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
        if deflate.crc32(view[at + 4 : end]) != int.from_bytes(view[end : end + 4], "big"):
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
    if len(filtered) != expected or not unfilter(np.frombuffer(filtered, np.uint8), values):
        raise DataError(f"{name}: the PNG's pixel data is damaged", Reason.BAD_FILE)
    return values
