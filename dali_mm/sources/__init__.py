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


def open_sources(recipe: Recipe) -> dict[str, Source]:
    """By name, in the recipe's order. Every source's keys are checked before any file is indexed."""
    checked = []
    for index, entry in enumerate(recipe.sources):
        where = f"sources[{index}]"
        if entry.kind not in KINDS:
            raise RecipeError(f"{where}.kind: {unknown('kind', entry.kind, KINDS)}")
        options_type, open_kind = KINDS[entry.kind]
        options = options_type.parse(entry.model_dump(exclude_unset=True), where)
        paths = Paths(recipe.folder, where)
        paths.existing("path", options.path)
        checked.append((open_kind, options, paths))
    sources = [open_kind(options, paths) for open_kind, options, paths in checked]
    return dict(zip(recipe.source_names, sources, strict=True))
