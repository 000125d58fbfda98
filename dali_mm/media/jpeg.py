"""A glance at a JPEG's segments, at a tenth of the cost of opening it with Pillow."""

import struct

from dali_mm.geometry.camera import Size

END = b"\xff\xd9"

_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)
_SCAN, _EXIF = 0xFFDA, 0xFFE1
_TAIL = 4096
_SEGMENT, _FRAME = struct.Struct(">HH"), struct.Struct(">BHHB")


def plain_size(data: bytes | memoryview, minds_exif: bool) -> Size | None:
    """Of a whole JPEG in 8-bit grey or colour. None for whatever needs a closer look."""
    at, size = 2, None
    while data[:2] == b"\xff\xd8" and at + 10 <= len(data):
        marker, length = _SEGMENT.unpack_from(data, at)
        if marker == _SCAN:
            return size if bytes(data[max(at, len(data) - _TAIL) :]).rfind(END) >= 0 else None
        if marker in _FRAMES:
            bits, height, width, channels = _FRAME.unpack_from(data, at + 4)
            size = Size(width, height) if bits == 8 and channels in (1, 3) else None
        elif not 0xFFC4 <= marker < 0xFFFF or (minds_exif and marker == _EXIF):
            break
        at += 2 + length
    return None
