"""Pictures that are stretched or cropped to a square, as most image encoders take them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from dali_mm.core.media import ImageRef
from dali_mm.core.render import PICTURES, Filter, Normalisation, Patches, Render
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.packer.visuals import bounded

Offset = Callable[[int], int]
"""From the pixels that a side has to spare to those that are cut off before the square."""


def centred(spare: int) -> int:
    return spare // 2


@dataclass(frozen=True, slots=True)
class Squares:
    side: int
    filter: Filter
    normalisation: Normalisation
    short_side: int | None
    """What the shorter side is resized to before the crop. None stretches the whole picture instead."""

    @property
    def patches(self) -> Patches:
        return Patches(self.side, 1, 1)

    def resume_key(self) -> dict[str, Any]:
        """These settings as saved states hold them. The keys are part of the state format."""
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
        resized = square = Size(self.side, self.side)
        if self.short_side is not None:
            resized = Size(*(int(self.short_side * side / min(image.size)) for side in image.size))
        image = bounded(image, resized)
        left, top = offset(resized.width - self.side), offset(resized.height - self.side)
        x, y = image.size.width / resized.width, image.size.height / resized.height
        view = ViewMap(
            left * x, top * y, (left + self.side) * x, (top + self.side) * y, square, is_mirrored=mirrored
        )
        return Render(image, view, self.filter, self.normalisation, patches=self.patches, output=output)

    def stacked(
        self, rows: torch.Tensor | None, dtype: torch.dtype, device: torch.device, blanks: int = 0
    ) -> torch.Tensor:
        """[N, 3, side, side] from the graph's rows; without any, that many zero images."""
        if rows is None:
            return torch.zeros(blanks, 3, self.side, self.side, dtype=dtype, device=device)
        return rows.to(device).view(-1, 3, self.side, self.side)
