"""Conditioning dropout. It happens while a sample is laid out, so a dropped picture is never read."""

from collections.abc import Iterable, Iterator
from random import Random

from dali_mm.core.segments import Segment, TextSegment
from dali_mm.formats.common.sequence import GridSegment, UnusedPosition
from dali_mm.recipe.sections import DropoutOptions


def with_dropout(segments: Iterable[Segment], options: DropoutOptions, random: Random) -> Iterator[Segment]:
    """Yields the segments, with text and pictures dropped at random.

    Dropped text is removed entirely, and a dropped picture leaves one unused RoPE position. Views are never
    dropped.
    """
    for segment in segments:
        if isinstance(segment, TextSegment):
            if random.random() >= options.text:
                yield segment
        elif isinstance(segment, GridSegment):
            yield segment if random.random() >= options.images else UnusedPosition()
        else:
            yield segment
