"""The base classes of the styles, each of which puts stacked scenes under one trainer's keys."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch

from dali_mm.core.notice import Notice
from dali_mm.core.readback import ViewReadback
from dali_mm.core.render import UNIT, VIEWS
from dali_mm.core.scene import Scene
from dali_mm.formats.common.views import without_none
from dali_mm.formats.views.options import ViewsOptions
from dali_mm.formats.views.scenes import StackedScenes
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.util.seeds import digest

_LISTED_KEYS = ("img", "depthmap", "valid_mask", "pts3d", "camera_intrinsics", "camera_pose")


class Style(ABC):
    """The keys and the layout of one trainer's batches."""

    omittable: ClassVar[tuple[str, ...]] = ()
    """The entries of ``outputs.omit`` that the style can do without."""
    rasters: ClassVar[tuple[str, ...]] = ()
    """The rasters that the style needs, whether or not the recipe asks for them."""
    mixes_single_views: ClassVar[bool] = False
    """Whether the trainer can be told that the views of a sample are unrelated."""
    dataset_names: ClassVar[Mapping[str, str]] = {}
    normalisation = UNIT
    computes_with_pixels = True

    def __init__(self, options: ViewsOptions, recipe: ResolvedRecipe) -> None:
        self.options, self.recipe = options, recipe

    @abstractmethod
    def entries(self, scenes: StackedScenes) -> dict[str, Any]:
        """Returns the entries of a batch."""

    @abstractmethod
    def read_views(self, batch: Mapping[str, Any]) -> Iterator[ViewReadback]:
        """Yields the batch's views with camera-to-world poses, or nothing if a needed key is omitted."""

    def notices(self, scene: Scene) -> list[Notice]:
        """Returns what a user should know about how the trainer will treat a scene."""
        return []


class ViewListStyle(Style):
    """A style whose batch is a list of S dicts, as in DUSt3R and the trainers that descend from it."""

    @abstractmethod
    def stacked_entries(self, scenes: StackedScenes) -> dict[str, torch.Tensor | None]:
        """Returns the tensors of all views, with the leading axes [B, S] or, if equal for all views, [B]."""

    def entries(self, scenes: StackedScenes) -> dict[str, Any]:
        """Returns the list of views under the key ``views``."""
        colour = scenes.pixels[VIEWS]
        stacked = without_none(self.stacked_entries(scenes))
        if self.options.scene_flags:
            stacked |= scenes.flags
        true_shape = torch.tensor([colour.shape[3:]] * len(colour), dtype=torch.int32, device=scenes.device)
        views = []
        for index, names in enumerate(zip(*(label.names for label in scenes.labels), strict=True)):
            view = {
                key: value[:, index] if value.ndim > 1 else value.clone() for key, value in stacked.items()
            }
            view["true_shape"] = true_shape.clone()
            view["dataset"] = [name.partition("/")[0] for name in names]
            view["label"] = [name.partition("/")[2].rpartition("/")[0] for name in names]
            view["instance"] = [name.rpartition("/")[2] for name in names]
            views.append(view)
        return {"views": views}

    def read_views(self, batch: Mapping[str, Any]) -> Iterator[ViewReadback]:
        """Yields the views of one scene after another."""
        views = batch["views"]
        if all(key in views[0] for key in _LISTED_KEYS):
            for scene in range(len(views[0]["img"])):
                yield from (ViewReadback(*(view[key][scene] for key in _LISTED_KEYS)) for view in views)

    def add_provenance(self, views: list[dict[str, Any]], scenes: StackedScenes) -> None:
        """Adds ``idx`` and ``rng``, which the trainers' own datasets give for debugging.

        ``idx`` holds the row, the position of the size in ``views.sizes``, and the position of the view.
        """
        height, width = scenes.pixels[VIEWS].shape[3:]
        sizes = self.recipe.views.sizes or ()
        size_index = sizes.index((width, height)) if (width, height) in sizes else 0
        ids = [label.id for label in scenes.labels]
        for index, view in enumerate(views):
            numbers = [[id_.row if id_ else 0, size_index, index] for id_ in ids]
            view["idx"] = list(torch.tensor(numbers, device=scenes.device).T)
            seeds = [digest(self.recipe.seed, id_, index) % 2**32 for id_ in ids]
            view["rng"] = torch.tensor(seeds, device=scenes.device)
