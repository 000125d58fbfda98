"""Epochs for trainers whose checkpoints hold an epoch number, but no state of the loader."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from dali_mm.core.batch import Batch
from dali_mm.errors import RecipeError
from dali_mm.loader import Loader
from dali_mm.recipe.recipe import Recipe
from dali_mm.util.seeds import digest

_log = logging.getLogger("dali_mm")


class TrainingEpochs:
    """Gives ``steps`` batches of an endless recipe in each pass.

    Each epoch is a run of its own, whose seed follows from the recipe's seed, the trainer's seed and the
    epoch's number. A resumed job therefore gets the batches that an uninterrupted one gets, without
    replaying earlier epochs. The cost is that the sources are opened again for every epoch.
    """

    def __init__(self, recipe: Recipe, steps: int, seed: int, loader_options: Mapping[str, Any]) -> None:
        if recipe.epochs is not None:
            raise RecipeError(
                "epochs: the trainer counts the epochs itself, so remove this key from the recipe"
            )
        self._recipe, self._steps, self._loader_options = recipe, steps, loader_options
        self.set_epoch(0, seed)

    def set_epoch(self, epoch: int, base_seed: int) -> None:
        """Sets the epoch and the trainer's seed for the following iterations."""
        self._seed = digest(self._recipe.seed, int(base_seed), int(epoch)) % 2**32

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        recipe = self._recipe.model_copy(update={"seed": self._seed})
        with Loader(recipe, steps_per_epoch=self._steps, **self._loader_options) as loader:
            yield from loader


def load_views_recipe(recipe: Any, style: str) -> Recipe:
    """Loads a recipe, and checks that the trainer of that style can read it."""
    loaded = Recipe.load(recipe)
    format_keys = dict(loaded.format)
    if (format_keys["name"], format_keys.get("style", "vggt")) != ("views", style):
        raise RecipeError(f"format: this trainer needs {{name: views, style: {style}}}, not {format_keys}")
    if loaded.outputs.pixels == "uint8":
        raise RecipeError(
            "outputs.pixels: this trainer needs pixels from 0 to 1, which 'uint8' does not give"
        )
    if loaded.fillers == "blank":
        raise RecipeError("fillers: this trainer cannot learn from 'blank' fillers, so use 'repeat'")
    return loaded


def warn_of_differences(settings: Mapping[str, tuple[Any, Any]]) -> None:
    """Warns of each setting in which the trainer's configuration differs from the recipe.

    ``settings`` maps a key of the trainer's configuration to its value there and its value in the recipe.
    """
    for key, (in_trainer, in_recipe) in settings.items():
        if in_trainer is not None and _as_lists(in_trainer) != _as_lists(in_recipe):
            _log.warning(
                "%s is %s, but the recipe decides and gives %s", key, in_trainer, _as_lists(in_recipe)
            )


def _as_lists(value: Any) -> Any:
    """Turns tuples and OmegaConf's lists into lists, so that they can be compared."""
    return [_as_lists(entry) for entry in value] if hasattr(value, "__iter__") else value
