"""The size at which Qwen-VL's encoder sees a picture."""

import math
from typing import Literal

from dali_mm.core.recipe import ImageOptions, Recipe
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Size

_MOST_SIDE_RATIO = 200
"""Qwen-VL's own processors refuse more."""


def picture_size(
    name: str, source: Size, options: ImageOptions, multiple: int, allowance: float = 1.0
) -> Size:
    sides = Size(*options.size[::-1]) if options.size else source
    size = fit_area(name, sides, multiple, options.min_pixels, options.max_pixels)
    return shrunk(sides, size, multiple, allowance, options.min_pixels)


def fit_area(name: str, sides: Size, multiple: int, least: int, most: int, frames: int = 1) -> Size:
    """Sides rounded to ``multiple``, scaled so that ``frames`` such images have pixels within limits."""
    if max(sides) > _MOST_SIDE_RATIO * min(sides):
        raise DataError(f"{name}: one side is over {_MOST_SIDE_RATIO} times the other", Reason.BAD_FILE)
    area = frames * sides[0] * sides[1]
    blocks = [round(side / multiple) for side in sides]
    rounded_area = frames * blocks[0] * blocks[1] * multiple**2
    if rounded_area > most:
        shrink = math.sqrt(area / most)
        blocks = [max(1, math.floor(side / shrink / multiple)) for side in sides]
    elif rounded_area < least:
        grow = math.sqrt(least / area)
        blocks = [math.ceil(side * grow / multiple) for side in sides]
    return Size(blocks[0] * multiple, blocks[1] * multiple)


def shrunk(sides: Size, size: Size, multiple: int, allowance: float, least: int) -> Size:
    """About ``allowance`` of ``size``, in the proportions of ``sides`` and of ``least`` pixels or more."""
    if allowance >= 1:
        return size
    scale = math.sqrt(max(least, allowance * size.width * size.height) / (sides.width * sides.height))
    width, height = (multiple * math.ceil(side * scale / multiple - 1e-9) for side in sides)
    return Size(min(width, size.width), min(height, size.height))


def require_one_size(recipe: Recipe) -> Literal[True]:
    if recipe.images.size is None:
        raise RecipeError("images.size: a plain pipeline needs it, as DALI's iterator wants one shape")
    if recipe.packing.too_long == "shrink":
        raise RecipeError(
            "packing.too_long: 'shrink' gives pictures several sizes; a plain pipeline needs one"
        )
    return True
