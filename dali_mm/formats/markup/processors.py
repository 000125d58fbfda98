"""The settings of a Hugging Face image processor that makes square pictures, such as CLIP's or SigLIP's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator
from typing_extensions import Self

from dali_mm.formats.common.processor_settings import (
    PixelSettings,
    Resampling,
    saved_settings,
)
from dali_mm.formats.common.squares import Squares
from dali_mm.recipe.sections import MAX_SIDE
from dali_mm.storage.models import locate_model

_ERROR_PREFIX = "format.processor: not an image processor that makes squares"


class _SquareSettings(PixelSettings):
    resample: Resampling = 3

    # Any other value of these keys gives pixels that this format cannot make.
    do_pad: Literal[False] = False
    include_top: Literal[False] = False
    rescale_offset: Literal[False] = False
    do_image_splitting: Literal[False] = False
    crop_to_patches: Literal[False] = False
    do_pan_and_scan: Literal[False] | None = False
    do_flip_channel_order: Literal[False] = False
    image_grid_pinpoints: None = None
    crop_pct: None = None

    follows_crop = True

    @model_validator(mode="before")
    @classmethod
    def _as_usual(cls, saved: Any) -> Any:
        """Rewrites sizes that are one number, and steps that are turned off, whose values may be anything."""
        if not isinstance(saved, Mapping):
            return saved
        settings = {key: value for key, value in saved.items() if value is not None}
        if not settings.setdefault("do_center_crop", "crop_size" in settings):
            settings.pop("crop_size", None)
        if settings.get("do_normalize") is False:
            settings |= {"do_normalize": True, "image_mean": 0, "image_std": 1}
        if isinstance(size := settings.get("size"), int | float):
            settings["size"] = (
                {"shortest_edge": size} if settings["do_center_crop"] else {"height": size, "width": size}
            )
        if isinstance(size := settings.get("crop_size"), int | float):
            settings["crop_size"] = {"height": size, "width": size}
        return settings

    @model_validator(mode="after")
    def _makes_squares(self) -> Self:
        self.squares()
        return self

    def squares(self) -> Squares:
        """Returns the equivalent ``Squares``, or raises ``ValueError`` if there is none."""
        square, short_side = self.crop_size if self.do_center_crop else self.size, self.size.shortest_edge
        if (side := square.height) is None or side != square.width:
            raise ValueError(f"its {'crop_size' if self.do_center_crop else 'size'} must be a square")
        if short_side is None and self.size.square_side != side:
            raise ValueError("it must stretch a picture to its square, or crop that from a resized picture")
        if short_side is not None and not side <= short_side <= MAX_SIDE:
            raise ValueError(f"its square of {side} pixels must lie within its size of {short_side}")
        return Squares(side, self.filter, self.normalisation, short_side)


def squares_of(processor: Any, folder: Path) -> Squares:
    """Returns the resizing, cropping and normalisation that an image processor applies.

    ``processor`` is a processor, its settings as a dict, or the name or folder of a model that has one.
    """
    if isinstance(processor, str | Path):
        settings = saved_settings(locate_model("format.processor", str(processor), folder), "image")
    else:
        settings = processor.to_dict() if hasattr(processor, "to_dict") else processor
    return _SquareSettings.parse(settings, _ERROR_PREFIX).squares()
