"""Lets validation follow a run that was saved before the rule of ``holdout`` changed, and keeps its rows.

A validation loader is given no state, so it learns of that run from the process's latest training loader.
"""

import logging
from typing import Any

from dali_mm.recipe.recipe import Recipe
from dali_mm.runtime.schedule import Schedule

_kept: dict[tuple[str, ...], dict[str, Any]] = {}


def note_training(schedule: Schedule) -> None:
    """Records the values that a training run keeps."""
    for key in _keys(schedule.recipe):
        _kept.pop(key, None)
        if schedule.kept:
            _kept[key] = schedule.kept
    if "sources.holdout_groups" in schedule.kept:
        logging.getLogger("dali_mm").warning(
            "the run keeps the rows that it held out when it was saved; to validate it in another process, "
            "set `holdout_groups: false` in its sources"
        )


def kept_by_training(recipe: Recipe) -> dict[str, Any]:
    """Returns the values that the training run of this evaluation recipe keeps."""
    kept = next((_kept[key] for key in _keys(recipe) if key in _kept), {})
    return {
        key: kept[key]
        for key in kept
        if key.startswith("sources.") or key.partition(".")[0] not in recipe.model_fields_set
    }


def _keys(recipe: Recipe) -> list[tuple[str, ...]]:
    return [
        (str(recipe.folder), entry.kind, str(entry.path[:1] if isinstance(entry.path, list) else entry.path))
        for entry in recipe.sources
        if getattr(entry, "holdout", None) or getattr(entry, "eval_frames", None)
    ]
