"""What the planner and the loader ask of a batch format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from dali_mm.core.render import Normalisation, Patches, Render
from dali_mm.core.sample import Sample
from dali_mm.core.step import Segment, Step
from dali_mm.geometry.camera import Size


@dataclass(frozen=True, slots=True)
class ViewTensors:
    """A step's D views, in the order of their Renders."""

    colour: torch.Tensor
    """float32 [D, 3, H, W], normalised"""
    depth: torch.Tensor
    """float32 [D, H, W], metres, 0 under a false mask"""
    mask: torch.Tensor
    """bool [D, H, W]"""
    points: torch.Tensor
    """float32 [D, H, W, 3], in the world's frame"""


@dataclass(frozen=True, slots=True)
class Pixels:
    """What the graph made of a step's Renders. ``patches`` is float32 [rows of all pictures, row length]."""

    views: ViewTensors | None = None
    patches: torch.Tensor | None = None


class Format(Protocol):
    """Lays samples out as segments, and collates a step and its pixels into a batch's entries."""

    view_patch: int
    """A view's sides are multiples of this."""
    view_normalisation: Normalisation
    patches: Patches

    def view_tokens(self, size: Size) -> int:
        """What one view adds to a sample's length."""

    def lay_out(self, sample: Sample) -> tuple[Segment, ...]:
        """A sample's segments, with one empty segment of the encoder ``views`` where its views go."""

    def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
        """What takes that empty segment's place once the views are framed."""

    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]: ...
