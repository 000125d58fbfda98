"""Draws the random colour augmentation of views."""

from random import Random

from dali_mm.core.jitter import Adjust, Jitter
from dali_mm.recipe.views import ColourOptions


def draw_jitter(options: ColourOptions, random: Random, *, blurs_last: bool = False) -> Jitter:
    """Returns random colour adjustments for a view, in the order in which they are to be applied.

    The blur comes last if ``options`` has JPEG artefacts, or with ``blurs_last``. Otherwise it comes first.
    """
    adjustments: list[tuple[Adjust, float]] = []
    if random.random() < options.probability:
        for adjust, strength in (
            (Adjust.BRIGHTNESS, options.brightness),
            (Adjust.CONTRAST, options.contrast),
            (Adjust.SATURATION, options.saturation),
        ):
            if strength:
                adjustments.append((adjust, random.uniform(max(0, 1 - strength), 1 + strength)))
        if options.hue:
            adjustments.append((Adjust.HUE, random.uniform(-options.hue, options.hue)))
        random.shuffle(adjustments)
    if random.random() < options.grey:
        adjustments.append((Adjust.GREY, 0.0))
    if options.gamma != (1, 1):
        adjustments.insert(0, (Adjust.GAMMA, random.uniform(*options.gamma)))
    if options.jpeg and random.random() < options.jpeg:
        adjustments.append((Adjust.JPEG, random.randint(*options.jpeg_quality)))
    if options.blur and random.random() < options.blur:
        blur = Adjust.BLUR, random.uniform(*options.blur_sigma)
        adjustments.insert(len(adjustments) if options.jpeg or blurs_last else 0, blur)
    return tuple(adjustments)


def draw_shared_jitter(options: ColourOptions | None, random: Random, *, blurs_last: bool) -> Jitter | None:
    """Returns the jitter that all views of a step share, or None if each view is to draw its own."""
    if options is None:
        return ()
    return draw_jitter(options, random, blurs_last=blurs_last) if random.random() < options.shared else None
