"""A recipe opened to be looked at."""

from dali_mm.recipe.recipe import Recipe
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.schedule import Schedule


def opened(recipe: Recipe, threads: int | None = None, world_size: int = 1) -> Schedule:
    """As the first rank sees it, and going on past bad data whatever the recipe says."""
    placement = Placement.resolve("cpu", "host", 0, world_size, threads)
    return Schedule(recipe.model_copy(update={"on_error": "skip"}), placement)
