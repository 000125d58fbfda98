"""Reads nanoVLM's rows, which have ``images``, and ``texts`` with rated pairs of a question and an answer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dali_mm.core.sample import Turn
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import Options
from dali_mm.sources.conversations.content import ContentReader
from dali_mm.sources.conversations.listed_media import take_images
from dali_mm.sources.conversations.placeholders import join_text
from dali_mm.sources.rows.fields import field, text_of
from dali_mm.sources.rows.keys import is_empty, unread_keys

_ROLES = ("user", "assistant")


class MinRatings(Options):
    """The lowest acceptable value of each rating in nanoVLM's rows."""

    relevance: float = 1
    """A question and its answer are left out if their entry in `relevance_ratings` is lower than this."""
    image_correspondence: float = 1
    """A question and its answer are left out if their entry in `image_correspondence_ratings` is lower than
    this."""
    visual_dependency: float = 1
    """A question and its answer are left out if their entry in `visual_dependency_ratings` is lower than
    this."""
    formatting: float = 1
    """A question and its answer are left out if their entry in `formatting_ratings` is lower than this."""


def take_rated_turns(row: dict[str, Any], min_ratings: MinRatings, reader: ContentReader) -> list[Turn]:
    """Removes the row's pairs, and returns the turns of those that have no rating below ``min_ratings``.

    All images go before the first question. They are opened only after the ratings have been checked.
    """
    pairs = field(row, "texts", list)
    if not pairs or not all(isinstance(pair, Mapping) for pair in pairs):
        raise DataError(f"'texts' must be a list of objects with 'user' and 'assistant', not {pairs!r:.60}")
    del row["texts"]
    kept = set(range(len(pairs)))
    for name, threshold in min_ratings:
        key = f"{name}_ratings"
        for index, rating in enumerate(field(row, key, list) if key in row else ()):
            if not (rating is None or isinstance(rating, int | float | np.number)):
                raise DataError(f"{key!r} must hold numbers, not {rating!r:.30}")
            if rating is not None and rating < threshold:
                kept.discard(index)
        row.pop(key, None)
        row.pop(f"{name}_min", None)  # FineVision also gives the lowest of each list of ratings.
    if not kept:
        raise DataError("every turn has a rating below min_ratings", Reason.FILTERED)
    preferred = {"images": row.pop("images")} if not is_empty(row.get("images")) else row
    images = [reader.media.image(entry) for entry in take_images(preferred)[0]]
    turns = []
    for index in sorted(kept):
        pair = reader.keys.apply(pairs[index], _ROLES)
        question, answer = (
            text_of(pair.get(role), f"texts[{index}].{role}").replace("<|image|>", "") for role in _ROLES
        )
        reader.notices += unread_keys(pair, "a turn", _ROLES)
        turns += [Turn("user", join_text([*images, question])), Turn("assistant", (answer,), loss=True)]
        images = []
    return turns
