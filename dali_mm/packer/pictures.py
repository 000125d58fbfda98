"""The size at which a model sees a picture."""

import math
from collections.abc import Sequence

from dali_mm.core.media import ImageRef
from dali_mm.core.render import VIEWS, Normalisation, Patches, Render
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sections import MAX_SIDE, ImageOptions

_MOST_SIDE_RATIO = 200
"""Qwen-VL's own processors refuse more."""


def picture_size(name: str, source: Size, options: ImageOptions, multiple: int, scale: float = 1.0) -> Size:
    sides = Size(*options.size[::-1]) if options.size else source
    size = fit_area(name, sides, multiple, options.min_pixels, options.max_pixels)
    return shrunk(sides, size, multiple, scale, options.min_pixels)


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


def shrunk(sides: Size, size: Size, multiple: int, scale: float, least: int) -> Size:
    """About ``scale`` of ``size``, in the proportions of ``sides`` and of ``least`` pixels or more."""
    if scale >= 1:
        return size
    side_factor = math.sqrt(max(least, scale * size.width * size.height) / (sides.width * sides.height))
    width, height = (multiple * math.ceil(side * side_factor / multiple - 1e-9) for side in sides)
    return Size(min(width, size.width), min(height, size.height))


def require_one_size(recipe: Recipe) -> None:
    if recipe.images.size is None:
        raise RecipeError("images.size: a plain pipeline needs it, as DALI's iterator wants one shape")
    if recipe.packing.too_long == "shrink":
        raise RecipeError(
            "packing.too_long: 'shrink' gives pictures several sizes; a plain pipeline needs one"
        )


def resized(
    image: ImageRef,
    width: int,
    height: int,
    *,
    patch: int,
    mean: Sequence[float] = (0.0, 0.0, 0.0),
    std: Sequence[float] = (1.0, 1.0, 1.0),
    output: str = "pixel_values",
) -> Render:
    """Asks for a whole picture to be resized bicubically, normalised and cut into square patches.

    Put the result among a segment's ``renders``. ``Format.collate`` then finds the patches of all pictures in
    ``pixels[output]``, as [patches, 3 * patch * patch]. The patches of a picture are in reading order, and
    each holds its channel, row and column. With ``patch`` equal to both sides, a picture is one patch.

    Args:
        image: A picture among a sample's parts. ``image.size`` has its ``width`` and ``height``.
        width: The new width, which must be a multiple of ``patch``.
        height: The new height, which must be a multiple of ``patch``.
        patch: The side of a patch. It must be the same for all pictures of one output.
        mean: It is subtracted from red, green and blue, which run from 0 to 1.
        std: The channels are then divided by it.
        output: The name under which ``collate`` gets the pixels.
    """
    if not (patch >= 1 and all(patch <= side <= MAX_SIDE and side % patch == 0 for side in (width, height))):
        raise RecipeError(
            f"resized: the sides must be multiples of the patch of {patch}, and at most {MAX_SIDE}, "
            f"not {width}x{height}"
        )
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise RecipeError(
            f"resized: mean and std need three numbers each, and std above 0, not {mean}, {std}"
        )
    if output in (VIEWS, "depth", "mask", "points"):
        raise RecipeError(f"resized: the output name {output!r} is kept for the views of scenes")
    normalisation = Normalisation((mean[0], mean[1], mean[2]), (std[0], std[1], std[2]))
    view, patches = ViewMap.whole(image.size, Size(width, height)), Patches(patch, merge=1, frames=1)
    return Render(image, view, "cubic", normalisation, patches=patches, output=output)
