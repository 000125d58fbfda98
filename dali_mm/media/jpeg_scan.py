"""Reads the tables that are needed to decode a sequential JPEG in grey or YCbCr."""

from typing import NamedTuple

from dali_mm.media.jpeg import PlainHeader

_SEQUENTIAL_FRAMES, _HUFFMAN, _QUANTISATION, _RESTART_INTERVAL = (0xC0, 0xC1), 0xC4, 0xDB, 0xDD
_ADOBE, _FIRST_METADATA, _COMMENT = 0xEE, 0xE0, 0xFE
_SAMPLINGS = {
    b"\x11\x11\x11": (1, 1),
    b"\x21\x11\x11": (2, 1),
    b"\x12\x11\x11": (1, 2),
    b"\x22\x11\x11": (2, 2),
}
HUFFMAN_BYTES = 16 + 256


class Scan(NamedTuple):
    """The one scan of a JPEG. The tables are those of each channel in turn."""

    start: int
    """The offset of the coded pixels."""
    channels: int
    across: int
    down: int
    """A unit has so many blocks of brightness across and down, and then one block of each other channel."""
    interval: int
    """The number of units between restart markers, or 0."""
    steps: bytes
    """The 64 quantisation steps, in zigzag order."""
    codes: bytes
    """The Huffman tables of the first coefficient and of the others, each padded to ``HUFFMAN_BYTES``."""


def only_scan(data: bytes | memoryview, header: PlainHeader) -> Scan | None:
    """Returns the scan of a file as cameras and libjpeg write it, and None for any other."""
    frame, interval, offset, tables = b"", 0, 2, dict[tuple[int, int], bytes]()
    while offset <= header.scan_offset:
        marker, end = data[offset + 1], offset + 2 + (data[offset + 2] << 8 | data[offset + 3])
        is_metadata = _FIRST_METADATA <= marker < _FIRST_METADATA + 16 or marker == _COMMENT
        contents = b"" if is_metadata and marker != _ADOBE else bytes(data[offset + 4 : end])
        if marker in _SEQUENTIAL_FRAMES and not frame:
            frame = contents[6:]
        elif marker == _RESTART_INTERVAL and len(contents) == 2:
            interval = int.from_bytes(contents, "big")
        elif marker in (_HUFFMAN, _QUANTISATION):
            while contents:
                length = 17 + sum(contents[1:17]) if marker == _HUFFMAN else 65
                if length > min(len(contents), 1 + HUFFMAN_BYTES) or contents[0] & 0xEC:
                    return None
                tables[marker, contents[0]], contents = contents[1:length], contents[length:]
        elif contents[11:12] not in (b"", b"\1") if is_metadata else offset < header.scan_offset:
            return None
        offset = end
    ids, sampling = frame[::3], (1, 1) if header.is_grey else _SAMPLINGS.get(frame[1::3])
    is_whole = contents[:1] + contents[1:-3:2] + contents[-3:] == bytes([len(ids), *ids, 0, 63, 0])
    if not sampling or not is_whole or ids != (b"\1" if header.is_grey else b"\1\2\3"):
        return None
    try:
        steps = [tables[_QUANTISATION, number] for number in frame[2::3]]
        codes = [tables[_HUFFMAN, key] for both in contents[2:-3:2] for key in (both >> 4, 16 | both & 15)]
    except KeyError:
        return None
    padded = (table.ljust(HUFFMAN_BYTES, b"\0") for table in codes)
    return Scan(offset, len(ids), *sampling, interval, b"".join(steps), b"".join(padded))
