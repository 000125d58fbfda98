"""What the planner and the loader ask of a batch format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch

from dali_mm.core.pixels import Pixels
from dali_mm.core.recipe import PackingOptions
from dali_mm.core.render import IMAGENET, Patches, Render
from dali_mm.core.sample import Sample
from dali_mm.core.seeds import Key
from dali_mm.core.step import Segment, Shape, Step
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Size


@dataclass(frozen=True, slots=True)
class Capacity:
    """The slots of a packed row and of one sample, and the rows of a batch."""

    row: int
    sample: int
    rows: int = 1
    unit: str = "tokens"
    """What a slot is."""
    images: int | None = None
    """Pictures in a row, however many tiles or patches each has."""
    sample_images: int | None = None
    pixels: int | None = None
    """In all pictures and clips of a step."""
    is_packed: bool = True
    """Whether a row may hold several samples."""

    @classmethod
    def of(
        cls, packing: PackingOptions, tokens: int, *, reserved: int = 0, is_packed: bool = True
    ) -> "Capacity":
        """``tokens`` is the format's default budget. It keeps ``reserved`` of each row for itself."""
        row, images = (packing.max_tokens or tokens) - reserved, packing.max_images
        counts = [count for count in (packing.max_sample_images, images) if count is not None]
        sample, sample_images = min(packing.max_sample_tokens or row, row), min(counts, default=None)
        return cls(row, sample, packing.rows, "tokens", images, sample_images, packing.max_pixels, is_packed)


class Format(ABC):
    """Lays samples out as segments, and collates a step and its pixels into a batch's entries."""

    limits: Capacity
    facts: Mapping[str, Any] = MappingProxyType({})
    """Its settings, also those found outside the recipe. A saved state must agree with them."""
    refuses: tuple[str, ...] = ()
    """Keys of the recipe that it would not honour, dotted. They must keep their defaults."""
    ignores: tuple[str, ...] = ()
    """Keys about what it does not have. They are only warned of, so that formats can share a recipe."""
    patches = Patches()
    view_patch = 14
    """A view's sides are multiples of this."""
    view_normalisation = IMAGENET

    @abstractmethod
    def lay_out(self, sample: Sample, key: Key = (), allowance: float = 1.0) -> tuple[Segment, ...]:
        """A sample's segments, with one empty segment of the encoder ``views`` where its views go.

        ``key`` fixes its draws. Pictures and clips get about ``allowance`` of their usual slots.
        """

    def view_tokens(self, size: Size) -> int:
        """What one view adds to a sample's length."""
        raise NotImplementedError("this format refuses sources with views")

    def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
        """What takes that empty segment's place once the views are framed."""
        raise NotImplementedError("this format refuses sources with views")

    def has_uniform_pictures(self) -> bool:
        """Whether it has pictures, for a plain pipeline. Raises if they can differ in size."""
        raise RecipeError("format: its pictures differ in size, and a plain pipeline needs one")

    def waits_for_pixels(self, step: Step) -> bool:
        """Whether ``collate`` computes with the pixels. If not, it runs while they are being written."""
        return False

    @abstractmethod
    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]: ...

    @abstractmethod
    def filler(self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]) -> dict[str, Any]:
        """A batch without samples or loss, that still takes a model through each of its encoders.

        ``examples`` holds a sample of each source.
        """
