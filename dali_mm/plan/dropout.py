"""Conditioning dropout. It comes before costs and splits, so a dropped picture is never read."""

from collections.abc import Iterator, Sequence
from random import Random

from dali_mm.core.recipe import DropoutOptions
from dali_mm.core.step import Segment


def drop_conditions(
    segments: Sequence[Segment], options: DropoutOptions, random: Random
) -> Iterator[Segment]:
    """Dropped text leaves no trace; a dropped picture leaves one unused position."""
    for segment in segments:
        chance = options.images if segment.grid else options.text
        if not segment.condition or random.random() >= chance:
            yield segment
        elif segment.grid:
            yield Segment(gap=1)
