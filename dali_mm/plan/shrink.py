"""Makes a sample that is too long fit, by giving its pictures and clips fewer slots."""

import math
from collections.abc import Callable

from dali_mm.core.step import Segment

_LEAST_ALLOWANCE = 1e-6
_HALVINGS = 10


def shrink(lay_out: Callable[[float], tuple[Segment, ...]], room: int) -> tuple[Segment, ...]:
    """The segments for about the greatest allowance that fits in ``room``, or else the shortest there are."""
    low, high = _LEAST_ALLOWANCE, 1.0
    best = lay_out(low)
    for _ in range(_HALVINGS if _length(best) <= room else 0):
        middle = math.sqrt(low * high)
        segments = lay_out(middle)
        if _length(segments) <= room:
            low, best = middle, segments
        else:
            high = middle
    return best


def _length(segments: tuple[Segment, ...]) -> int:
    return sum(segment.length for segment in segments)
