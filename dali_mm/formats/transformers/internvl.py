"""InternVL: a picture is stretched over the grid of tiles nearest its shape, and a thumbnail follows."""

from pydantic import PositiveInt, model_validator
from typing_extensions import Self

from dali_mm.formats.common.fitting import stretched
from dali_mm.formats.common.processor_settings import PixelSettings, Square
from dali_mm.formats.transformers.tile_family import TileFamily
from dali_mm.formats.transformers.tiles import Layout
from dali_mm.geometry.camera import Size


class _Settings(PixelSettings):
    size: Square
    crop_to_patches: bool
    min_patches: PositiveInt
    max_patches: PositiveInt

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        if self.min_patches > self.max_patches:
            raise ValueError(f"min_patches ({self.min_patches}) is above max_patches ({self.max_patches})")
        return self


class InternVL(TileFamily):
    """The InternVL family. The tiles of its videos stand among those of its pictures."""

    name = "internvl"
    model_names = ("internvl", "InternVLProcessor")
    grounding = "internvl"
    takes_video = True
    settings_type = _Settings

    def layout(self, size: Size, scale: float, is_alone: bool) -> Layout:
        """Returns a grid of tiles and a thumbnail, or only the thumbnail if the grid would have one tile."""
        from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

        tile, settings = Size(self.side, self.side), self.settings
        columns = rows = 1
        if settings.crop_to_patches:
            most = max(1, int(settings.max_patches * scale))
            columns, rows = get_optimal_tiled_canvas(size[::-1], tile, min(settings.min_patches, most), most)
        if columns * rows == 1:
            return Layout((stretched(size, tile),), tile, {"num_patches": [1]})
        grid = Size(columns * self.side, rows * self.side)
        return Layout(
            (stretched(size, grid), stretched(size, tile)), grid, {"num_patches": [columns * rows + 1]}
        )
