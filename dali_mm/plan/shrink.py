"""Makes an oversized sample fit by giving its pictures and videos fewer tokens."""

import math
from collections.abc import Callable

from dali_mm.core.step import Item

_MIN_SCALE = 1e-6
_HALVINGS = 10


def shrink(lay_out: Callable[[float], Item], fits: Callable[[Item], bool]) -> Item:
    """Returns the item at about the largest scale that fits, or at the smallest scale if none fits.

    ``lay_out`` lays the sample out at a scale between 0 and 1. The scale is found by bisecting its logarithm.
    """
    low, high = _MIN_SCALE, 1.0
    best = lay_out(low)
    if not fits(best):
        return best
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        item = lay_out(middle)
        if fits(item):
            low, best = middle, item
        else:
            high = middle
    return best
