"""LLaVA-NeXT: a thumbnail, and then the picture on the grid of tiles that suits it best, with black bars."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt, model_validator
from torch.nn.utils.rnn import pad_sequence
from typing_extensions import Self

from dali_mm.formats.common.fitting import letterboxed, stretched
from dali_mm.formats.common.processor_settings import PixelSettings
from dali_mm.formats.transformers.tile_family import TileFamily
from dali_mm.formats.transformers.tiles import Layout, TileSegment, shape_only_array, tile_segments
from dali_mm.geometry.camera import Size


class _Settings(PixelSettings):
    image_grid_pinpoints: tuple[tuple[PositiveInt, PositiveInt], ...]

    @model_validator(mode="after")
    def _gives_whole_tiles(self) -> Self:
        side = self.size.square_side
        if side is None or self.crop_size.height not in (None, side):
            raise ValueError("size: must be a square, and the same as any crop_size")
        if any(length % side for grid in self.image_grid_pinpoints for length in grid):
            raise ValueError(
                f"image_grid_pinpoints: each side must be a multiple of the size, which is {side}"
            )
        return self


class LlavaNext(TileFamily):
    """The LLaVA-NeXT family. The model derives a picture's grid from its entry in ``image_sizes``."""

    name = "llava_next"
    model_names: ClassVar[tuple[str, ...]] = ("llava_next", "LlavaNextProcessor")
    settings_type = _Settings

    def tile_side(self) -> int:
        """Returns the side of a tile in pixels."""
        if hasattr(self.processor.hf, "patch_size"):
            self.require_patch_size()
        return super().tile_side()

    def layout(self, size: Size, scale: float, is_alone: bool) -> Layout:
        """Returns a thumbnail and a grid. A shrunk picture gets those of a smaller picture of its shape."""
        from transformers.image_processing_utils import get_patch_output_size, select_best_resolution

        stated = Size(*(math.ceil(side * math.sqrt(scale)) for side in size)) if scale < 1 else size
        if min(stated) < min(self.side // 2, *size):  # Rounding would distort a very small size.
            stated = Size(*(round(side * min(1, self.side // 2 / min(size))) for side in size))
        grid = select_best_resolution(stated[::-1], self.settings.image_grid_pinpoints)
        height, width = get_patch_output_size(
            shape_only_array(3, stated.height, stated.width), grid, "channels_first"
        )
        resized = Size(width, height)
        placements = (
            stretched(size, Size(self.side, self.side)),
            letterboxed(size, resized, Size(*grid[::-1])),
        )
        return Layout(placements, resized, self.image_inputs(stated, 1))

    def image_inputs(self, size: Size, pictures: int) -> dict[str, Any]:
        """Returns what the processor reads to count the tokens of one of a sample's ``pictures``."""
        return {
            "image_sizes": [(size.height, size.width)],
            "pixel_values": shape_only_array(1, 1, 3, self.side, self.side),
            "batch_num_images": [pictures],
        }

    def copies_pixels(self, sequences: int) -> bool:
        """Returns True, since pictures with fewer tiles are padded."""
        return True

    def tile_entries(self, tiles: torch.Tensor, sequences: list[list[TileSegment]]) -> dict[str, Any]:
        """Returns ``pixel_values`` [pictures, tiles, 3, side, side] and ``image_sizes``."""
        pictures = tile_segments(sequences)
        sizes = [picture.layout.image_inputs["image_sizes"][0] for picture in pictures if picture.layout]
        values = pad_sequence(list(tiles.split([picture.tiles for picture in pictures])), batch_first=True)
        return {"pixel_values": values, "image_sizes": torch.tensor(sizes)}

    def read_tiles(self, batch: Mapping[str, Any], sequences: list[list[TileSegment]]) -> list[torch.Tensor]:
        """Undoes ``tile_entries``: returns the tiles of each picture."""
        pictures = tile_segments(sequences)
        return [row[: picture.tiles] for row, picture in zip(batch["pixel_values"], pictures, strict=True)]
