"""Reads a JPEG's size from its segments, at a tenth of the cost of opening it with Pillow."""

import struct

from dali_mm.geometry.camera import Size

END = b"\xff\xd9"
"""The marker that ends a JPEG."""

_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
_SCAN_MARKER, _EXIF_MARKER = 0xFFDA, 0xFFE1
_TAIL_BYTES = 4096
_SEGMENT_HEADER, _FRAME_HEADER = struct.Struct(">HH"), struct.Struct(">BHHB")


def plain_size(data: bytes | memoryview, applies_exif: bool) -> Size | None:
    """Returns the size of a complete JPEG in 8-bit grey or colour, and None for any other file.

    None means that the caller must inspect the file with Pillow. With ``applies_exif``, a JPEG that has an
    EXIF segment gives None too.
    """
    offset, size = 2, None
    while data[:2] == b"\xff\xd8" and offset + 10 <= len(data):
        marker, length = _SEGMENT_HEADER.unpack_from(data, offset)
        if marker == _SCAN_MARKER:
            return size if bytes(data[max(offset, len(data) - _TAIL_BYTES) :]).rfind(END) >= 0 else None
        if marker in _FRAME_MARKERS:
            bits, height, width, channels = _FRAME_HEADER.unpack_from(data, offset + 4)
            size = Size(width, height) if bits == 8 and channels in (1, 3) else None
        elif not 0xFFC4 <= marker < 0xFFFF or (applies_exif and marker == _EXIF_MARKER):
            break
        offset += 2 + length
    return None
