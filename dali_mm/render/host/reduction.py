"""Decides whether a JPEG that is shrunk a lot may be decoded at a half or a quarter of its size.

That saves a third of the time, but the decoder averages squares of pixels instead of filtering them. The
result then differs from a full decode by an amount that grows with the picture's fine detail, and with its
sharp edges of colour. Photos mostly stay within 1 grey level on average, and small text does not. So the
error is estimated twice: from the size of the file before decoding, and from the reduced pixels afterwards.

The constants were fitted to photos, scans, charts and screenshots, which ``tests/render/test_reduction.py``
holds to that limit.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.jpeg import PlainHeader
from dali_mm.util.compiled import kernel

_MIN_SHRINKING = 1.5
"""The resize after the decode must still shrink by this factor."""
_MIN_SIDE = 64
"""In a smaller output the edges weigh too much, where a reduced image ends on a part of a pixel."""
_ERROR_PER_DETAIL, _ERROR_PER_COLOUR_DETAIL = 0.11, 0.1
_USUAL_DETAIL = {4: 1.9, 2: 1.4}
"""The detail of a photo that is reduced by each factor, for each unit of ``_file_detail``."""
_LEAST_DETAIL = {4: 1.65, 2: 0.9}
"""With less detail than this, the file's bytes went into a fine pattern that the reduction has turned into
moire."""
_USUAL_COLOUR_SHARE = 0.18
_SAMPLES = 6000
_GOLDEN = 0x9E3779B9
"""The fractional part of the golden ratio, in 32 bits."""


def promising_factor(header: PlainHeader, file_bytes: int, views: Sequence[ViewMap]) -> int:
    """Returns the largest factor that is likely to pass ``is_faithful``, or 1. Grey files gain little."""
    if header.is_grey or not header.step or _shrinking(views) < 2 * _MIN_SHRINKING:
        return 1
    for factor, usual in _USUAL_DETAIL.items():
        detail, shrinking = usual * _file_detail(header, file_bytes), _shrinking(views) / factor
        if shrinking >= _MIN_SHRINKING and _error(detail, _USUAL_COLOUR_SHARE * detail, shrinking) < 1:
            return factor
    return 1


def is_faithful(
    reduced: NDArray[np.uint8], factor: int, header: PlainHeader, file_bytes: int, views: Sequence[ViewMap]
) -> bool:
    """Returns whether the views of the reduced pixels are within 1 grey level of those of the whole file."""
    detail, colour_detail = _detail(reduced)
    has_hidden_pattern = detail < _LEAST_DETAIL[factor] * (_file_detail(header, file_bytes) - 1)
    return not has_hidden_pattern and _error(detail, colour_detail, _shrinking(views) / factor) < 1


def _shrinking(views: Sequence[ViewMap]) -> float:
    """Returns the least factor by which a view shrinks either side, or 0 if a view is very small."""
    return min(
        [
            min((view.right - view.left) / view.size.width, (view.bottom - view.top) / view.size.height)
            * (min(view.size) >= _MIN_SIDE)
            for view in views
        ]
    )


def _file_detail(header: PlainHeader, file_bytes: int) -> float:
    """Returns the bits for each pixel, corrected for the quality at which the file was saved."""
    return 8 * (file_bytes - header.scan_offset) / math.prod(header.size) * math.sqrt(header.step)


def _error(detail: float, colour_detail: float, shrinking: float) -> float:
    return _ERROR_PER_DETAIL * detail / shrinking + _ERROR_PER_COLOUR_DETAIL * colour_detail


@kernel
def _detail(pixels: NDArray[np.uint8]) -> tuple[float, float]:
    """Returns the mean absolute second difference of grey along the busier axis, and that of colour."""
    height, width, _ = pixels.shape
    across = down = colour = 0.0
    for sample in range(_SAMPLES):
        # The golden ratio spreads the samples, so that no lines of text fall between them.
        y, x = (
            1 + sample * (height - 2) // _SAMPLES,
            1 + ((sample * _GOLDEN & 0xFFFFFFFF) * (width - 2) >> 32),
        )
        for dy in range(2):
            dx = 1 - dy
            red = 2.0 * pixels[y, x, 0] - pixels[y - dy, x - dx, 0] - pixels[y + dy, x + dx, 0]
            green = 2.0 * pixels[y, x, 1] - pixels[y - dy, x - dx, 1] - pixels[y + dy, x + dx, 1]
            blue = 2.0 * pixels[y, x, 2] - pixels[y - dy, x - dx, 2] - pixels[y + dy, x + dx, 2]
            grey = 0.3 * red + 0.59 * green + 0.11 * blue
            across, down = across + dx * abs(grey), down + dy * abs(grey)
            colour += abs(red - grey) + abs(blue - grey)
    return (across if across > down else down) / _SAMPLES, colour / (4 * _SAMPLES)
