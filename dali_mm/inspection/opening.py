"""Opens a recipe for inspection instead of training."""

from dali_mm.recipe.recipe import Recipe
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.schedule import Schedule
from dali_mm.sources.open import resolve


def opened(recipe: Recipe, threads: int | None = None, world_size: int = 1) -> Schedule:
    """Returns the recipe's schedule for rank 0 on the CPU, with ``on_error`` forced to "skip"."""
    placement = Placement.resolve("cpu", "host", 0, world_size, threads)
    return Schedule(resolve(recipe.model_copy(update={"on_error": "skip"})), placement)
