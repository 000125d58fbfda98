"""The sources that ``dali-mm init`` proposes for a recipe, and a helper that opens them."""

from dataclasses import dataclass, field
from typing import Any

from dali_mm.core.sample import Source
from dali_mm.recipe.recipe import Recipe
from dali_mm.sources.open import open_sources, resolve


@dataclass(slots=True)
class Proposal:
    """A source that ``dali-mm init`` has found, with the comments that go into the recipe."""

    source: dict[str, Any]
    """The source's recipe keys."""
    summary: str
    format: dict[str, Any] = field(default_factory=lambda: {"name": "g2vlm"})
    """The ``format`` section that the source needs."""
    comments: dict[str, str] = field(default_factory=dict)
    """Comments on the keys of ``source``, by key."""
    doubts: list[str] = field(default_factory=list)
    """Warnings for the user, such as guesses that were made and data that could not be read."""
    has_single_views: bool = False
    """Whether the source is of images without poses."""
    is_ready: bool = True
    """Whether the source can be used without editing the recipe."""


def open_source(source: dict[str, Any]) -> Source:
    """Opens one source from its recipe keys."""
    (opened,) = open_sources(resolve(Recipe.load({"sources": [source]}))).values()
    return opened
