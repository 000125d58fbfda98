"""The settings of a Hugging Face image processor that makes squares, such as CLIP's or SigLIP's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dali_mm.core.recipe import MAX_SIDE
from dali_mm.core.render import UNIT, Filter, Normalisation
from dali_mm.errors import RecipeError
from dali_mm.packer.squares import Squares
from dali_mm.storage.models import locate_model, read_model_json

_USUAL = {
    "do_resize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    **dict.fromkeys(
        (
            "do_pad",
            "include_top",
            "rescale_offset",
            "do_image_splitting",
            "crop_to_patches",
            "do_flip_channel_order",
        ),
        False,
    ),
    **dict.fromkeys(("image_grid_pinpoints", "crop_pct")),
}
_FILTERS: dict[int, Filter] = {1: "lanczos", 2: "linear", 3: "cubic"}


def squares_of(processor: Any, folder: Path) -> Squares:
    """From a processor, its settings, or the name or folder of a model that has one."""
    settings = processor.to_dict() if hasattr(processor, "to_dict") else processor
    if isinstance(processor, str | Path):
        place = locate_model("format.processor", str(processor), folder)
        nested = read_model_json(place, "processor_config.json").get("image_processor")
        settings = nested or read_model_json(place, "preprocessor_config.json")
    try:
        return _squares({key: value for key, value in settings.items() if value is not None})
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise RecipeError(f"format.processor: not an image processor that makes squares: {cause}") from None


def _squares(settings: Mapping[str, Any]) -> Squares:
    size, crops = settings["size"], settings.get("do_center_crop", "crop_size" in settings)
    for key, usual in _USUAL.items():
        if (value := settings.get(key, usual)) != usual and not (
            key == "rescale_factor" and abs(value * 255 - 1) < 1e-6
        ):
            raise ValueError(f"{key} is {value}, which is not supported")
    short = (size if crops else None) if isinstance(size, int) else size.get("shortest_edge")
    side = _side(settings["crop_size"] if crops else size)
    if not 1 <= side <= (short or side) <= MAX_SIDE:
        raise ValueError(f"its square must be from 1 to {MAX_SIDE} pixels, and within its size of {size}")
    if not short and _side(size) != side:
        raise ValueError(
            f"it must stretch to its square, or crop that from a resized short side; size is {size}"
        )
    if (resample := int(settings.get("resample", 3))) not in _FILTERS:
        raise ValueError(f"resample is {resample}, and must be bilinear, bicubic or Lanczos")
    normalises = settings.get("do_normalize", True)
    normalisation = Normalisation.of(settings["image_mean"], settings["image_std"]) if normalises else UNIT
    return Squares(side, _FILTERS[resample], normalisation, short)


def _side(size: Any) -> int:
    if isinstance(size, int):
        return size
    if size["height"] != size["width"]:
        raise ValueError(f"its size is {size}")
    return int(size["height"])
