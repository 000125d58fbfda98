"""The style ``vggt``, whose batch is one dict of tensors with the leading axes [B, S]."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from dali_mm.core.readback import ViewReadback
from dali_mm.core.render import VIEWS
from dali_mm.formats.common.views import without_none
from dali_mm.formats.views.options import ViewsOptions
from dali_mm.formats.views.scenes import StackedScenes
from dali_mm.formats.views.style import Style
from dali_mm.recipe.resolved import ResolvedRecipe

_VIEW_KEYS = ("images", "depths", "point_masks", "world_points", "intrinsics", "extrinsics")


class Vggt(Style):
    """The batches of VGGT's trainer."""

    omittable = ("depth", "mask", "points", "cam_points")

    def __init__(self, options: ViewsOptions, recipe: ResolvedRecipe) -> None:
        super().__init__(options, recipe)
        self._has_camera_points = {"depth", "cam_points"}.isdisjoint(recipe.outputs.omit)
        self.computes_with_pixels = self._has_camera_points

    def entries(self, scenes: StackedScenes) -> dict[str, Any]:
        """Returns the scenes with world-to-camera matrices."""
        pixels, names = scenes.pixels, [label.names for label in scenes.labels]
        frame_numbers = [[int(name.rpartition("/")[2]) for name in scene] for scene in names]
        entries = {
            "images": pixels[VIEWS],
            "depths": pixels.get("depth"),
            "point_masks": pixels.get("mask"),
            "extrinsics": scenes.cameras(np.linalg.inv(scenes.poses)[..., :3, :]),
            "intrinsics": scenes.intrinsics,
            "cam_points": scenes.points(pixels["depth"]) if self._has_camera_points else None,
            "world_points": pixels.get("points"),
            "ids": torch.tensor(frame_numbers, device=scenes.device),
            "seq_name": [scene[0].rpartition("/")[0] for scene in names],
        }
        return without_none(entries) | scenes.rasters | (scenes.flags if self.options.scene_flags else {})

    def read_views(self, batch: Mapping[str, Any]) -> Iterator[ViewReadback]:
        """Yields the views with their matrices inverted."""
        if all(key in batch for key in _VIEW_KEYS):
            for view in map(ViewReadback, *(batch[key].flatten(0, 1) for key in _VIEW_KEYS)):
                world_to_camera = torch.eye(4, dtype=torch.float64)
                world_to_camera[:3] = view.pose
                yield view._replace(pose=world_to_camera.inverse())
