"""LLaVA: a picture becomes one square, by a centre crop, by padding or by stretching."""

from pydantic import model_validator
from typing_extensions import Self

from dali_mm.core.render import Patches
from dali_mm.errors import RecipeError
from dali_mm.formats.common.fitting import cropped, padded_to_square
from dali_mm.formats.common.processor_settings import PixelSettings
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.tile_family import TileFamily
from dali_mm.formats.transformers.tiles import Layout, shape_only_array
from dali_mm.geometry.camera import Size


class _Settings(PixelSettings):
    do_pad: bool = False

    follows_crop = True

    @property
    def side(self) -> int | None:
        """The side of the result, or None if that is not a square of one size."""
        sides = self.crop_size if self.do_center_crop else self.size
        return sides.height if sides.height == sides.width else None

    @model_validator(mode="after")
    def _gives_one_square(self) -> Self:
        size = self.size
        if self.side is None:
            key = "crop_size" if self.do_center_crop else "size"
            raise ValueError(f"{key}: needs a height and a width that are equal")
        if size.longest_edge or (size.shortest_edge or min(size.height or 0, size.width or 0)) < self.side:
            raise ValueError("size: needs a shortest_edge, or a height and a width, of at least crop_size")
        return self


class Llava(TileFamily):
    """The family of LLaVA-1.5, and of the models that share its class."""

    name = "llava"
    model_names = ("llava", "LlavaProcessor")
    settings_type = _Settings
    takes_borders = False

    @classmethod
    def recognises(cls, files: ModelFiles) -> bool:
        """Returns whether the model is a LLaVA. Pixtral has the same model type, but Mistral 3's inputs."""
        return super().recognises(files) and files.vision_type != "pixtral"

    def tile_side(self) -> int:
        """Returns the side of the square in pixels."""
        self.require_patch_size()
        if self._pads and self.settings.size.square_side != self.settings.side:
            raise RecipeError(f"{self.files.unusable_settings}: do_pad: crop_size must equal size")
        return int(self.settings.side)

    def layout(self, size: Size, scale: float, is_alone: bool) -> Layout:
        """Returns one square, whatever the scale."""
        square, sides = Size(self.side, self.side), self.settings.size
        inputs = {"pixel_values": [shape_only_array(3, self.side, self.side)]}
        if self._pads:
            placement = padded_to_square(size, self.side, self.settings.mean_colour)
            return Layout((placement,), placement.view.size, inputs)
        if sides.shortest_edge:
            resized = Size(*(int(sides.shortest_edge * side / min(size)) for side in size))
        else:
            resized = Size(sides.width, sides.height)
        return Layout((cropped(size, resized, square),), resized, inputs)

    def plain_pipeline_patches(self) -> Patches:
        """Returns the layout of one square. Raises ``RecipeError`` if pictures are padded."""
        return super().plain_pipeline_patches() if self._pads else self.patches

    @property
    def _pads(self) -> bool:
        """Whether pictures are padded to a square. In other image processors ``do_pad`` pads a batch."""
        return bool(self.settings.do_pad and hasattr(self.processor.hf.image_processor, "pad_to_square"))
