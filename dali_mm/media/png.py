"""Checks a PNG's chunks, and decodes the usual PNGs of depth and colour faster than Pillow and DALI do."""

import re
import struct
import zlib

import deflate
import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.media.png_filters import unfilter, unfilter_colour

SIGNATURE = b"\x89PNG\r\n\x1a\n"
END = b"IEND\xaeB`\x82"

_HEADER_START = SIGNATURE + b"\0\0\0\rIHDR"
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
"""The chunks that the pixels depend on. All others are metadata."""
_KNOWN_CHUNK = re.compile(b"|".join((*_PIXEL_CHUNKS, b"IEND")))
_INFLATE_STEP_BYTES = 1 << 14


def is_png(data: bytes | memoryview) -> bool:
    """Returns whether the file begins as a PNG does."""
    return bytes(data[: len(SIGNATURE)]) == SIGNATURE


def is_plain_grey16(data: bytes) -> bool:
    """Returns whether the file is a 16-bit grey PNG without interlacing."""
    return data[:16] == _HEADER_START and data[24:29] == b"\x10\0\0\0\0"


def is_plain_colour(data: bytes | memoryview) -> bool:
    """Returns whether the file is an 8-bit RGB or RGBA PNG without interlacing."""
    return bytes(data[:16]) == _HEADER_START and bytes(data[24:29]) in (b"\x08\2\0\0\0", b"\x08\6\0\0\0")


def png_size(data: bytes) -> Size:
    """Returns the size that a PNG's header states."""
    return Size(*struct.unpack_from(">II", data, 16))


def bit_depth(data: bytes) -> int:
    """Returns the number of bits per channel that a PNG's header states."""
    return data[24]


def checked_image_data(name: str, data: bytes) -> list[memoryview]:
    """Returns the compressed pixel data of a PNG, as the contents of its IDAT chunks.

    Raises ``DataError`` if a chunk that the pixels depend on fails its CRC, or if the pixels are cut short.
    """
    return _image_data(_pixel_chunks(name, data))


def cleaned(name: str, data: bytes) -> bytes:
    """Returns the PNG without its metadata. It makes the same checks as ``checked_image_data``."""
    return b"".join([SIGNATURE, *_pixel_chunks(name, data), bytes(4), END])


def exif(data: bytes) -> bytes | None:
    """Returns the contents of the EXIF chunk, if there is one before the pixels."""
    start = data.find(b"eXIf", len(SIGNATURE) + 4, data.find(b"IDAT"))
    if start < 0:
        return None
    return data[start + 4 : start + 4 + _number_at(data, start - 4)]


def _pixel_chunks(name: str, data: bytes) -> list[memoryview]:
    """Returns the whole chunks that the pixels depend on, and passes over damage between them."""
    view, offset = memoryview(data), len(SIGNATURE)
    chunks: list[memoryview] = []
    has_damage = False
    while offset + 12 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        end = offset + 12 + length
        if end <= len(data) and deflate.crc32(view[offset + 4 : end - 4]) == _number_at(data, end - 4):
            if chunk_type == b"IEND":
                break
            if chunk_type in _PIXEL_CHUNKS:
                chunks.append(view[offset:end])
            offset = end
        elif chunk_type in _PIXEL_CHUNKS and end <= len(data):
            raise DataError(f"{name}: the PNG chunk at byte {offset} fails its CRC", Reason.BAD_FILE)
        else:  # The damage may be in the length, so the next chunk is found by its type.
            following = _KNOWN_CHUNK.search(data, offset + 5)
            offset, has_damage = following.start() - 4 if following else len(data), True
    has_end = offset + 12 <= len(data)
    if (has_damage or not has_end) and not _is_whole_stream(_image_data(chunks)):
        cause = "the PNG's pixel data is damaged" if has_end else "the PNG is cut short"
        raise DataError(f"{name}: {cause}", Reason.BAD_FILE)
    return chunks


def _number_at(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "big")


def _image_data(chunks: list[memoryview]) -> list[memoryview]:
    return [chunk[8:-4] for chunk in chunks if bytes(chunk[4:8]) == b"IDAT"]


def _is_whole_stream(pieces: list[memoryview]) -> bool:
    """Returns whether the pieces make a zlib stream that ends with the right checksum."""
    stream, inflater = b"".join(pieces), zlib.decompressobj()
    try:
        for start in range(0, len(stream), _INFLATE_STEP_BYTES):  # Small steps bound the memory.
            inflater.decompress(stream[start : start + _INFLATE_STEP_BYTES])
    except zlib.error:
        return False
    return inflater.eof


def decode_grey16(name: str, data: bytes) -> NDArray[np.uint16]:
    """Returns the values [H, W] of a PNG for which ``is_plain_grey16`` is true.

    The caller must already have checked the image's size.
    """
    width, height = png_size(data)
    filtered, values = _inflated(name, data, 2), np.empty((height, width), np.uint16)
    if filtered is None or not unfilter(filtered, values):
        raise DataError(f"{name}: the PNG's pixel data is damaged", Reason.BAD_FILE)
    return values


def decode_plain_colour(name: str, data: bytes) -> NDArray[np.uint8] | None:
    """Returns the pixels [H, W, 3], on white, of a PNG for which ``is_plain_colour`` is true.

    It returns None for irregular pixel data, which a more lenient decoder may still read. The caller must
    already have checked the image's size.
    """
    (width, height), channels = png_size(data), 3 if data[25] == 2 else 4
    filtered, rgb = _inflated(name, data, channels), np.empty((height, width, 3), np.uint8)
    return rgb if filtered is not None and unfilter_colour(filtered, channels, rgb) else None


def _inflated(name: str, data: bytes, pixel_bytes: int) -> NDArray[np.uint8] | None:
    """Returns the filtered rows, or None if the pixel data does not decompress to exactly their length."""
    width, height = png_size(data)
    length = height * (1 + pixel_bytes * width)
    try:
        filtered = deflate.zlib_decompress(b"".join(checked_image_data(name, data)), length)
    except deflate.DeflateError:
        return None
    return np.frombuffer(filtered, np.uint8) if len(filtered) == length else None
