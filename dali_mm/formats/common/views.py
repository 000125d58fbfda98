"""Functions shared by the formats whose batches hold views of scenes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dali_mm.core.notice import Notice
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.raster import blank_raster
from dali_mm.core.render import VIEWS, Render
from dali_mm.core.sample import Sample
from dali_mm.core.step import Shape
from dali_mm.errors import DataError, RecipeError
from dali_mm.geometry.camera import Camera, Floats
from dali_mm.recipe.options import is_off_default
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sections import OutputOptions


def check_view_size(recipe: ResolvedRecipe, patch: int) -> None:
    """Raises ``RecipeError`` if the keys for the size of views do not suit the sources or the patch."""
    views = recipe.views
    for width, height in views.sizes or ():
        if width % patch or height % patch:
            raise RecipeError(f"views.sizes: each side must be a multiple of {patch}, not {[width, height]}")
    key = "sizes" if views.sizes else "area" if views.area else None
    if key and "scene_qa" not in recipe.contents.values():
        if is_off_default(recipe, "views.size"):
            raise RecipeError(f"views.size: `{key}` sets the size of the views, so give only one of the two")
    elif key and "scenes" not in recipe.contents.values():
        raise RecipeError(f"views.{key}: it applies to sources of kind 'scenes', and the recipe has none")
    elif views.size % patch:
        raise RecipeError(f"views.size: must be a multiple of {patch}, not {views.size}")


def view_cameras(renders: Sequence[Render]) -> tuple[Floats, Floats]:
    """Returns the poses [D, 4, 4] and the intrinsics [D, 3, 3] of the D views among the renders."""
    views = [render.geometry for render in renders if render.geometry]
    poses = np.array([view.pose for view in views]).reshape(-1, 4, 4)
    return poses, np.array([view.camera.matrix() for view in views])


def blank_cameras(shape: Shape) -> tuple[Floats, Floats]:
    """Returns poses and intrinsics for a blank filler. The matrices are invertible, like real ones."""
    width, height = shape.size
    intrinsics = Camera(width, width, (width - 1) / 2, (height - 1) / 2, shape.size).matrix()
    return np.tile(np.eye(4), (shape.views, 1, 1)), np.tile(intrinsics, (shape.views, 1, 1))


def blank_views(
    shape: Shape, outputs: OutputOptions, device: torch.device, rasters: Sequence[str] = ()
) -> Pixels:
    """Returns views of zeros with all-false masks, in the form in which a renderer returns views."""
    views, (width, height) = shape
    depth = torch.zeros(views, height, width, dtype=torch.float32, device=device)
    geometry = {"depth": depth, "mask": depth.bool(), "points": depth.new_zeros(views, height, width, 3)}
    colour = depth.new_zeros(views, 3, height, width, dtype=pixel_type(outputs))
    pixels = {VIEWS: colour, **{name: geometry[name] for name in outputs.geometry}}
    for name in rasters:
        pixels[name] = torch.from_numpy(np.stack([blank_raster(name, shape.size)] * views)).to(device)
    return pixels


def without_none(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries that are not None, which drops the tensors that the recipe omits."""
    return {key: value for key, value in entries.items() if value is not None}


def missing_rasters(sample: Sample, names: Sequence[str]) -> list[Notice]:
    """Returns a notice for each of ``names`` that the sample's first frame has no file for."""
    if not names or sample.geometry is None:
        return []
    try:
        frame = sample.geometry.frames[0]
    except DataError:
        return []  # A damaged frame is reported when it is chosen as a view.
    offered = ", ".join(raster.name for raster in frame.rasters) or "none"
    return [
        Notice(f"no {name}", f"a scene has no {name}, which is left blank; the rasters it has: {offered:.80}")
        for name in names
        if frame.raster(name) is None
    ]
