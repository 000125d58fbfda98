"""Pictures that are stretched or cropped to a square, as most image encoders take them."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from dali_mm.core.media import ImageRef
from dali_mm.core.render import PICTURES, Filter, Normalisation, Patches, Render
from dali_mm.formats.common.fitting import Offset, centred, cropped
from dali_mm.geometry.camera import Size


@dataclass(frozen=True, slots=True)
class Squares:
    """The settings that turn a picture into a normalised square of ``side`` pixels."""

    side: int
    filter: Filter
    normalisation: Normalisation
    short_side: int | None
    """The shorter side is resized to this many pixels before the crop. With None, the whole picture is
    stretched to the square instead."""

    @property
    def patches(self) -> Patches:
        """The patch layout, in which each square is a single patch."""
        return Patches(self.side, 1, 1)

    def resume_key(self) -> dict[str, Any]:
        """Returns these settings as a saved state stores them. The keys are part of the state format."""
        return {
            "side": self.side,
            "filter": self.filter,
            "normalisation.mean": self.normalisation.mean,
            "normalisation.std": self.normalisation.std,
            "short_side": self.short_side,
        }

    def render(
        self,
        image: ImageRef,
        offset: Offset = centred,
        *,
        mirrored: bool = False,
        output: str = PICTURES,
    ) -> Render:
        """Returns the render that makes a square of the picture. ``offset`` positions the crop."""
        resized = square = Size(self.side, self.side)
        if self.short_side is not None:
            resized = Size(*(int(self.short_side * side / min(image.size)) for side in image.size))
        view = replace(cropped(image.size, resized, square, offset).view, is_mirrored=mirrored)
        return Render(image, view, self.filter, self.normalisation, patches=self.patches, output=output)

    def stacked(
        self, rendered: torch.Tensor | None, dtype: torch.dtype, device: torch.device, blanks: int = 0
    ) -> torch.Tensor:
        """Returns the rendered squares as [N, 3, side, side], or ``blanks`` zero images if there are none."""
        if rendered is None:
            return torch.zeros(blanks, 3, self.side, self.side, dtype=dtype, device=device)
        return rendered.to(device).view(-1, 3, self.side, self.side)
