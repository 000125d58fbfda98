"""Chooses the size to which a picture is resized for a model."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from dali_mm.core.media import ImageRef
from dali_mm.core.render import VIEWS, Normalisation, Patches, Render
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sections import MAX_SIDE, ImageOptions

_MAX_ASPECT_RATIO = 200
"""Qwen-VL's own processors refuse pictures with a greater aspect ratio than this."""


def picture_size(name: str, source: Size, options: ImageOptions, multiple: int, scale: float = 1.0) -> Size:
    """Returns the size to which a picture is resized, with sides that are multiples of ``multiple``.

    A ``scale`` below 1 reduces the area to about that fraction. ``name`` is used in error messages.
    """
    sides = Size(*options.size[::-1]) if options.size else source
    size = fit_area(name, sides, multiple, options.min_pixels, options.max_pixels)
    return shrunk(sides, size, multiple, scale, options.min_pixels)


def fit_area(
    name: str, sides: Size, multiple: int, min_pixels: int, max_pixels: int, frames: int = 1
) -> Size:
    """Returns the sides rounded to ``multiple``, and scaled if their area is outside the limits.

    The limits apply to the total number of pixels in ``frames`` images of that size.
    """
    if max(sides) > _MAX_ASPECT_RATIO * min(sides):
        raise DataError(f"{name}: one side is over {_MAX_ASPECT_RATIO} times the other", Reason.BAD_FILE)
    area = frames * sides[0] * sides[1]
    blocks = [round(side / multiple) for side in sides]
    rounded_area = frames * blocks[0] * blocks[1] * multiple**2
    if rounded_area > max_pixels:
        shrink = math.sqrt(area / max_pixels)
        blocks = [max(1, math.floor(side / shrink / multiple)) for side in sides]
    elif rounded_area < min_pixels:
        grow = math.sqrt(min_pixels / area)
        blocks = [math.ceil(side * grow / multiple) for side in sides]
    return Size(blocks[0] * multiple, blocks[1] * multiple)


def shrunk(sides: Size, size: Size, multiple: int, scale: float, min_pixels: int) -> Size:
    """Returns a size with about ``scale`` times the area of ``size``, and the aspect ratio of ``sides``.

    The area is not reduced below ``min_pixels``, and no side exceeds that of ``size``.
    """
    if scale >= 1:
        return size
    side_factor = math.sqrt(max(min_pixels, scale * size.width * size.height) / (sides.width * sides.height))
    width, height = (multiple * math.ceil(side * side_factor / multiple - 1e-9) for side in sides)
    return Size(min(width, size.width), min(height, size.height))


def require_one_size(recipe: ResolvedRecipe) -> None:
    """Raises ``RecipeError`` unless the recipe gives all pictures one size, as a plain pipeline needs."""
    if recipe.images.size is None:
        raise RecipeError(
            "images.size: a plain pipeline needs this key, because DALI's iterator requires all pictures to "
            "have one shape"
        )
    if recipe.packing.too_long == "shrink":
        raise RecipeError(
            "packing.too_long: 'shrink' gives pictures different sizes, but a plain pipeline needs them all "
            "to have one size"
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
    """Returns a render that resizes a whole picture bicubically, normalises it and cuts it into patches.

    Put the result among a segment's ``renders``. ``Format.collate`` then finds the patches of all pictures in
    ``pixels[output]``, as [patches, 3 * patch * patch]. The patches of a picture are in reading order, and
    each holds its channel, row and column. With ``patch`` equal to both sides, a picture is one patch.

    Args:
        image: A picture among a sample's parts. ``image.size`` has its ``width`` and ``height``.
        width: The new width, which must be a multiple of ``patch``.
        height: The new height, which must be a multiple of ``patch``.
        patch: The side of a square patch, in pixels. It must be the same for all pictures of one output.
        mean: The values that are subtracted from red, green and blue, which run from 0 to 1.
        std: The values that the channels are divided by after that.
        output: The name under which ``collate`` gets the pixels.
    """
    if not all(isinstance(number, Integral) for number in (width, height, patch)):
        raise RecipeError(
            f"resized: width, height and patch must be integers, not {width}, {height}, {patch}"
        )
    if not (patch >= 1 and all(patch <= side <= MAX_SIDE and side % patch == 0 for side in (width, height))):
        raise RecipeError(
            f"resized: the sides must be multiples of the patch of {patch}, and at most {MAX_SIDE}, "
            f"not {width}x{height}"
        )
    if np.shape(mean) != (3,) or np.shape(std) != (3,) or min(std) <= 0:
        raise RecipeError(
            f"resized: mean and std need three numbers each, and std above 0, not {mean}, {std}"
        )
    if output in (VIEWS, "depth", "mask", "points"):
        raise RecipeError(f"resized: the output name {output!r} is reserved for the views of scenes")
    normalisation = Normalisation((mean[0], mean[1], mean[2]), (std[0], std[1], std[2]))
    view = ViewMap.whole(image.size, Size(width, height))
    patches = Patches(patch, merge=1, frames=1)
    return Render(image, view, "cubic", normalisation, patches=patches, output=output)


def tiled_size(source: Size, tile: int, max_side: int, *, always_max_side: bool) -> Size:
    """Returns the size to which a picture is resized so that both sides are whole numbers of tiles.

    The arithmetic uses integers, because floating-point error would sometimes add a row of tiles.
    """
    long, short = max(source), min(source)
    new_long = max_side if always_max_side else min(max_side, tile * -(-long // tile))
    new_short = tile * -(-short * new_long // (long * tile))
    return Size(new_long, new_short) if source.width >= source.height else Size(new_short, new_long)


def budget_size(source: Size, patch: int, budget: int) -> Size:
    """Returns a size of at most ``budget`` whole patches, with about the aspect ratio of ``source``."""
    factor = math.sqrt(budget * patch**2 / (source.width * source.height))
    columns, rows = (math.floor(factor * side / patch) for side in source)
    if not (rows and columns):
        long_side_patches = min(max(source) // min(source), budget)
        columns, rows = (long_side_patches, 1) if source.width >= source.height else (1, long_side_patches)
    return Size(columns * patch, rows * patch)
