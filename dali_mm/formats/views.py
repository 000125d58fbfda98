"""``format: views``: batches of scenes without tokens, for VGGT or Pi3. Lengths are counted in images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from dali_mm.core.format import Capacity, Format, FormatOptions, LayoutContext
from dali_mm.core.pixels import Pixels
from dali_mm.core.readback import ViewReadback
from dali_mm.core.render import UNIT, VIEWS, Render
from dali_mm.core.sample import Sample
from dali_mm.core.segments import Segment, ViewsPlaceholder
from dali_mm.core.step import Sequences, Shape
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Floats, Size, as_pose
from dali_mm.packer.views import blank_cameras, blank_views, check_view_size, view_cameras, without_none
from dali_mm.recipe.recipe import Recipe

DEFAULT_IMAGES = 48
"""The maximum number of views in a batch if the recipe does not set ``packing.max_images``."""

_VGGT_VIEW_KEYS = ("images", "depths", "point_masks", "world_points", "intrinsics", "extrinsics")
_PI3_VIEW_KEYS = ("img", "depthmap", "valid_mask", "pts3d", "camera_intrinsics", "camera_pose")


class ViewsOptions(FormatOptions):
    """The recipe keys of ``format: views``."""

    style: Literal["vggt", "pi3"] = "vggt"
    """Selects the trainer whose keys and layout the batch has: VGGT or Pi3."""
    normalise: bool = False
    """Moves each scene into the frame of its first camera, and divides all lengths by the mean distance of
    the scene's valid points from that camera."""
    patch: Annotated[int, Field(ge=1, le=256)] = 14
    """The width and height of each view are multiples of this number of pixels."""


@dataclass(frozen=True, slots=True)
class _SceneViews(Segment):
    """All views of one scene. Each view counts as a length of 1."""

    renders: tuple[Render, ...] = ()

    @property
    def length(self) -> int:
        return len(self.renders)


class ViewBatches(Format):
    """Stacks scenes that have the same number and size of views into a batch for VGGT or Pi3."""

    options_type = ViewsOptions
    options: ViewsOptions
    source_kinds = ("scenes", "scene_qa")
    uses: tuple[str, ...] = (
        "packing.max_images",
        "views",
        "colour",
        "outputs.pixels",
        "outputs.omit.depth",
        "outputs.omit.mask",
        "outputs.omit.points",
    )
    ignores = ("tokenizer", "images", "videos", "dropout", "outputs.omit.cam_points")
    has_blank_filler = True
    view_normalisation = UNIT

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, tokenizer)
        self.view_patch = self.options.patch
        check_view_size(recipe, self.view_patch)
        if self.options.normalise and not {"mask", "points"} <= set(recipe.outputs.geometry):
            raise RecipeError(
                "outputs.omit: format.normalise needs the mask and the points, so do not omit them"
            )
        self._has_camera_points = False
        if self.options.style == "vggt":
            self.uses += ("outputs.omit.cam_points",)
            self._has_camera_points = {"depth", "cam_points"}.isdisjoint(recipe.outputs.omit)
        self.computes_with_pixels = self.options.normalise or self._has_camera_points
        max_images = recipe.packing.max_images or DEFAULT_IMAGES
        self.capacity = Capacity(max_tokens=max_images, max_sample_tokens=max_images, unit="images")

    def lay_out(self, sample: Sample, context: LayoutContext) -> list[Segment]:
        """Returns only a placeholder for the scene's views. Any text of the sample is left out."""
        return [ViewsPlaceholder()]

    def view_tokens(self, size: Size) -> int:
        """Returns 1, because this format counts lengths in images."""
        return 1

    def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
        """Returns one segment with all views. With ``normalise``, poses become relative to the first."""
        if self.options.normalise:
            # The poses are moved here, in float64, so that the renderer gives points in the new frame.
            poses, _ = view_cameras(views)
            relative = np.linalg.solve(poses[0], poses)
            views = [
                replace(view, geometry=replace(view.geometry, pose=as_pose(pose)))
                for view, pose in zip(views, relative, strict=True)
                if view.geometry
            ]
        return (_SceneViews(tuple(views)),)

    def collate(self, sequences: Sequences, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the pixels, cameras and names of the scenes under VGGT's or Pi3's keys."""
        (items,) = sequences
        names = [[render.name for render in item.renders] for item in items]
        poses, intrinsics = view_cameras([render for item in items for render in item.renders])
        return self._entries(pixels, poses, intrinsics, names, device)

    def blank_filler(
        self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]
    ) -> dict[str, Any]:
        """Returns a batch of one scene whose views are zeros with all-false masks."""
        assert shape is not None
        names = [[f"filler/filler/{view}" for view in range(shape.views)]]
        pixels = blank_views(shape, self.recipe.outputs, device)
        return self._entries(pixels, *blank_cameras(shape), names, device)

    def plain_pipeline_patches(self) -> None:
        """Returns None, because this format has views but no pictures."""

    def read_views(self, batch: Mapping[str, Any]) -> Iterator[ViewReadback]:
        """Yields the batch's views with camera-to-world poses, or nothing if a needed key is omitted."""
        if self.options.style == "pi3":
            views = batch["views"]
            if all(key in views[0] for key in _PI3_VIEW_KEYS):
                for scene in range(len(views[0]["img"])):
                    yield from (ViewReadback(*(view[key][scene] for key in _PI3_VIEW_KEYS)) for view in views)
        elif all(key in batch for key in _VGGT_VIEW_KEYS):
            for view in map(ViewReadback, *(batch[key].flatten(0, 1) for key in _VGGT_VIEW_KEYS)):
                world_to_camera = torch.eye(4, dtype=torch.float64)
                world_to_camera[:3] = view.pose
                yield view._replace(pose=world_to_camera.inverse())

    def _entries(
        self, pixels: Pixels, poses: Floats, intrinsics: Floats, names: list[list[str]], device: torch.device
    ) -> dict[str, Any]:
        """Returns a batch's entries. ``names`` holds ``dataset/scene/frame`` for each view of each scene."""
        is_vggt = self.options.style == "vggt"
        cameras = np.linalg.inv(poses)[:, :3] if is_vggt else poses
        by_view = dict(pixels)
        by_view["cameras"] = torch.from_numpy(cameras.astype(np.float32))
        by_view["intrinsics"] = torch.from_numpy(intrinsics.astype(np.float32))
        by_scene = {
            name: tensor.to(device).reshape(len(names), -1, *tensor.shape[1:])
            for name, tensor in by_view.items()
        }
        if self.options.normalise:
            scales = _mean_distances(by_scene["points"], by_scene["mask"])
            if "depth" in by_scene:
                by_scene["depth"] = by_scene["depth"] / scales.view(-1, 1, 1, 1)
            by_scene["points"] = by_scene["points"] / scales.view(-1, 1, 1, 1, 1)
            by_scene["cameras"][..., :3, 3] /= scales.view(-1, 1, 1)
        return self._vggt_entries(by_scene, names) if is_vggt else _pi3_entries(by_scene, names)

    def _vggt_entries(self, tensors: Pixels, names: list[list[str]]) -> dict[str, Any]:
        camera_points = None
        if self._has_camera_points:
            camera_points = _camera_points(tensors["depth"], tensors["intrinsics"])
        frame_numbers = [[int(name.rpartition("/")[2]) for name in scene] for scene in names]
        entries = {
            "images": tensors[VIEWS],
            "depths": tensors.get("depth"),
            "point_masks": tensors.get("mask"),
            "extrinsics": tensors["cameras"],
            "intrinsics": tensors["intrinsics"],
            "cam_points": camera_points,
            "world_points": tensors.get("points"),
            "ids": torch.tensor(frame_numbers, device=tensors[VIEWS].device),
            "seq_name": [scene[0].rpartition("/")[0] for scene in names],
        }
        return without_none(entries)


def _pi3_entries(tensors: Pixels, names: list[list[str]]) -> dict[str, Any]:
    colour = tensors[VIEWS]
    true_shape = torch.tensor([colour.shape[3:]] * len(names), dtype=torch.int32, device=colour.device)
    stacked = {
        "img": colour,
        "depthmap": tensors.get("depth"),
        "valid_mask": tensors.get("mask"),
        "pts3d": tensors.get("points"),
        "camera_pose": tensors["cameras"],
        "camera_intrinsics": tensors["intrinsics"],
    }
    views = []
    for index, view_names in enumerate(zip(*names, strict=True)):
        view = {key: tensor[:, index] for key, tensor in without_none(stacked).items()}
        view["true_shape"] = true_shape.clone()
        view["dataset"] = [name.partition("/")[0] for name in view_names]
        view["label"] = [name.partition("/")[2].rpartition("/")[0] for name in view_names]
        view["instance"] = [name.rpartition("/")[2] for name in view_names]
        views.append(view)
    return {"views": views}


def _mean_distances(points: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Returns each scene's mean distance of its valid points from the origin, or 1 if it has none."""
    distances = torch.linalg.vector_norm(points, dim=-1).mul_(mask)
    # Each pixel row is summed first, and those sums are accumulated in float64. The result of a single sum
    # over one long axis would depend on torch's thread count.
    totals = distances.sum(-1).flatten(1).double().cumsum(1)[:, -1]
    counts = mask.flatten(1).sum(1)
    return torch.where(counts > 0, totals / counts, 1).float()


def _camera_points(depth: torch.Tensor, intrinsics: torch.Tensor) -> torch.Tensor:
    """Unprojects depth [B, S, H, W] into points [B, S, H, W, 3] in each camera's own frame."""
    height, width = depth.shape[2:]
    x = (torch.arange(width, device=intrinsics.device) - intrinsics[..., 0, 2, None]) / intrinsics[
        ..., 0, 0, None
    ]
    y = (torch.arange(height, device=intrinsics.device) - intrinsics[..., 1, 2, None]) / intrinsics[
        ..., 1, 1, None
    ]
    return torch.stack([x[..., None, :] * depth, y[..., :, None] * depth, depth], dim=-1)
