"""The layouts and segments of pictures that are cut into square tiles."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dali_mm.core.readback import Integers
from dali_mm.core.render import PICTURES
from dali_mm.core.segments import PictureSegment
from dali_mm.formats.common.fitting import Fit
from dali_mm.formats.transformers.family import SegmentLists, segments_in
from dali_mm.geometry.camera import Size


class Layout(NamedTuple):
    """How a picture of some size becomes tiles."""

    placements: tuple[Fit, ...]
    """The images that are made of the picture, in the order of their tiles in the batch."""
    resized: Size
    """The size to which the whole picture is resized, before any cropping, padding or tiling."""
    image_inputs: Mapping[str, Any]
    """Those outputs of the image processor from which the processor derives the picture's tokens."""


@dataclass(frozen=True, slots=True)
class TileSegment(PictureSegment):
    """A picture or a video, whose pixels are square tiles."""

    tiles: int = 1
    layout: Layout | None = None
    """The layout of a picture. A video has none."""
    sample_pictures: int = 1
    """The number of pictures in the segment's sample."""
    output: str = PICTURES

    @property
    def images(self) -> int:
        """1 for a picture, however many tiles it has, and 0 for a video."""
        return int(self.layout is not None)


def tile_segments(sequences: SegmentLists, output: str = PICTURES) -> list[TileSegment]:
    """Returns the segments whose tiles are in the given output."""
    return [segment for segment in segments_in(sequences, TileSegment) if segment.output == output]


def shape_only_array(*shape: int) -> Integers:
    """Returns an array that takes no memory, for code of transformers that only reads an image's shape."""
    return np.broadcast_to(np.int64(0), shape)
