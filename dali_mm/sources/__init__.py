"""From rows to Samples."""

from dali_mm.core.options import unknown
from dali_mm.core.recipe import Recipe, SourceOptions
from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.sources.kinds import KINDS, Content
from dali_mm.sources.paths import Paths


def source_options(recipe: Recipe) -> list[SourceOptions]:
    """Each source's keys, checked by its kind."""
    checked = []
    for index, entry in enumerate(recipe.sources):
        if entry.kind not in KINDS:
            raise RecipeError(f"sources[{index}].kind: {unknown('kind', entry.kind, KINDS)}")
        checked.append(KINDS[entry.kind].options.parse(dict(entry), f"sources[{index}]"))
    return checked


def contents(recipe: Recipe, *, refused: tuple[Content, ...] = ()) -> set[Content]:
    """What the recipe's sources hold. Raises for one that holds what its format refuses."""
    found = [KINDS[options.kind].content for options in source_options(recipe)]
    for index, content in enumerate(found):
        if content in refused:
            raise RecipeError(f"sources[{index}].kind: format {recipe.format.name!r} takes no {content}")
    return set(found)


def open_sources(recipe: Recipe) -> dict[str, Source]:
    """By name, in the recipe's order. Every source's keys and path are checked before any file is indexed."""
    sources = [(one, Paths(recipe.folder, f"sources[{i}]")) for i, one in enumerate(source_options(recipe))]
    for options, paths in sources:
        paths.existing("path", options.path)
    opened = (KINDS[options.kind].open(options, paths) for options, paths in sources)
    return dict(zip(recipe.source_names, opened, strict=True))
