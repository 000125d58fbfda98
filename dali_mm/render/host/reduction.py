"""Decides at how many eighths of its size a JPEG that is shrunk a lot is decoded, and what that may lose.

The reduced image lacks the high frequencies of each block, little of which the resize would have let through.
That part is estimated from the coefficients while the file is decoded. Photos mostly stay within 1 grey level
on average, and small text does not.

The constants were fitted to photos, scans, charts, screenshots and stripes, which
``tests/render/test_reduction.py`` holds to that limit.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.jitter import Adjust
from dali_mm.core.render import Render
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.jpeg import PlainHeader
from dali_mm.media.jpeg_scan import Coding, read_coding
from dali_mm.render.host.buffers import Allocate, private_bytes
from dali_mm.render.host.jpeg_reduced import Tolerance, decode_reduced
from dali_mm.render.host.jpeg_units import ZIGZAG, Floats
from dali_mm.render.host.resample import LOBES

_EIGHTHS = range(2, 7)
_MIN_SHRINKING = {"linear": 3.0, "cubic": 1.3, "lanczos": 1.3}
"""The resize after the decode must still shrink by this factor. With less, the linear filter adds moire."""
_MIN_SIDE = 64
"""In a smaller output the edges weigh too much, where a reduced image ends on a part of a pixel."""
_LIMIT = 0.8
"""The rest of the one grey level is for rounding, and for the error of the estimate."""
_LOSS_PER_DETAIL, _LOSS_POWER = 0.8, 3
"""A photo loses up to its file's detail times the first, over this power of the shrinking that is left."""
_COLOUR_WEIGHT = 1.2
_MOIRE_WEIGHT = 0.002 / 8
"""The blocks of a regular pattern lose in step, and so lose more than the filter lets through of one."""
_KEPT_COLOUR_WEIGHT = 0.3
"""Colour is enlarged within each block, which differs from libjpeg's way at sharp edges."""


def reduced_image(
    data: bytes | memoryview,
    header: PlainHeader,
    renders: Sequence[Render],
    views: Sequence[ViewMap],
    allocate: Allocate = private_bytes,
) -> tuple[NDArray[np.uint8], float] | None:
    """Returns an image that is faithful to the JPEG in the views of these Renders, and its scale, or None."""
    filter_ = min([render.filter for render in renders], key=LOBES.__getitem__)
    eighths = _promising_eighths(header, len(data), views, filter_)
    # Compressing a view again would amplify a small difference in its pixels.
    if eighths == 8 or any(kind == Adjust.JPEG for one in renders for kind, _ in one.adjustments):
        return None
    if not (coding := read_coding(data, header)):
        return None
    # Once a progressive file's coefficients are read, using them all is far quicker than starting again.
    tries = (eighths, 8) if coding.is_progressive else (eighths,)
    tolerances = {one: _tolerance(coding, one, views, filter_) for one in tries}
    found = decode_reduced(data, coding, header.size, tolerances, allocate)
    return (found[0], found[1] / 8) if found else None


def _promising_eighths(header: PlainHeader, file_bytes: int, views: Sequence[ViewMap], filter_: str) -> int:
    """Returns the fewest eighths at which the image is likely to stay within its tolerance, or 8."""
    shrinking = _shrinking(views)
    if shrinking * _EIGHTHS[-1] < 8 * _MIN_SHRINKING[filter_]:
        return 8
    # The bits for each pixel are corrected for the quality at which the file was saved.
    detail = 8 * (file_bytes - header.scan_offset) / math.prod(header.size) * math.sqrt(header.step)
    needed = max(_MIN_SHRINKING[filter_], (_LOSS_PER_DETAIL * detail / _LIMIT) ** (1 / _LOSS_POWER))
    return next((eighths for eighths in _EIGHTHS if shrinking * eighths >= 8 * needed), 8)


def _tolerance(coding: Coding, eighths: int, views: Sequence[ViewMap], filter_: str) -> Tolerance:
    """Returns what keeps the views of the reduced image within 1 grey level of those of the whole."""
    shrinking = min(math.floor(8 * _shrinking(views)) / 8, 32)
    box = (
        min(view.left for view in views),
        min(view.top for view in views),
        max(view.right for view in views),
        max(view.bottom for view in views),
    )
    return Tolerance(_weights(coding.across, coding.down, eighths, shrinking, LOBES[filter_]), _LIMIT, box)


def _shrinking(views: Sequence[ViewMap]) -> float:
    """Returns the least factor by which a view shrinks either side, or 0 if a view is very small."""
    return min(
        [
            min((view.right - view.left) / view.size.width, (view.bottom - view.top) / view.size.height)
            * (min(view.size) >= _MIN_SIDE)
            for view in views
        ]
    )


@lru_cache(1024)
def _weights(across: int, down: int, eighths: int, shrinking: float, lobes: int) -> Floats:
    """Returns the squared error in a view for a coefficient of 1, by channel and in the order of the file."""
    v, u = np.ogrid[:8, :8]
    weights = np.empty((3, 64), np.float32)
    for channel, wide, high in ((0, 1, 1), (1, across, down)):
        passed = np.outer(_passed(shrinking / high, lobes), _passed(shrinking / wide, lobes))
        lost = passed + _MOIRE_WEIGHT * _passed(shrinking, lobes)[np.minimum(u, v)]
        kept = channel * _KEPT_COLOUR_WEIGHT * passed * ((v / high) ** 4 + (u / wide) ** 4) / eighths**4
        squares = np.where((v < high * eighths) & (u < wide * eighths), kept, lost)
        weights[channel:, ZIGZAG] = squares.ravel() * (_COLOUR_WEIGHT if channel else 1 / (across * down))
    return weights


def _passed(shrinking: float, lobes: int) -> Floats:
    """Returns the mean square that a resize leaves of each frequency, if the blocks are unrelated."""
    x = np.arange(-int(lobes * shrinking), int(lobes * shrinking) + 1) / shrinking
    taps = np.sinc(x) * np.sinc(x / lobes)  # Each of the filters is near to the Lanczos filter of its width.
    waves = np.cos(np.pi * np.outer(range(8), np.arange(8) + 0.5) / 8)
    passed = [np.square(np.convolve(taps / taps.sum(), wave)).sum() / (wave @ wave) for wave in waves]
    return np.asarray(np.divide(passed, 8), np.float32)
