"""From rows to Samples."""

from dali_mm.core.options import unknown
from dali_mm.core.recipe import Recipe, SourceOptions
from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.sources.kinds import KINDS, Content, named_kinds
from dali_mm.sources.paths import Paths
from dali_mm.sources.prepared.manifest import is_prepared
from dali_mm.sources.prepared.source import Prepared
from dali_mm.sources.subset import Subset
from dali_mm.storage.places import Place


def source_options(recipe: Recipe) -> list[SourceOptions]:
    """Each source's keys, checked by its kind."""
    checked = []
    for index, entry in enumerate(recipe.sources):
        if entry.kind not in KINDS:
            raise RecipeError(
                f"sources[{index}].kind: {unknown('kind', entry.kind, named_kinds())} "
                "(a kind of your own needs its module imported, as by `dali-mm --import MODULE`)"
            )
        given = {key: value for key, value in entry if key != "path" or value is not None}
        checked.append(KINDS[entry.kind].options.parse(given, f"sources[{index}]"))
    return checked


def contents(recipe: Recipe, *, taken: tuple[Content, ...] = ()) -> set[Content]:
    """What the recipe's sources hold. Raises for one that holds other than what its format takes."""
    found = [KINDS[options.kind].content for options in source_options(recipe)]
    for index, content in enumerate(found):
        if taken and content not in taken:
            raise RecipeError(f"sources[{index}].kind: format {recipe.format.name!r} takes no {content}")
    return set(found)


def open_sources(recipe: Recipe) -> dict[str, Source]:
    """By name, in the recipe's order. Every source's keys and path are checked before any file is indexed."""
    sources = [(one, Paths(recipe.folder, f"sources[{i}]")) for i, one in enumerate(source_options(recipe))]
    places = [
        paths.anywhere("path", options.path) if isinstance(options.path, Place) else None
        for options, paths in sources
    ]
    named = zip(recipe.source_names, sources, places, strict=True)
    return {name: _open(options, paths, place) for name, (options, paths), place in named}


def _open(options: SourceOptions, paths: Paths, place: Place | None) -> Source:
    if place is not None and is_prepared(place):
        source: Source = Prepared(options, place, paths.where)
    else:
        source = KINDS[options.kind].open(options, paths)
    if options.limit is None or options.limit >= len(source):
        return source
    return Subset(source, options.limit, options.subset == "random")
