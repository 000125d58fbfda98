"""Stacks a step's scenes, and has a style put them under a trainer's keys. Lengths are counted in images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from dali_mm.core.format import Capacity, Format, LayoutContext
from dali_mm.core.notice import Notice
from dali_mm.core.pixels import Pixels
from dali_mm.core.readback import ViewReadback
from dali_mm.core.render import Render
from dali_mm.core.sample import Sample
from dali_mm.core.scene import Scene, SceneFacts
from dali_mm.core.segments import Segment, ViewsPlaceholder
from dali_mm.core.step import Item, Sequences, Shape
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.common.views import (
    blank_cameras,
    blank_views,
    check_view_size,
    missing_rasters,
    view_cameras,
)
from dali_mm.formats.views.cut3r import Cut3r
from dali_mm.formats.views.mapanything import MapAnything
from dali_mm.formats.views.options import ViewsOptions
from dali_mm.formats.views.pi3 import Pi3
from dali_mm.formats.views.scenes import SceneLabel, StackedScenes
from dali_mm.formats.views.style import Style
from dali_mm.formats.views.vggt import Vggt
from dali_mm.geometry.camera import Floats, Size, as_pose
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.render.host.buffers import BufferPool
from dali_mm.sources.scenes.options import GeometryOptions
from dali_mm.sources.scenes.source import SceneOptions

DEFAULT_IMAGES = 48
"""The maximum number of views in a batch if the recipe does not set ``packing.max_images``."""

_SPARE_BUFFERS = 6
_STYLES: dict[str, type[Style]] = {"vggt": Vggt, "pi3": Pi3, "mapanything": MapAnything, "cut3r": Cut3r}


@dataclass(frozen=True, slots=True)
class _SceneViews(Segment):
    """All views of one scene. Each view counts as a length of 1."""

    renders: tuple[Render, ...] = ()

    @property
    def length(self) -> int:
        return len(self.renders)


class ViewBatches(Format):
    """Stacks scenes that have the same number and size of views into a batch for a 3D model's trainer."""

    options_type = ViewsOptions
    options: ViewsOptions
    source_kinds = ("scenes", "scene_qa")
    uses: tuple[str, ...] = ("packing.max_images", "views", "colour", "outputs.pixels", "outputs.rasters")
    ignores = ("tokenizer", "images", "videos", "dropout", "outputs.omit.cam_points")
    has_blank_filler = True
    is_blank_filler_safe = False

    def __init__(self, recipe: ResolvedRecipe, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, tokenizer)
        options, sources = self.options, recipe.source_options.values()
        if "scene_flags" not in options.model_fields_set:
            has_single_views = any(isinstance(one, SceneOptions) and one.has_single_views for one in sources)
            options = options.model_copy(update={"scene_flags": True}) if has_single_views else options
        self._style = style = _STYLES[options.style](options, recipe)
        self._hides_missing_poses = not (
            "scene_flags" in options.model_fields_set or style.mixes_single_views
        )
        self._pool = BufferPool(_SPARE_BUFFERS)
        self.view_patch, self.view_normalisation = self.options.patch, style.normalisation
        self.view_rasters = tuple(dict.fromkeys((*recipe.outputs.rasters, *style.rasters)))
        self.mixes_single_views, self.dataset_names = style.mixes_single_views, style.dataset_names
        self.uses += tuple(f"outputs.omit.{output}" for output in style.omittable)
        self.computes_with_pixels = self.options.normalise or style.computes_with_pixels
        check_view_size(recipe, self.view_patch)
        if self.options.normalise and not {"mask", "points"} <= set(recipe.outputs.geometry):
            raise RecipeError(
                "outputs.omit: format.normalise needs the mask and the points, so do not omit them"
            )
        if needed := set(recipe.outputs.omit) - {*style.omittable, "cam_points"}:
            raise RecipeError(f"outputs.omit: the style {self.options.style!r} needs {min(needed)!r}")
        # The rows of scene_qa sources come from scanned rooms, and are in metres.
        self._facts_of_rows = {
            name: options.facts(SceneFacts(is_metric=True))
            for name, options in recipe.source_options.items()
            if isinstance(options, GeometryOptions)
        }
        max_images = recipe.packing.max_images or DEFAULT_IMAGES
        self.capacity = Capacity(max_tokens=max_images, max_sample_tokens=max_images, unit="images")

    def lay_out(self, sample: Sample, context: LayoutContext) -> list[Segment]:
        """Returns only a placeholder for the scene's views. Any text of the sample is left out."""
        context.notices.extend(missing_rasters(sample, self.recipe.outputs.rasters))
        if isinstance(scene := sample.geometry, Scene):
            context.notices.extend(self._style.notices(scene))
            if self._hides_missing_poses and not scene.facts.has_poses:
                message = (
                    f"{scene.name} has no poses, so its views are crops of one image with the identity as "
                    "their pose. With `scene_flags: true`, the key has_poses tells such samples apart."
                )
                context.notices.append(Notice("scenes without poses", message))
            if self.options.normalise and scene.frames_without_depth:
                message = (
                    f"{scene.name} has no depth in {scene.frames_without_depth} of its {len(scene.frames)} "
                    "frames. format.normalise cannot scale a sample that has no depth, so its poses keep "
                    "their unit. With `scene_flags: true`, the key is_normalised tells such samples apart."
                )
                context.notices.append(Notice("scenes that cannot be normalised", message))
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
        """Returns the pixels, cameras and names of the scenes under the keys of the style."""
        (items,) = sequences
        poses, intrinsics = view_cameras([render for item in items for render in item.renders])
        return self._entries(pixels, poses, intrinsics, [*map(self._label, items)], device)

    def blank_filler(
        self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]
    ) -> dict[str, Any]:
        """Returns a batch of one scene whose views are zeros with all-false masks."""
        assert shape is not None
        names = [f"filler/filler/{view}" for view in range(shape.views)]
        pixels = blank_views(shape, self.recipe.outputs, device, self.view_rasters)
        label = SceneLabel(None, names, SceneFacts(), has_depth=False)
        return self._entries(pixels, *blank_cameras(shape), [label], device)

    def plain_pipeline_patches(self) -> None:
        """Returns None, because this format has views but no pictures."""

    def read_views(self, batch: Mapping[str, Any]) -> Iterator[ViewReadback]:
        """Yields the batch's views with camera-to-world poses, or nothing if a needed key is omitted."""
        return self._style.read_views(batch)

    def _label(self, item: Item) -> SceneLabel:
        scene = item.sample.geometry
        return SceneLabel(
            id=item.id,
            names=[render.name for render in item.renders],
            facts=scene.facts if isinstance(scene, Scene) else self._facts_of_rows[item.id.source],
            has_depth=any(render.geometry and render.geometry.depth for render in item.renders),
        )

    def _entries(
        self,
        pixels: Pixels,
        poses: Floats,
        intrinsics: Floats,
        labels: list[SceneLabel],
        device: torch.device,
    ) -> dict[str, Any]:
        """Returns a batch's entries from arrays that have one entry for each view of each scene."""

        def by_scene(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device).reshape(len(labels), -1, *tensor.shape[1:])

        scenes = StackedScenes(
            labels=labels,
            pixels={name: by_scene(tensor) for name, tensor in pixels.items()},
            poses=poses.reshape(len(labels), -1, 4, 4),
            intrinsics=by_scene(torch.from_numpy(intrinsics.astype(np.float32))),
            pool=self._pool,
        )
        return self._style.entries(scenes.normalised() if self.options.normalise else scenes)
