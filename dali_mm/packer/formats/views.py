"""``format: views``: scenes without tokens, shaped like VGGT's batches or Pi3's. A slot is an image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from dali_mm.core.format import Capacity, Format
from dali_mm.core.options import Options
from dali_mm.core.pixels import Pixels, ViewTensors, present
from dali_mm.core.recipe import PackingOptions, Recipe
from dali_mm.core.render import UNIT, Render
from dali_mm.core.sample import Sample
from dali_mm.core.seeds import Key
from dali_mm.core.step import Grid, Segment, Shape, Step
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Floats, Size, as_pose
from dali_mm.packer.cameras import blank_cameras, check_view_size, view_cameras
from dali_mm.sources import contents
from dali_mm.text.tokenizer import Tokenizer

DEFAULT_IMAGES = 48


class ViewsOptions(Options):
    name: str
    style: Literal["vggt", "pi3"] = "vggt"
    """Whose keys the batch has."""
    normalise: bool = False
    """Moves each scene into its first camera's frame, and divides by the mean distance of its valid points
    from there."""
    patch: Annotated[int, Field(ge=1, le=256)] = 14
    """View sides are multiples of this."""


class ViewBatches(Format):
    view_normalisation = UNIT

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self._options = options = ViewsOptions.parse(dict(recipe.format), "format")
        self.refuses = tuple(f"packing.{key}" for key in PackingOptions.model_fields if key != "max_images")
        self.ignores = ("images", "videos", "dropout")
        contents(recipe, taken=("scenes", "scene_qa"))
        check_view_size(recipe, options.patch)
        self._outputs = recipe.outputs
        if options.normalise and not {"mask", "points"} <= set(recipe.outputs.geometry):
            raise RecipeError("outputs.omit: format.normalise needs the mask and the points")
        self._has_camera_points = options.style == "vggt" and not {"depth", "cam_points"} & set(
            recipe.outputs.omit
        )
        self.view_patch = options.patch
        images = recipe.packing.max_images or DEFAULT_IMAGES
        self.limits = Capacity(images, images, unit="images")
        self.facts = options.model_dump(exclude={"name"})

    def has_uniform_pictures(self) -> bool:
        return False

    def waits_for_pixels(self, step: Step) -> bool:
        return self._options.normalise or self._has_camera_points

    def lay_out(self, sample: Sample, key: Key = (), allowance: float = 1.0) -> tuple[Segment, ...]:
        return (Segment(encoder="views"),)

    def view_tokens(self, size: Size) -> int:
        return 1

    def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
        if self._options.normalise:  # Here, in float64, so that the graph gives points in the new frame.
            poses = view_cameras(views)[0]
            relative = np.linalg.solve(poses[0], poses)
            views = [
                replace(view, geometry=replace(view.geometry, pose=as_pose(pose)))
                for view, pose in zip(views, relative, strict=True)
                if view.geometry
            ]
        return (Segment(grid=Grid(len(views), 1, 1), encoder="views", renders=tuple(views)),)

    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        assert pixels.views is not None
        names = [[render.name for render in item.renders] for item in step.items]
        return self._entries(pixels.views, *view_cameras(step.renders), names, device)

    def filler(self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]) -> dict[str, Any]:
        assert shape is not None
        names = [[f"filler/filler/{view}" for view in range(shape.views)]]
        return self._entries(
            ViewTensors.blank(shape, self._outputs, device), *blank_cameras(shape), names, device
        )

    def _entries(
        self, views: ViewTensors, poses: Floats, k: Floats, names: list[list[str]], device: torch.device
    ) -> dict[str, Any]:
        """``names`` holds ``dataset/scene/frame`` for each view of each scene."""

        def by_scene(values: Any) -> Any:
            if values is None:
                return None
            tensor = values if torch.is_tensor(values) else torch.from_numpy(values.astype(np.float32))
            return tensor.to(device).reshape(len(names), -1, *tensor.shape[1:])

        colour, depth, mask, points = map(by_scene, (views.colour, views.depth, views.mask, views.points))
        intrinsics, is_vggt = by_scene(k), self._options.style == "vggt"
        cameras = by_scene(np.linalg.inv(poses)[:, :3] if is_vggt else poses)
        if self._options.normalise:
            scales = _mean_distances(points, mask)
            depth = None if depth is None else depth / scales.view(-1, 1, 1, 1)
            points = points / scales.view(-1, 1, 1, 1, 1)
            cameras[..., :3, 3] /= scales.view(-1, 1, 1)
        if is_vggt:
            entries = {
                "images": colour,
                "depths": depth,
                "point_masks": mask,
                "extrinsics": cameras,
                "intrinsics": intrinsics,
                "cam_points": _camera_points(depth, intrinsics) if self._has_camera_points else None,
                "world_points": points,
                "ids": torch.tensor(
                    [[int(n.rpartition("/")[2]) for n in own] for own in names], device=device
                ),
                "seq_name": [own[0].rpartition("/")[0] for own in names],
            }
            return present(entries)
        shape = torch.tensor([colour.shape[3:]] * len(names), dtype=torch.int32, device=device)
        stacked = present(
            {
                "img": colour,
                "depthmap": depth,
                "valid_mask": mask,
                "pts3d": points,
                "camera_pose": cameras,
                "camera_intrinsics": intrinsics,
            }
        )
        return {
            "views": [
                {
                    **{key: tensor[:, view] for key, tensor in stacked.items()},
                    "true_shape": shape.clone(),
                    "dataset": [name.partition("/")[0] for name in own],
                    "label": [name.partition("/")[2].rpartition("/")[0] for name in own],
                    "instance": [name.rpartition("/")[2] for name in own],
                }
                for view, own in enumerate(zip(*names, strict=True))
            ]
        }


def _mean_distances(points: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """For each scene, of its valid points from the origin; 1 if it has none."""
    distances = torch.linalg.vector_norm(points, dim=-1).mul_(mask)
    # By lines first, then in float64: a sum over one long axis would depend on torch's thread count.
    totals = distances.sum(-1).flatten(1).double().cumsum(1)[:, -1]
    counts = mask.flatten(1).sum(1)
    return torch.where(counts > 0, totals / counts, 1).float()


def _camera_points(depth: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    height, width = depth.shape[2:]
    x = (torch.arange(width, device=k.device) - k[..., 0, 2, None]) / k[..., 0, 0, None]
    y = (torch.arange(height, device=k.device) - k[..., 1, 2, None]) / k[..., 1, 1, None]
    return torch.stack([x[..., None, :] * depth, y[..., :, None] * depth, depth], dim=-1)
