"""What the planner and the loader ask of a batch format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dali_mm.core.render import IMAGENET, Patches, Render
from dali_mm.core.sample import Sample
from dali_mm.core.step import Segment, Shape, Step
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

    @classmethod
    def blank(cls, shape: Shape, device: torch.device) -> "ViewTensors":
        views, (width, height) = shape
        depth = torch.zeros(views, height, width, dtype=torch.float32, device=device)
        colour, points = depth.new_zeros(views, 3, height, width), depth.new_zeros(views, height, width, 3)
        return cls(colour, depth, depth.bool(), points)


@dataclass(frozen=True, slots=True)
class Pixels:
    """What the graph made of a step's Renders. Pictures and clips are float32 [all patches, row length]."""

    views: ViewTensors | None = None
    pictures: torch.Tensor | None = None
    clips: torch.Tensor | None = None


@dataclass(frozen=True, slots=True)
class Limits:
    """The slots of a packed row and of one sample, and the rows of a batch."""

    row: int
    sample: int
    rows: int = 1
    unit: str = "tokens"
    """What a slot is."""


class Format(ABC):
    """Lays samples out as segments, and collates a step and its pixels into a batch's entries."""

    limits: Limits
    facts: Mapping[str, Any]
    """Its settings, also those found outside the recipe. A saved state must agree with them."""
    patches = Patches()
    view_patch = 14
    """A view's sides are multiples of this."""
    view_normalisation = IMAGENET

    @abstractmethod
    def lay_out(self, sample: Sample, seed: int = 0, allowance: float = 1.0) -> tuple[Segment, ...]:
        """A sample's segments, with one empty segment of the encoder ``views`` where its views go.

        ``seed`` fixes its draws. Pictures and clips get about ``allowance`` of their usual slots.
        """

    def view_tokens(self, size: Size) -> int:
        """What one view adds to a sample's length."""
        raise NotImplementedError("this format refuses sources with views")

    def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
        """What takes that empty segment's place once the views are framed."""
        raise NotImplementedError("this format refuses sources with views")

    def waits_for_pixels(self, step: Step) -> bool:
        """Whether ``collate`` computes with the pixels. If not, it runs while they are being written."""
        return False

    @abstractmethod
    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]: ...

    @abstractmethod
    def filler(self, shape: Shape | None, device: torch.device) -> dict[str, Any]:
        """A batch without samples or loss, that still takes a model through each of its encoders."""
