"""Keeps a learnt model's media within the recipe's limits, by telling its processor of a smaller size."""

import math

from dali_mm.core.overrides import Overrides
from dali_mm.formats.transformers.processor_calls import Medium, Plan
from dali_mm.geometry.camera import Size
from dali_mm.recipe.resolved import ResolvedRecipe

_MIN_SIDE = 32


def within_limits(medium: Medium, recipe: ResolvedRecipe, overrides: Overrides | None) -> Medium:
    """Returns the medium at a size that the recipe and the row allow. The recipe's defaults do not apply."""
    overrides, section = overrides or Overrides(), recipe.videos if medium.frames else recipe.images
    least, most = (
        getattr(overrides, key) or (getattr(section, key) if key in section.model_fields_set else None)
        for key in ("min_pixels", "max_pixels")
    )
    if medium.frames and overrides.total_pixels:
        most = min(most or math.inf, overrides.total_pixels * 2 / len(medium.frames.indexes))
    if overrides.height and overrides.width:
        return medium._replace(size=Size(overrides.width, overrides.height))
    if recipe.images.size and not medium.frames:
        return medium._replace(size=Size(*recipe.images.size[::-1]))
    return with_area(medium, min(max(math.prod(medium.size), least or 0), most or math.inf))


def with_area(medium: Medium, area: float) -> Medium:
    """Returns the medium with its shape and about so many pixels, but with no tiny side."""
    size = medium.size
    factor = max(math.sqrt(area / math.prod(size)), min(1, _MIN_SIDE / min(size)))
    return medium._replace(size=Size(*(max(1, int(side * factor)) for side in size)))


def largest_resize(plan: Plan) -> Size:
    """Returns the largest size to which the whole medium is resized."""
    return max((size for size, _ in plan.resizes), key=math.prod)
