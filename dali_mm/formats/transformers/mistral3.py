"""Mistral 3 and Pixtral: the whole picture at a size of its own, with a token that ends each row."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from dali_mm.formats.common.fitting import stretched
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.tile_family import TileFamily
from dali_mm.formats.transformers.tiles import Layout, TileSegment, shape_only_array, tile_segments
from dali_mm.geometry.camera import Size


class Mistral3(TileFamily):
    """The Mistral 3 family. Its tiles are the squares that become one token, and the batch rejoins them."""

    name = "mistral3"
    model_names = ("mistral3", "PixtralProcessor")

    @classmethod
    def recognises(cls, files: ModelFiles) -> bool:
        """Returns whether the model is a Mistral 3, or a Pixtral, whose model type is LLaVA's."""
        return super().recognises(files) or (files.model_name, files.vision_type) == ("llava", "pixtral")

    def tile_side(self) -> int:
        """Returns the side, in pixels, of the square of patches that becomes one token."""
        return int(self.processor.hf.patch_size * self.processor.hf.spatial_merge_size)

    def layout(self, size: Size, scale: float, is_alone: bool) -> Layout:
        """Returns the picture within the processor's limit, with its sides rounded up to whole tokens."""
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        sides = self.settings.size
        limits: tuple[int, ...] = (
            (sides.longest_edge,) * 2 if sides.longest_edge else (sides.height, sides.width)
        )
        if scale < 1:
            # The model fails on a batch whose pictures have only one token in all.
            limits = tuple(
                max(2 * self.side, int(min(limit, max(size)) * math.sqrt(scale))) for limit in limits
            )
        picture = shape_only_array(3, size.height, size.width)
        rounded = get_resize_output_image_size(picture, limits, self.side, "channels_first")
        height, width = (max(self.side, side) for side in rounded)
        resized = Size(width, height)
        return Layout((stretched(size, resized),), resized, {"image_sizes": [(height, width)]})

    def copies_pixels(self, sequences: int) -> bool:
        """Returns True, since all pictures are padded to the size of the largest."""
        return True

    def tile_entries(self, tiles: torch.Tensor, sequences: list[list[TileSegment]]) -> dict[str, Any]:
        """Returns ``pixel_values`` [pictures, 3, greatest height, greatest width] and ``image_sizes``."""
        pictures = tile_segments(sequences)
        sizes = torch.tensor([picture.layout.resized[::-1] for picture in pictures if picture.layout])
        values = tiles.new_zeros(len(pictures), 3, *sizes.amax(0).tolist())
        sources = tiles.split([picture.tiles for picture in pictures])
        for target, source in zip(self._as_tiles(values, sizes), sources, strict=True):
            target.copy_(source.view(target.shape))
        return {"pixel_values": values, "image_sizes": sizes}

    def read_tiles(self, batch: Mapping[str, Any], sequences: list[list[TileSegment]]) -> list[torch.Tensor]:
        """Undoes ``tile_entries``: returns the tiles of each picture."""
        return [tiles.flatten(0, 1) for tiles in self._as_tiles(batch["pixel_values"], batch["image_sizes"])]

    def _as_tiles(self, values: torch.Tensor, sizes: torch.Tensor) -> list[torch.Tensor]:
        """Returns a view [rows, columns, 3, side, side] of each padded picture."""
        side = self.side
        return [
            picture[:, :height, :width].unfold(1, side, side).unfold(2, side, side).movedim(0, 2)
            for picture, (height, width) in zip(values, sizes.tolist(), strict=True)
        ]
