"""Finds JPEGs whose coded pixels are ruined, from the warnings that libjpeg-turbo gives as it decodes them.

DALI's decoder and Pillow use the same library, but they deliver wrong pixels and do not pass its warnings on.
"""

import re

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.media import jpeg
from dali_mm.storage.files import Contents

_DAMAGE_WARNINGS = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")
_EXTRA_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MAX_ALIGNMENT_BYTES = 7
"""Webcams leave up to this many bytes of any value before a marker."""
_READ_AHEAD_BYTES = 10
"""The decoder's count of extra bytes leaves out those that it has read ahead."""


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
    size: Size | None = None,
    *,
    is_grey: bool = False,
    buffer: NDArray[np.uint8] | None = None,
) -> NDArray[np.uint8] | None:
    """Returns the RGB pixels [H, W, 3] of a grey or colour JPEG, or raises ``DataError`` if it is ruined.

    ``size`` may be the file's size divided by 2 or 4 and rounded up. With ``is_grey`` there is one channel.
    The pixels are written into ``buffer`` if one is given.

    It returns None for a file that another decoder must read: one that is no JPEG, that has an unusual
    chroma subsampling, or that draws a harmless warning.
    """
    if not jpeg.is_jpeg(data):
        return None
    try:
        (width, height), space = size or (0, 0), "GRAY" if is_grey else "RGB"
        return np.asarray(
            simplejpeg.decode_jpeg(
                data, space, min_height=height, min_width=width, buffer=buffer, strict=True
            )
        )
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
    """Returns whether the warning is only about the padding that some cameras put before a marker."""
    if not (match := _EXTRA_BYTES.search(complaint)):
        return False
    count, marker = int(match[1]), b"\xff" + bytes.fromhex(match[2])
    # A longer run of zeros than the decoder skipped is damage that it took for pixels.
    zero_counts = (len(piece) - len(piece.rstrip(b"\0")) for piece in data.split(marker)[:-1])
    return count <= _MAX_ALIGNMENT_BYTES or any(
        0 <= zeros - count <= _READ_AHEAD_BYTES for zeros in zero_counts
    )
