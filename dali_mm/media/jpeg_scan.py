"""Reads the tables that are needed to decode the scans of a JPEG in grey or YCbCr."""

import re
from typing import NamedTuple

from dali_mm.media.jpeg import PlainHeader

END = 0xD9
HUFFMAN_BYTES = 16 + 256

_SEQUENTIAL, _PROGRESSIVE = (0xC0, 0xC1), 0xC2
_HUFFMAN, _SCAN, _QUANTISATION, _RESTART_INTERVAL, _ADOBE = 0xC4, 0xDA, 0xDB, 0xDD, 0xEE
_METADATA = (*range(0xE0, 0xF0), 0xFE)
_SAMPLINGS = {bytes([16 * across + down, 17, 17]): (across, down) for across in (1, 2) for down in (1, 2)}
_AFTER_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_MAX_SCANS, _MAX_SHIFT = 64, 13


class Scan(NamedTuple):
    """A pass over the picture. A sequential file has one, and a progressive one has several."""

    start: int
    """The offset of the codes."""
    next_marker: int
    interval: int
    """The number of units between restart markers, or 0."""
    channels: list[int]
    first: int
    last: int
    """The scan has the coefficients from the first to this one, in zigzag order."""
    is_refinement: bool
    shift: int
    """The place of the lowest bit that the scan gives."""
    codes: bytes
    """Each channel's Huffman tables of the mean and of the other coefficients, in ``HUFFMAN_BYTES`` each."""


class Coding(NamedTuple):
    """How the pixels of a JPEG are coded."""

    channels: int
    across: int
    down: int
    """A unit has so many blocks of brightness across and down, and then one block of each other channel."""
    steps: bytes
    """The 64 quantisation steps of each channel, in zigzag order."""
    is_progressive: bool
    scans: list[Scan]


def read_coding(data: bytes | memoryview, header: PlainHeader) -> Coding | None:
    """Returns the coding of a file as cameras and libjpeg write it, and None for any other."""
    frame, is_progressive, interval, offset = b"", False, 0, 2
    tables, scans = dict[tuple[int, int], bytes](), list[Scan]()
    while offset + 4 <= len(data) and data[offset] == 0xFF and len(scans) < _MAX_SCANS:
        marker, end = data[offset + 1], offset + 2 + (data[offset + 2] << 8 | data[offset + 3])
        contents = b"" if marker in _METADATA and marker != _ADOBE else bytes(data[offset + 4 : end])
        if marker in (*_SEQUENTIAL, _PROGRESSIVE) and not frame:
            frame, is_progressive = contents[6:], marker == _PROGRESSIVE
        elif marker == _RESTART_INTERVAL and len(contents) == 2:
            interval = int.from_bytes(contents, "big")
        elif marker == _HUFFMAN or (marker == _QUANTISATION and not scans):
            if not _add_tables(marker, contents, tables):
                return None
        elif marker == _SCAN:
            after = _AFTER_SCAN.search(data, end) if is_progressive else None
            if not (scan := _scan(contents, tables, end, after[0][1] if after else END, interval)):
                return None
            scans.append(scan)
            if not after or scan.next_marker == END:
                return _coding(frame, header, is_progressive, tables, scans)
            end = after.start()
        elif marker not in _METADATA or contents[11:12] not in (b"", b"\1"):
            return None
        offset = end
    return None


def _add_tables(marker: int, contents: bytes, tables: dict[tuple[int, int], bytes]) -> bool:
    while contents:
        length = 17 + sum(contents[1:17]) if marker == _HUFFMAN else 65
        if length > min(len(contents), 1 + HUFFMAN_BYTES) or contents[0] & 0xEC:
            return False
        tables[marker, contents[0]], contents = contents[1:length], contents[length:]
    return True


def _scan(
    contents: bytes, tables: dict[tuple[int, int], bytes], start: int, next_marker: int, interval: int
) -> Scan | None:
    """Returns the scan with this header. A table that the file lacks has no codes, so that reading fails."""
    if len(contents) < 6 or len(contents) != 4 + 2 * contents[0]:
        return None
    first, last, bits = contents[-3:]
    if not first <= last < 64 or bits & 15 > _MAX_SHIFT or bits >> 4 not in (0, 1 + (bits & 15)):
        return None
    codes = b"".join(
        tables.get((_HUFFMAN, key), b"").ljust(HUFFMAN_BYTES, b"\0")
        for both in contents[2:-3:2]
        for key in (both >> 4, 16 | both & 15)
    )
    channels = [number - 1 for number in contents[1:-3:2]]
    return Scan(start, next_marker, interval, channels, first, last, bits > 15, bits & 15, codes)


def _coding(
    frame: bytes,
    header: PlainHeader,
    is_progressive: bool,
    tables: dict[tuple[int, int], bytes],
    scans: list[Scan],
) -> Coding | None:
    """Returns the coding if the scans give each bit of each coefficient once, from the highest on."""
    channels, sampling = 1 if header.is_grey else 3, _SAMPLINGS.get(frame[1::3].ljust(3, b"\x11"))
    steps = b"".join(tables.get((_QUANTISATION, number), b"") for number in frame[2::3])
    if not sampling or frame[::3] != b"\1\2\3"[:channels] or len(steps) != 64 * channels:
        return None
    shifts: dict[int, list[int | None]] = {channel: [None] * 64 for channel in range(channels)}
    for scan in scans:
        is_allowed = scan.last == 0 or (scan.first and len(scan.channels) == 1) if is_progressive else True
        if not is_allowed or scan.channels != sorted(shifts.keys() & scan.channels):
            return None
        band, before = slice(scan.first, scan.last + 1), scan.shift + 1 if scan.is_refinement else None
        for known in map(shifts.__getitem__, scan.channels):
            if set(known[band]) != {before} or (scan.first and known[0] is None):
                return None
            known[band] = [scan.shift] * len(known[band])
    is_whole = all(known == [0] * 64 for known in shifts.values())
    across, down = (1, 1) if header.is_grey else sampling  # A lone channel's unit is one block.
    return Coding(channels, across, down, steps, is_progressive, scans) if is_whole else None
