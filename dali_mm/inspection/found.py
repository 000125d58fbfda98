"""What ``init`` has found: a source, with a word on each of its keys."""

from dataclasses import dataclass, field
from typing import Any

from dali_mm.core.sample import Source
from dali_mm.recipe.recipe import Recipe
from dali_mm.sources import open_sources


@dataclass(slots=True)
class Found:
    source: dict[str, Any]
    summary: str
    format: dict[str, Any] = field(default_factory=lambda: {"name": "g2vlm"})
    comments: dict[str, str] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    is_ready: bool = True
    """Whether the recipe can be used as it is."""


def open_source(source: dict[str, Any]) -> Source:
    (opened,) = open_sources(Recipe.load({"sources": [source]})).values()
    return opened


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
