"""A replacement for Pi3's ``datasets.create_dataloader``."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from dali_mm.compat.epochs import TrainingEpochs, load_views_recipe, warn_of_differences
from dali_mm.errors import RecipeError
from dali_mm.formats.views import DEFAULT_IMAGES
from dali_mm.loader import Loader
from dali_mm.recipe.recipe import Recipe
from dali_mm.runtime.ranks import require_int
from dali_mm.sources.open import resolve

__all__ = ["create_dataloader"]

_TEST_VIEWS = 8
# The height is rounded down to a multiple of the patch, so this aspect gives 518 x 336.
_TEST_SIZE = {"size": 518, "aspect": (0.65, 0.65), "area": None}

_log = logging.getLogger("dali_mm")


class _ViewLists:
    """Yields each batch as a plain list of views. Pi3 calls ``dataset.set_epoch`` if that method exists."""

    def __init__(self, dataset: TrainingEpochs | Loader) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        return (batch["views"] for batch in self.dataset)


def create_dataloader(cfg: Mapping[str, Any], mode: str, **loader_options: Any) -> _ViewLists:
    """Builds Pi3's training or validation loader from a recipe.

    Args:
        cfg: Pi3's configuration, with the path of a recipe under ``recipe``. Validation reads that recipe's
            held-out scenes, or else the recipe under ``test_recipe``, which is evaluated as it is written.
        mode: ``"train"`` or ``"test"``.
        loader_options: Arguments for ``Loader``, such as ``device`` and ``num_threads``.
    """
    if mode not in ("train", "test"):
        raise RecipeError(f"mode: must be 'train' or 'test', not {mode!r}")
    if not cfg.get("recipe"):
        raise RecipeError("recipe: Pi3's configuration names no recipe; add +recipe=PATH to the command")
    if mode == "test":
        return _ViewLists(Loader(_test_recipe(cfg), mode="eval", **loader_options))
    recipe, train = load_views_recipe(cfg["recipe"], "pi3"), cfg["train"]
    require_int("train.iters_per_epoch", train["iters_per_epoch"], 1)
    _warn_of_mismatches(recipe, train)
    return _ViewLists(TrainingEpochs(recipe, train["iters_per_epoch"], train["base_seed"], loader_options))


def _test_recipe(cfg: Mapping[str, Any]) -> Recipe:
    """Returns the recipe for validation.

    Pi3 validates on 8 views, at the training size if that is fixed, and otherwise at 518 x 336.
    """
    if cfg.get("test_recipe"):
        return load_views_recipe(cfg["test_recipe"], "pi3")
    recipe = load_views_recipe(cfg["recipe"], "pi3")
    if not resolve(recipe).holds_rows_out:
        _log.warning(
            "no source has a `holdout` and there is no `test_recipe`, so validation reads the training scenes"
        )
    count = min(_TEST_VIEWS, recipe.packing.max_images or _TEST_VIEWS)
    changes = {"count": (count, count), **(_TEST_SIZE if recipe.views.area else {})}
    return recipe.model_copy(update={"views": recipe.views.model_copy(update=changes)})


def _warn_of_mismatches(recipe: Recipe, train: Mapping[str, Any]) -> None:
    views = recipe.views
    sizes = views.sizes or [[views.size, round(views.size * aspect)] for aspect in sorted(set(views.aspect))]
    warn_of_differences(
        {
            "train.image_num_range": (train.get("image_num_range"), views.count),
            "train.max_img_per_gpu": (
                train.get("max_img_per_gpu"),
                recipe.packing.max_images or DEFAULT_IMAGES,
            ),
            "train.pixel_count_range": (train.get("pixel_count_range"), views.area),
            "train.resolution": (train.get("resolution"), None if views.area else sizes),
        }
    )
