"""The style ``pi3``, whose views are slices of the renderer's tensors."""

import torch

from dali_mm.core.notice import Notice
from dali_mm.core.render import VIEWS
from dali_mm.core.scene import Scene
from dali_mm.formats.common.dataset_names import PI3_NAMES
from dali_mm.formats.views.scenes import StackedScenes
from dali_mm.formats.views.style import ViewListStyle

_NAMELESS_LAYOUTS = ("scenes", "dust3r", "wai", "nerf", "colmap")


class Pi3(ViewListStyle):
    """The batches of Pi3's trainer."""

    omittable = ("depth", "mask", "points")
    dataset_names = PI3_NAMES
    computes_with_pixels = False

    def notices(self, scene: Scene) -> list[Notice]:
        """Reports a scene whose dataset has no name, since only a known name turns Pi3's normal loss on."""
        if scene.name.partition("/")[0] not in _NAMELESS_LAYOUTS or all(
            getattr(source, "dataset", None) for source in self.recipe.sources
        ):
            return []
        message = f"Pi3's normal loss needs a dataset that it knows by name; set `dataset` for {scene.name}."
        return [Notice("scenes without a dataset's name", message)]

    def stacked_entries(self, scenes: StackedScenes) -> dict[str, torch.Tensor | None]:
        """Returns the pixels as they were rendered, with camera-to-world poses."""
        return {
            "img": scenes.pixels[VIEWS],
            "depthmap": scenes.pixels.get("depth"),
            "valid_mask": scenes.pixels.get("mask"),
            "pts3d": scenes.pixels.get("points"),
            "camera_pose": scenes.cameras(scenes.poses),
            "camera_intrinsics": scenes.intrinsics,
            **scenes.rasters,
        }
