"""Reads a JPEG's segments: to get its size faster than Pillow does, and to leave out damaged metadata."""

import os
import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import BinaryIO, NamedTuple

from dali_mm.geometry.camera import Size

START = b"\xff\xd8"
"""The marker that starts a JPEG."""
END = b"\xff\xd9"
"""The marker that ends a JPEG."""

_FRAME_MARKERS = (0xFFC0, 0xFFC1, 0xFFC2)
_ALL_FRAME_MARKERS = (*_FRAME_MARKERS, 0xFFC3, 0xFFC9, 0xFFCA, 0xFFCB)
_HUFFMAN_MARKER, _SCAN_MARKER, _QUANTISATION_MARKER, _RESTART_INTERVAL_MARKER = 0xFFC4, 0xFFDA, 0xFFDB, 0xFFDD
_JFIF_MARKER, _EXIF_MARKER, _ADOBE_MARKER = 0xFFE0, 0xFFE1, 0xFFEE
"""Markers from JFIF's up start metadata. The JFIF and Adobe segments say how to read the channels."""
_MARKERS_WITHOUT_LENGTH = range(0xFFD0, 0xFFDA)
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
"""Matches any marker except the restart markers, which belong to a scan."""
_ORIENTATION_HOLDERS = (b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0")
_ORIENTATION_TAG = 274
_PLAIN_JFIF = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
_TRANSFORMS = (b"\0", b"\1", b"\2")
_WHOLE_SPECTRUM = b"\0\x3f\0"
_TAIL_BYTES = _MAX_CACHED_BYTES = 4096
_SCAN_START, _LEAST_SEGMENT_BYTES = _SCAN_MARKER.to_bytes(2, "big"), 10
_SEGMENT_HEADER, _FRAME_HEADER = struct.Struct(">HH"), struct.Struct(">BHHB")


def is_jpeg(data: bytes | memoryview) -> bool:
    """Returns whether the file starts as a JPEG does."""
    return data[:2] == START


class PlainHeader(NamedTuple):
    """What the header of an ordinary JPEG says."""

    size: Size
    """The size as stored."""
    orientation: int
    scan_offset: int
    is_grey: bool
    step: float
    """The mean step of the first quantisation table, or 0 if that is not an ordinary one."""

    def shown_size(self, upright: bool) -> Size:
        """Returns the size after the EXIF orientation is applied if ``upright``, and else as stored."""
        return Size(*self.size[::-1]) if upright and self.orientation >= 5 else self.size


def plain_header(data: bytes | memoryview) -> PlainHeader | None:
    """Returns the header of a JPEG in 8-bit grey or colour, from the first bytes of the file.

    None means that the caller must inspect the file with Pillow, which takes ten times as long. That is so
    for any other file, for XMP metadata, and for anything irregular.
    """
    head = bytes(data[:_MAX_CACHED_BYTES])
    return _cached_header(head[: head.find(_SCAN_START) + _LEAST_SEGMENT_BYTES]) or _header(data)


def _header(data: bytes | memoryview) -> PlainHeader | None:
    offset, size, orientations, channels, step = 2, None, [], 0, 0.0
    end = len(data) - _LEAST_SEGMENT_BYTES if is_jpeg(data) else 0
    while offset <= end:
        marker, length = _SEGMENT_HEADER.unpack_from(data, offset)
        if marker == _SCAN_MARKER:
            if size is None or None in orientations or len(orientations) > 1:
                return None
            return PlainHeader(size, next(filter(None, orientations), 1), offset, channels == 1, step)
        if marker in _FRAME_MARKERS:
            bits, height, width, channels = _FRAME_HEADER.unpack_from(data, offset + 4)
            size = Size(width, height) if bits == 8 and channels in (1, 3) and width * height else None
        elif not 0xFFC4 <= marker < 0xFFFF or marker in _MARKERS_WITHOUT_LENGTH or length < 2:
            break
        elif marker == _EXIF_MARKER:
            orientations.append(_orientation(bytes(data[offset + 4 : offset + 2 + length])))
        elif marker == _QUANTISATION_MARKER and data[offset + 4] == 0:
            step = sum(data[offset + 5 : offset + 69]) / 64
        offset += 2 + length
    return None


_cached_header = lru_cache(1024)(_header)
"""A header is read when its file is planned and again when it is decoded, and many files have the same."""


def has_end(data: bytes | memoryview, header: PlainHeader) -> bool:
    """Returns whether an end marker lies after the header, and near the end of the file."""
    return END in bytes(data[max(header.scan_offset, len(data) - _TAIL_BYTES) :])


def _orientation(segment: bytes) -> int | None:
    """Returns the orientation in a regular EXIF segment, which is 1 if it has none, or else None."""
    order = {b"Exif\0\0II*\0": "<", b"Exif\0\0MM\0*": ">"}.get(segment[:10])
    if order is None:
        return None
    try:
        directory = 6 + struct.unpack_from(f"{order}I", segment, 10)[0]
        (count,) = struct.unpack_from(f"{order}H", segment, directory)
        for index in range(count):
            tag, *value = struct.unpack_from(f"{order}HHIH", segment, directory + 2 + 12 * index)
            if tag == _ORIENTATION_TAG:
                return int(value[2]) if value[:2] == [3, 1] and 1 <= value[2] <= 8 else None
    except struct.error:
        return None
    return 1


def has_regular_header(file: BinaryIO) -> bool:
    """Returns whether each segment before the first scan ends where the next one starts."""
    file.seek(len(START))
    while len(head := file.read(4)) == 4:
        marker, length = _SEGMENT_HEADER.unpack(head)
        if marker == _SCAN_MARKER:
            return True
        if not 0xFFC0 <= marker < 0xFFFF or marker in _MARKERS_WITHOUT_LENGTH or length < 2:
            break
        file.seek(length - 2, os.SEEK_CUR)
    return False


def cleaned(data: bytes) -> bytes:
    """Returns the JPEG with only the segments that its pixels and their orientation depend on.

    Stray bytes and whatever follows the end marker are left out too, and fields that decoders ignore but warn
    about get their standard values. A file that is cut short stays without an end marker.
    """
    pieces, is_progressive = [START], False
    for marker, segment in _segments(data):
        contents = segment[4:]
        if marker in _ALL_FRAME_MARKERS:
            is_progressive = marker & 3 > 1  # Lossless JPEGs use the same fields of a scan's header.
        if marker == _SCAN_MARKER and not is_progressive:
            header_end = 2 + int.from_bytes(segment[2:4], "big")
            pieces += [segment[: header_end - 3], _WHOLE_SPECTRUM, segment[header_end:]]
        elif marker < _JFIF_MARKER or (marker == _EXIF_MARKER and contents.startswith(_ORIENTATION_HOLDERS)):
            pieces.append(segment)
        elif marker == _JFIF_MARKER and contents.startswith(b"JFIF\0"):
            pieces.append(_PLAIN_JFIF)
        elif marker == _ADOBE_MARKER and contents.startswith(b"Adobe") and contents[11:12] in _TRANSFORMS:
            pieces.append(segment)
    return b"".join(pieces)


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each marker with its segment, up to the end marker. A scan's segment includes its coded pixels.

    After stray bytes, or inside metadata whose length is wrong, the search goes on for a segment that looks
    right, and passes over thumbnails.
    """
    offset, expected_start, has_scan = len(START), len(START), False
    while match := _MARKER.search(data, offset):
        start, offset = match.span()
        marker, is_expected = int.from_bytes(match[0], "big"), start == expected_start
        end = offset + int.from_bytes(data[offset : offset + 2], "big")
        if match[0] == END and has_scan:
            yield marker, END
            return
        if match[0] == START and not is_expected and not has_scan:
            offset = max(offset, data.find(END, offset))
        if marker in _MARKERS_WITHOUT_LENGTH or not offset + 2 <= end <= len(data):
            continue
        if not (is_expected or _looks_right(marker, data[offset + 2 : end])):
            continue
        if marker == _SCAN_MARKER:
            following = _MARKER.search(data, end)
            end, has_scan = following.start() if following else len(data), True
        yield marker, data[start:end]
        if marker < _JFIF_MARKER or _MARKER.match(data, end):
            offset = expected_start = end


def _looks_right(marker: int, contents: bytes) -> bool:
    """Returns whether the contents have the length or the signature that their marker calls for."""
    if marker in _ALL_FRAME_MARKERS:
        return len(contents) > 6 and len(contents) == 6 + 3 * contents[5]
    if marker == _SCAN_MARKER:
        return len(contents) > 4 and len(contents) == 4 + 2 * contents[0]
    if marker in (_HUFFMAN_MARKER, _QUANTISATION_MARKER):
        offset = 0
        while offset < len(contents) and contents[offset] & 0xEC == 0:
            if marker == _HUFFMAN_MARKER:
                offset += 17 + sum(contents[offset + 1 : offset + 17])
            else:
                offset += 129 if contents[offset] & 0x10 else 65
        return 0 < offset == len(contents)
    if marker == _RESTART_INTERVAL_MARKER:
        return len(contents) == 2
    return marker >= _JFIF_MARKER and contents.startswith((b"JFIF\0", b"Adobe", *_ORIENTATION_HOLDERS))
