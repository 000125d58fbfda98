"""From rows to Samples. A kind of source is one file, which owns its options, and one line here."""

from collections.abc import Callable
from typing import Any

from dali_mm.core.options import unknown
from dali_mm.core.recipe import Recipe, SourceOptions
from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.sources.conversations import ConversationOptions, Conversations
from dali_mm.sources.paths import Paths
from dali_mm.sources.scene_qa import SceneQA, SceneQAOptions
from dali_mm.sources.scenes.source import SceneOptions, Scenes

KINDS: dict[str, tuple[type[SourceOptions], Callable[[Any, Paths], Source]]] = {
    "conversations": (ConversationOptions, Conversations),
    "scene_qa": (SceneQAOptions, SceneQA),
    "scenes": (SceneOptions, Scenes),
}


def source_options(recipe: Recipe) -> list[SourceOptions]:
    """Each source's keys, checked by its kind."""
    checked = []
    for index, entry in enumerate(recipe.sources):
        if entry.kind not in KINDS:
            raise RecipeError(f"sources[{index}].kind: {unknown('kind', entry.kind, KINDS)}")
        checked.append(KINDS[entry.kind][0].parse(dict(entry), f"sources[{index}]"))
    return checked


def open_sources(recipe: Recipe) -> dict[str, Source]:
    """By name, in the recipe's order. Every source's keys and path are checked before any file is indexed."""
    sources = [(one, Paths(recipe.folder, f"sources[{i}]")) for i, one in enumerate(source_options(recipe))]
    for options, paths in sources:
        paths.existing("path", options.path)
    opened = (KINDS[options.kind][1](options, paths) for options, paths in sources)
    return dict(zip(recipe.source_names, opened, strict=True))
