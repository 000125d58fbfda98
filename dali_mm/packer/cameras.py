"""What formats with views have in common."""

from collections.abc import Sequence

import numpy as np

from dali_mm.core.options import is_off_default
from dali_mm.core.recipe import Recipe
from dali_mm.core.render import Render
from dali_mm.core.step import Shape
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Camera, Floats
from dali_mm.sources import contents


def check_view_size(recipe: Recipe, patch: int) -> None:
    if recipe.views.area is not None and "scene_qa" not in contents(recipe):
        if is_off_default(recipe, "views.size"):
            raise RecipeError("views.size: `area` sets the size of the views, so give only one of the two")
    elif recipe.views.area is not None and "scenes" not in contents(recipe):
        raise RecipeError("views.area: it applies to sources of kind 'scenes', and the recipe has none")
    elif recipe.views.size % patch:
        raise RecipeError(f"views.size: must be a multiple of {patch}, not {recipe.views.size}")


def view_cameras(renders: Sequence[Render]) -> tuple[Floats, Floats]:
    """Poses [D, 4, 4] and intrinsics [D, 3, 3] of the views among the Renders."""
    views = [render.geometry for render in renders if render.geometry]
    poses = np.array([view.pose for view in views]).reshape(-1, 4, 4)
    return poses, np.array([view.camera.matrix() for view in views])


def blank_cameras(shape: Shape) -> tuple[Floats, Floats]:
    """The same for a filler: cameras that can be inverted."""
    width, height = shape.size
    k = Camera(width, width, (width - 1) / 2, (height - 1) / 2, shape.size).matrix()
    return np.tile(np.eye(4), (shape.views, 1, 1)), np.tile(k, (shape.views, 1, 1))
