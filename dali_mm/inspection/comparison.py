"""Loads the same batches with both renderers, and compares their pixels."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.pixels import Pixels
from dali_mm.core.render import CLIP, PICTURES, VIEWS
from dali_mm.errors import Error
from dali_mm.loader import Loader
from dali_mm.recipe.recipe import Recipe
from dali_mm.render.dali.trial import TOLERANCES, differences

_KEYS = {
    VIEWS: "packed_dino_image_tensor_list",
    "depth": "packed_depths",
    "mask": "packed_point_masks",
    "points": "packed_world_points",
    PICTURES: "packed_vit_images",
}


@dataclass(slots=True)
class Comparison:
    """The largest differences between the two renderers, what failed, and the time that each stage took."""

    differences: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """The error of each recipe that DALI's operators could not load."""
    milliseconds: dict[str, float] = field(default_factory=dict)
    """The milliseconds per image of each stage for the first recipe, on one thread."""

    @property
    def agree(self) -> bool:
        """Whether nothing failed, and every difference is within its tolerance."""
        return not self.failures and all(
            found <= TOLERANCES[name] for name, found in self.differences.items()
        )


def compare_renderers(recipes: dict[str, Recipe], device: torch.device) -> Comparison:
    """Runs recipes of the format ``g2vlm`` with DALI's operators on ``device``, and with the host kernels."""
    result = Comparison()
    for name, recipe in recipes.items():
        expected, host_times = _loaded(recipe, "host", torch.device("cpu"))
        try:
            found, times = _loaded(recipe, "dali", device)
        except Error as error:
            result.failures[name] = str(error)
            continue
        for pair in zip(expected, found, strict=True):
            for measure, difference in differences(*pair, 255 * max(CLIP.std)).items():
                result.differences[measure] = max(difference, result.differences.get(measure, 0))
        if not result.milliseconds:
            result.milliseconds = {stage: host_times[stage] for stage in ("plan", "read", "collate")}
            result.milliseconds["render=host on cpu"] = host_times["render"]
            result.milliseconds[f"render=dali on {device}"] = times["render"]
    return result


def _loaded(recipe: Recipe, render: str, device: torch.device) -> tuple[list[Pixels], dict[str, float]]:
    """Returns the pixels of all batches, and each stage's milliseconds per image in a second pass."""
    with Loader(recipe, device=device, render=render, rank=0, world_size=1, num_threads=1) as loader:
        pixels, before = _pixels(loader), loader.stats()
        _pixels(loader)  # The first pass has compiled the kernels and built the pipelines.
        after = loader.stats()
    images = before["views"] + before["pictures"]
    seconds = {
        stage: total - before["stage_seconds"][stage] for stage, total in after["stage_seconds"].items()
    }
    return pixels, {stage: 1000 * own / images for stage, own in seconds.items()}


def _pixels(batches: Iterable[Batch]) -> list[Pixels]:
    return [{name: batch[key].cpu() for name, key in _KEYS.items() if key in batch} for batch in batches]
