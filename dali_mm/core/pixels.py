"""What the graph hands to a format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dali_mm.core.recipe import OutputOptions
from dali_mm.core.step import Shape


@dataclass(frozen=True, slots=True)
class ViewTensors:
    """A step's D views, in the order of their Renders. None is what the recipe omits."""

    colour: torch.Tensor
    """[D, 3, H, W] of the recipe's type, normalised unless that is uint8"""
    depth: torch.Tensor | None = None
    """float32 [D, H, W], metres, 0 under a false mask"""
    mask: torch.Tensor | None = None
    """bool [D, H, W]"""
    points: torch.Tensor | None = None
    """float32 [D, H, W, 3], in the world's frame"""

    @classmethod
    def blank(cls, shape: Shape, outputs: OutputOptions, device: torch.device) -> "ViewTensors":
        views, (width, height) = shape
        depth = torch.zeros(views, height, width, dtype=torch.float32, device=device)
        every = {"depth": depth, "mask": depth.bool(), "points": depth.new_zeros(views, height, width, 3)}
        colour = depth.new_zeros(views, 3, height, width, dtype=pixel_type(outputs))
        return cls(colour, **{name: every[name] for name in outputs.geometry})


def pixel_type(outputs: OutputOptions) -> torch.dtype:
    found: torch.dtype = getattr(torch, outputs.pixels)
    return found


def present(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}


@dataclass(frozen=True, slots=True)
class Pixels:
    """What the graph made of a step's Renders. All but views are [all patches, row length]."""

    views: ViewTensors | None = None
    pictures: torch.Tensor | None = None
    clips: torch.Tensor | None = None
    second_views: torch.Tensor | None = None
