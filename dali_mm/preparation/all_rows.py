"""Widens a recipe to all rows of its sources, for the commands that serve both training and evaluation."""

from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sampling import sampling_of
from dali_mm.sources.open import resolve


def with_all_rows(recipe: ResolvedRecipe, *, keeps_lenses: bool = False) -> ResolvedRecipe:
    """Returns the recipe without its sources' ``limit``, ``holdout`` and ``eval_frames``.

    Rows keep their numbers, so those keys can still be applied when the rows are loaded. With
    ``keeps_lenses``, so can ``undistort``.
    """
    entries = []
    for entry, options in zip(recipe.sources, recipe.source_options.values(), strict=True):
        changes: dict[str, object] = {"limit": None, "subset": "first", "holdout": None}
        if sampling_of(options).eval_frames is not None:
            changes["eval_frames"] = None
        if keeps_lenses and getattr(options, "undistort", False):
            changes["undistort"] = False
        entries.append(entry.model_copy(update=changes))
    return resolve(recipe.model_copy(update={"sources": tuple(entries)}))
