"""The colour adjustments that augment a view or a picture."""

import math
from enum import IntEnum

GREY = (0.2989, 0.587, 0.114)
"""The weights of red, green and blue in a pixel's grey level."""


class Adjust(IntEnum):
    """A kind of colour adjustment."""

    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3
    GREY = 4
    BLUR = 5
    GAMMA = 6
    JPEG = 7


Jitter = tuple[tuple[Adjust, float], ...]
"""Colour adjustments with their values, in the order in which they are applied.

They act on RGB in [0, 1], which is clamped after each. Each kind occurs at most once. The order is BLUR
(whose value is its sigma), GAMMA, then BRIGHTNESS, CONTRAST, SATURATION and HUE in any order, then GREY and
JPEG (whose value is its quality). In a recipe with JPEG artefacts, BLUR comes last instead, as it does in
Pi3.
"""


def blur_window(sigma: float) -> int:
    """Returns the width in pixels of the Gaussian kernel, which covers three sigmas on each side."""
    return 2 * math.ceil(3 * sigma) + 1
