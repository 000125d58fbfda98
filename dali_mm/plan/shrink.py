"""Makes a sample that is too large fit, by giving its pictures and clips less."""

import math
from collections.abc import Callable

from dali_mm.core.step import Item

_LEAST_SCALE = 1e-6
_HALVINGS = 10


def shrink(lay_out: Callable[[float], Item], fits: Callable[[Item], bool]) -> Item:
    """The item for about the greatest scale that fits, or else the smallest there is."""
    low, high = _LEAST_SCALE, 1.0
    best = lay_out(low)
    for _ in range(_HALVINGS if fits(best) else 0):
        middle = math.sqrt(low * high)
        if fits(item := lay_out(middle)):
            low, best = middle, item
        else:
            high = middle
    return best
