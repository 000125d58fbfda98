"""The style ``cut3r``, whose views also have ray maps, and flags that choose each scene's loss."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from dali_mm.core.raster import SKY
from dali_mm.core.readback import ViewReadback
from dali_mm.core.render import SIGNED, VIEWS
from dali_mm.formats.views.options import ViewsOptions
from dali_mm.formats.views.scenes import SceneLabel, StackedScenes
from dali_mm.formats.views.style import ViewListStyle
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.util.seeds import draws

_REAL_QUANTILE = 0.98
"""The share of a real scene's pixels that a quantile loss keeps. It keeps all pixels of a synthetic scene."""


class Cut3r(ViewListStyle):
    """The batches of CUT3R's trainer."""

    rasters = (SKY,)
    mixes_single_views = True
    normalisation = SIGNED

    def __init__(self, options: ViewsOptions, recipe: ResolvedRecipe) -> None:
        super().__init__(options, recipe)
        self._settings = recipe.view_settings

    def stacked_entries(self, scenes: StackedScenes) -> dict[str, torch.Tensor | None]:
        """Returns the views as CUT3R's datasets make them. Depth is -1 in the sky, and 1 if there is none."""
        pixels, labels, flags = scenes.pixels, scenes.labels, scenes.flags
        poses = scenes.cameras(scenes.poses)
        camera_only = scenes.booleans([label.id is not None and not label.has_depth for label in labels])
        sky = pixels[SKY] & ~pixels["mask"]
        depth = pixels["depth"].masked_fill(sky, -1).masked_fill_(camera_only.view(-1, 1, 1, 1), 1)
        chances = torch.tensor([self._chances(label) for label in labels], device=scenes.device)
        may_have_rays = (flags["is_metric"] & flags["has_poses"])[:, None]
        rays_only = may_have_rays & (chances < self.options.rays_only)
        quantiles = [1.0 if label.facts.is_synthetic else _REAL_QUANTILE for label in labels]
        return {
            **scenes.rasters,
            "img": pixels[VIEWS],
            "depthmap": depth,
            "valid_mask": depth > 0,
            "sky_mask": depth < 0,
            "pts3d": scenes.points(depth, poses),
            "ray_map": scenes.ray_map(scenes.cameras(np.linalg.solve(scenes.poses[:, :1], scenes.poses))),
            "camera_pose": poses,
            "camera_intrinsics": scenes.intrinsics,
            "img_mask": ~rays_only,
            "ray_mask": may_have_rays & (chances < self.options.rays_only + self.options.rays_and_image),
            "is_metric": flags["is_metric"],
            "is_video": scenes.booleans([*map(self._is_video, labels)]),
            "camera_only": camera_only,
            "depth_only": torch.zeros_like(camera_only),
            "single_view": ~flags["has_poses"],
            "reset": ~flags["has_poses"],
            "quantile": torch.tensor(quantiles, dtype=torch.float32, device=scenes.device),
        }

    def entries(self, scenes: StackedScenes) -> dict[str, Any]:
        """Returns the list of views."""
        entries = super().entries(scenes)
        self.add_provenance(entries["views"], scenes)
        return entries

    def read_views(self, batch: Mapping[str, Any]) -> Iterator[ViewReadback]:
        """Yields the views without the depth that stands in for the sky and for scenes that have none."""
        views = batch["views"]
        camera_only = views[0]["camera_only"].repeat_interleave(len(views))
        for view, has_no_depth in zip(super().read_views(batch), camera_only, strict=True):
            mask = view.mask & ~has_no_depth
            yield view._replace(depth=view.depth * mask, mask=mask)

    def _chances(self, label: SceneLabel) -> list[float]:
        """Returns a uniform draw for each view. The first view gets 1, so that it is always an image."""
        random = draws(self.recipe.seed, "ray masks", label.id)
        return [1.0, *(random.random() for _ in label.names[1:])]

    def _is_video(self, label: SceneLabel) -> bool:
        if label.id is None or not (label.facts.is_ordered and label.facts.has_poses):
            return False
        numbers = [int(name.rpartition("/")[2]) for name in label.names]
        return self._settings[label.id.source].views.sampler == "sequence" and numbers == sorted(numbers)
