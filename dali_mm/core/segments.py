"""Segments, the pieces into which a format lays out a sample.

There is one convention for labels. A label is at the position of the token that the model is trained to
predict, as in transformers. A format whose trainer wants shifted labels shifts them when it collates.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dali_mm.core.render import Render

IGNORED = -100
"""The label of a token that has no loss."""
_SMALLEST_TILE = 64
"""A patch with such a side is a tile, which the encoder takes as an image of its own."""


class Segment:
    """A run of consecutive tokens of one sample, with the pictures that are rendered for it.

    The planner knows a segment only by these properties, so a format may define segments of its own.
    """

    __slots__ = ()

    @property
    def length(self) -> int:
        """The number of tokens that the segment takes in a sequence."""
        return 0

    @property
    def labels(self) -> tuple[int, ...]:
        """The labels of the segment's first tokens. Tokens beyond the end of the tuple have no loss."""
        return ()

    @property
    def renders(self) -> tuple[Render, ...]:
        """The pictures that are decoded and resized for the segment."""
        return ()

    @property
    def images(self) -> int:
        """The number of pictures that the segment counts as, for ``packing.max_images``."""
        return 0

    @property
    def encoded_pixels(self) -> tuple[int, int]:
        """The pixels that the model's encoder gets for the renders, and how many attend to each other."""
        renders = self.renders
        first, areas = renders[0], [render.size.width * render.size.height for render in renders]
        side = first.patches.side if first.patches else 0
        return sum(areas) // first.renders_per_patch, side * side if side >= _SMALLEST_TILE else areas[0]


@dataclass(frozen=True, slots=True)
class TextSegment(Segment):
    """Token ids, with a label for each if they have loss. Usually ``labels`` is empty or equals ``ids``."""

    ids: tuple[int, ...]
    labels: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        """The number of token ids."""
        return len(self.ids)


@dataclass(frozen=True, slots=True)
class PictureSegment(Segment):
    """One picture: the ids that stand for it in the sequence, and the renders that make its pixels."""

    ids: tuple[int, ...]
    renders: tuple[Render, ...] = ()

    @property
    def length(self) -> int:
        """The number of token ids."""
        return len(self.ids)

    @property
    def images(self) -> int:
        """Always 1, however many renders the picture has."""
        return 1


@dataclass(frozen=True, slots=True)
class ViewsPlaceholder(Segment):
    """Marks where the views of a scene go. Their number and size are known only once the scene has a step."""


@dataclass(frozen=True, slots=True)
class ViewSegment(Segment):
    """Views for a geometry encoder, with the ids that stand for them in the sequence, if any do."""

    renders: tuple[Render, ...] = ()
    ids: tuple[int, ...] = ()

    @property
    def length(self) -> int:
        """The number of token ids."""
        return len(self.ids)


@dataclass(frozen=True, slots=True)
class SampleBreak(Segment):
    """Separates the samples of a row that gives several. Each of them is then packed by itself."""


def split_samples(segments: Iterable[Segment]) -> list[list[Segment]]:
    """Returns the runs of segments that ``SampleBreak`` separates."""
    runs: list[list[Segment]] = [[]]
    for segment in segments:
        if type(segment) is SampleBreak:
            runs.append([])
        else:
            runs[-1].append(segment)
    return runs


class Mark(NamedTuple):
    """A box or a point that a sample's text gives, at the place where the model takes it to be."""

    renders: tuple[Render, ...]
    """The renders of the picture that it lies in."""
    at: tuple[float, ...]
    """(x, y) or (left, top, right, bottom), in fractions of the source picture's width and height."""
    label: str


@dataclass(frozen=True, slots=True)
class Marks(Segment):
    """Carries a sample's boxes and points to its preview. It has no tokens."""

    marks: tuple[Mark, ...]
