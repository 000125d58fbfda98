"""Gemma 3: a picture is stretched to one square, and its tokens attend to each other in both directions."""

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

from dali_mm.core.readback import Integers
from dali_mm.core.render import Patches
from dali_mm.formats.common.fitting import Fit, stretched
from dali_mm.formats.common.processor_settings import PixelSettings, Square
from dali_mm.formats.transformers.family import SegmentLists
from dali_mm.formats.transformers.tile_family import TileFamily
from dali_mm.formats.transformers.tiles import Layout
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap


class _Settings(PixelSettings):
    size: Square
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: PositiveInt
    pan_and_scan_max_num_crops: PositiveInt
    pan_and_scan_min_ratio_to_activate: PositiveFloat


class Gemma3(TileFamily):
    """The Gemma 3 family."""

    name = "gemma3"
    model_names = ("gemma3", "Gemma3Processor")
    settings_type = _Settings

    @property
    def keeps_samples_apart(self) -> bool:
        """False, because in a packed sequence the sliding-window layers misplace the pictures' blocks.

        They look a token's block up by its position in its sample, so every sample gets those of the first.
        """
        return False

    def slot_tokens(self) -> tuple[str, ...]:
        """Returns the slot token, which is not the marker that the chat template writes."""
        return (self.processor.hf.tokenizer.image_token,)

    def layout(self, size: Size, scale: float, is_alone: bool) -> Layout:
        """Returns one square, and with pan and scan one more for each crop along the longer side."""
        square = Size(self.side, self.side)
        placements, left, top = [stretched(size, square)], 0, 0
        for width, height in self._crop_sizes(size, scale):
            placements.append(Fit(ViewMap(left, top, left + width, top + height, square)))
            left, top = (left + width, 0) if size.width >= size.height else (0, top + height)
        return Layout(tuple(placements), square, {"num_crops": [len(placements) - 1]})

    def token_entries(self, samples: SegmentLists, sequences: int) -> dict[str, Integers]:
        """Also returns ``token_type_ids``, without which a picture's tokens would attend only backwards."""
        entries = super().token_entries(samples, sequences)
        return entries | {"token_type_ids": (entries["input_ids"] == self.slot_ids[0]).astype(np.int64)}

    def plain_pipeline_patches(self) -> Patches:
        """Returns the layout of one square. Raises ``RecipeError`` with pan and scan."""
        return super().plain_pipeline_patches() if self.settings.do_pan_and_scan else self.patches

    def _crop_sizes(self, size: Size, scale: float) -> list[Size]:
        settings = self.settings
        most = int((settings.pan_and_scan_max_num_crops + 1) * min(scale, 1)) - 1
        if not settings.do_pan_and_scan or (scale < 1 and most < 2):
            return []
        crops = self.processor.hf.image_processor.pan_and_scan_batched(
            torch.empty(size.height, size.width, device="meta"),
            settings.pan_and_scan_min_crop_size,
            most,
            settings.pan_and_scan_min_ratio_to_activate,
        )
        return [Size(*crop.shape[::-1]) for crop in crops]
