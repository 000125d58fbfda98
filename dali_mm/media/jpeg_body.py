"""Finds JPEGs whose coded pixels are ruined, from the warnings that libjpeg-turbo gives as it decodes them.

DALI's decoder and Pillow use the same library, but they deliver wrong pixels and do not pass its warnings on.
"""

import io
import re
import struct
from bisect import bisect
from functools import partial

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.media import jpeg
from dali_mm.storage.files import Contents

_DAMAGE_WARNINGS = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")
_EXTRA_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_TEXT = re.compile(rb"[\s -~]+")
_MAX_ALIGNMENT_BYTES = 7
"""Webcams leave up to this many bytes of any value before a marker."""
_READ_AHEAD_BYTES = 10
"""The decoder's count of extra bytes leaves out those that it has read ahead."""
_TAIL_BYTES = (2048, 1500, 900)
"""There are several starts, since the decoder may meet a bad code before it is in step."""
_BASELINE_FRAME, _RESTART = b"\xff\xc0", b"\xff\xd0"
_IS_USUAL_MARKER = np.isin(np.arange(256), [0, 0xC4, *range(0xD0, 0xD8), 0xDA, 0xDD, 0xFF])
"""The bytes that may follow 0xFF between a JPEG's first scan and its end."""


def check_body(name: str, data: Contents) -> None:
    """Raises ``DataError`` if the file is a JPEG whose body is ruined. Any other file passes.

    This reads all coded pixels but computes few, which takes about half as long as decoding the picture.
    """
    if not jpeg.is_jpeg(data) or not _complaint(data):
        return
    data = jpeg.cleaned(bytes(data))  # Only the first warning is given, and it may be about metadata.
    complaint = _complaint(data)
    if any(warning in complaint for warning in _DAMAGE_WARNINGS) and not _is_padding(complaint, data):
        raise DataError(f"{name}: the JPEG's pixel data is damaged ({complaint})", Reason.BAD_FILE)


def decode_checked(
    name: str,
    data: Contents,
    *,
    is_grey: bool = False,
    buffer: NDArray[np.uint8] | None = None,
) -> NDArray[np.uint8] | None:
    """Returns the RGB pixels [H, W, 3] of a grey or colour JPEG, or raises ``DataError`` if it is ruined.

    With ``is_grey`` there is one channel. The pixels are written into ``buffer`` if one is given.

    It returns None for a file that another decoder must read: one that is no JPEG, that has an unusual
    chroma subsampling, or that draws a harmless warning.
    """
    if not jpeg.is_jpeg(data):
        return None
    try:
        space = "GRAY" if is_grey else "RGB"
        return np.asarray(simplejpeg.decode_jpeg(data, space, buffer=buffer, strict=True))
    except ValueError:
        pass
    check_body(name, data)
    return None


def _complaint(data: Contents) -> str:
    """Returns the decoder's first warning or error, or an empty string."""
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error)
    return ""


def _is_padding(complaint: str, data: bytes) -> bool:
    """Returns whether the warning is only about spare bytes that some cameras put before a marker."""
    if not (match := _EXTRA_BYTES.search(complaint)):
        return False
    count, marker = int(match[1]), b"\xff" + bytes.fromhex(match[2])
    # A longer run of zeros than the decoder skipped is damage that it took for pixels.
    zero_counts = (len(piece) - len(piece.rstrip(b"\0")) for piece in data.split(marker)[:-1])
    if count <= _MAX_ALIGNMENT_BYTES or any(0 <= zeros - count <= _READ_AHEAD_BYTES for zeros in zero_counts):
        return True
    spare = data[-2 - count : -2]
    if marker != jpeg.END or not any(spare):
        return False
    # Damage can make the decoder finish early too. What is left is then the last of the real coded data.
    return _TEXT.fullmatch(spare) is not None or len(set(spare)) < 3 or not _ends_with_whole_blocks(data)


def _ends_with_whole_blocks(data: bytes) -> bool:
    """Returns whether the last block ends in the last byte, as it does in coded data and rarely in others.

    A decoder that starts anywhere soon falls into step. So the file's end is decoded as a picture that is one
    pixel wide, and as high as the data allows. In a file of several scans or intervals, other damage than to
    the last of them draws another warning, and so that one is taken to be whole.
    """
    header = jpeg.plain_header(data)
    frame = data.find(_BASELINE_FRAME, 0, header.scan_offset) if header else -1
    if not header or frame < 0 or _RESTART in data[header.scan_offset :]:
        return False
    start = header.scan_offset + 2 + int.from_bytes(data[header.scan_offset + 2 :][:2], "big")

    def is_too_short(coded: bytes, height: int) -> bool:
        narrow = data[: frame + 5] + struct.pack(">HH", height, 1) + data[frame + 9 : start]
        return "premature end" in _complaint(narrow + coded + jpeg.END)

    for length in _TAIL_BYTES:
        tail = data[start : -len(jpeg.END)][-length:]
        if is_too_short(tail[:-1], 8 * bisect(range(8, 65500, 8), False, key=partial(is_too_short, tail))):
            return True
    return False


def looks_ruined(data: Contents, header: jpeg.PlainHeader | None) -> bool:
    """Returns whether the coded pixels hold a blank sector or a stray marker. It reads no code."""
    start = header.scan_offset if header else 0
    if not header and jpeg.has_regular_header(file := io.BytesIO(data)):
        start = file.tell()
    body = np.frombuffer(data, np.uint8)[start:]
    markers = body[np.flatnonzero(body[:-1] == 0xFF) + 1]
    markers = markers[: np.append(markers == jpeg.END[1], True).argmax()]  # Another picture may follow.
    words = body[: len(body) // 64 * 64].view(np.uint64).reshape(-1, 8)
    return not (_IS_USUAL_MARKER[markers].all() and np.bitwise_or.reduce(words, axis=1).all())
