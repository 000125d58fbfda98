"""nanoVLM's rows: ``images``, and ``texts`` of questions and answers, each pair with its ratings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dali_mm.core.sample import Turn
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import Options
from dali_mm.sources.fields import field, text_of
from dali_mm.sources.placeholders import join_text
from dali_mm.sources.row_media import RowMedia


class MinRatings(Options):
    relevance: float = 1
    """Of `relevance_ratings`."""
    image_correspondence: float = 1
    """Of `image_correspondence_ratings`."""
    visual_dependency: float = 1
    """Of `visual_dependency_ratings`."""
    formatting: float = 1
    """Of `formatting_ratings`."""


def rated_turns(row: Mapping[str, Any], least: MinRatings, media: RowMedia) -> tuple[Turn, ...]:
    """The pairs that no rating rules out, with all images before the first. Images are opened last."""
    pairs = field(row, "texts", list)
    if not pairs or not all(isinstance(pair, Mapping) for pair in pairs):
        raise DataError(f"'texts' must be a list of objects with 'user' and 'assistant', not {pairs!r:.60}")
    kept = set(range(len(pairs)))
    for name, threshold in least:
        key = f"{name}_ratings"
        for index, rating in enumerate(field(row, key, list) if key in row else ()):
            if not (rating is None or isinstance(rating, int | float | np.number)):
                raise DataError(f"{key!r} must hold numbers, not {rating!r:.30}")
            if rating is not None and rating < threshold:
                kept.discard(index)
    if not kept:
        raise DataError("every turn has a rating below min_ratings", Reason.FILTERED)
    named = row.get("images") or row.get("image") or []
    images = [media.image(entry) for entry in (named if isinstance(named, list) else [named])]
    turns = []
    for index in sorted(kept):
        question, answer = (
            text_of(pairs[index].get(role), f"texts[{index}].{role}").replace("<|image|>", "")
            for role in ("user", "assistant")
        )
        turns += [Turn("user", join_text([*images, question])), Turn("assistant", (answer,), loss=True)]
        images = []
    return tuple(turns)
