"""The style ``mapanything``, whose views also have rays, depth along them, and poses as quaternions."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from dali_mm.core.notice import Notice
from dali_mm.core.raster import SKY
from dali_mm.core.readback import ViewReadback
from dali_mm.core.render import IMAGENET, SIGNED, UNIT, VIEWS
from dali_mm.core.scene import Scene
from dali_mm.formats.views.options import ViewsOptions
from dali_mm.formats.views.scenes import StackedScenes
from dali_mm.formats.views.style import ViewListStyle
from dali_mm.geometry.camera import Floats
from dali_mm.recipe.resolved import ResolvedRecipe

_NORMALISATIONS = {"dinov2": IMAGENET, "dust3r": SIGNED, "identity": UNIT}


class MapAnything(ViewListStyle):
    """The batches of MapAnything's trainer."""

    rasters = (SKY,)

    def __init__(self, options: ViewsOptions, recipe: ResolvedRecipe) -> None:
        super().__init__(options, recipe)
        self.normalisation = _NORMALISATIONS[options.data_norm_type]

    def stacked_entries(self, scenes: StackedScenes) -> dict[str, torch.Tensor | None]:
        """Returns the pixels and the cameras, and the geometry in the factored form that the loss reads."""
        pixels, depth, poses = scenes.pixels, scenes.pixels["depth"], scenes.cameras(scenes.poses)
        quaternions = torch.from_numpy(_quaternions(scenes.poses[..., :3, :3]).astype(np.float32))
        rasters = scenes.rasters
        if SKY not in self.recipe.outputs.rasters:
            del rasters[SKY]
        return {
            "img": pixels[VIEWS],
            "depthmap": depth[..., None],
            "depth_along_ray": scenes.ray_lengths().mul_(depth)[..., None],
            "valid_mask": pixels["mask"],
            "non_ambiguous_mask": ~pixels[SKY],
            "pts3d": scenes.points(depth, poses),
            "pts3d_cam": scenes.points(depth),
            "ray_directions_cam": scenes.directions(),
            "camera_pose": poses,
            "camera_pose_quats": quaternions.to(scenes.device),
            "camera_pose_trans": poses[..., :3, 3].clone(),
            "camera_intrinsics": scenes.intrinsics,
            "is_metric_scale": scenes.flags["is_metric"],
            "is_synthetic": scenes.booleans([label.facts.is_synthetic for label in scenes.labels]),
            **rasters,
        }

    def entries(self, scenes: StackedScenes) -> dict[str, Any]:
        """Returns the list of views, each of which also names its normalisation."""
        entries = super().entries(scenes)
        self.add_provenance(entries["views"], scenes)
        for view in entries["views"]:
            view["data_norm_type"] = [self.options.data_norm_type] * len(scenes.labels)
        return entries

    def read_views(self, batch: Mapping[str, Any]) -> Iterator[ViewReadback]:
        """Yields the views without the last axis of their depth."""
        return (view._replace(depth=view.depth[..., 0]) for view in super().read_views(batch))

    def notices(self, scene: Scene) -> list[Notice]:
        """Reports a scene without depth, which MapAnything's loss has no flag for."""
        if scene.frames_without_depth < len(scene.frames):
            return []
        message = (
            f"{scene.name} has no depth. MapAnything's loss takes a scene's scale from its valid points, so "
            "it cannot learn camera positions from this scene. Leave such scenes out of the recipe."
        )
        return [Notice("scenes without depth", message)]


def _quaternions(rotations: Floats) -> Floats:
    """Returns x, y, z and w for rotations [..., 3, 3]. As in SciPy, the largest of the four is positive."""
    transposed, trace = rotations.swapaxes(-1, -2), np.trace(rotations, axis1=-2, axis2=-1)
    # This is four times the outer product of the quaternion with itself, so each row is a multiple of it.
    products = np.empty((*trace.shape, 4, 4))
    products[..., :3, :3] = rotations + transposed + (1 - trace)[..., None, None] * np.eye(3)
    products[..., 3, :3] = products[..., :3, 3] = (rotations - transposed)[..., [2, 0, 1], [1, 2, 0]]
    products[..., 3, 3] = 1 + trace
    largest = np.diagonal(products, axis1=-2, axis2=-1).argmax(-1)
    rows = np.take_along_axis(products, largest[..., None, None], axis=-2)[..., 0, :]
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True))
