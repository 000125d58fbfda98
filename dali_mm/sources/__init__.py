"""From rows to Samples."""

from dataclasses import replace
from functools import partial

from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.recipe.evaluation import EvaluationRecipe, without_augmentation
from dali_mm.recipe.options import unknown
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.geometry_options import GeometryOptions
from dali_mm.sources.holdout import side_of_holdout
from dali_mm.sources.joined import grouped, joined
from dali_mm.sources.kinds import KINDS, Content, named_kinds
from dali_mm.sources.paths import Paths, folders_among
from dali_mm.sources.prepared.manifest import is_prepared
from dali_mm.sources.prepared.source import Prepared
from dali_mm.sources.row_options import RowOptions
from dali_mm.sources.rows.table import names_files
from dali_mm.sources.scene_choice import chosen_scenes
from dali_mm.sources.splits import rows_of_split
from dali_mm.sources.subset import Limited
from dali_mm.sources.tokens.unpaired import Unpaired
from dali_mm.storage.locations import Location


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
        options = KINDS[entry.kind].options.parse(given, f"sources[{index}]")
        checked.append(without_augmentation(options) if isinstance(recipe, EvaluationRecipe) else options)
    return checked


def for_evaluation(recipe: Recipe) -> EvaluationRecipe:
    if isinstance(recipe, EvaluationRecipe):
        return recipe
    return EvaluationRecipe.of(recipe, [options.holdout is not None for options in source_options(recipe)])


def contents(recipe: Recipe, *, taken: tuple[Content, ...] = ()) -> set[Content]:
    """What the recipe's sources hold. Raises for one that holds other than what its format takes."""
    found = [KINDS[options.kind].content for options in source_options(recipe)]
    for index, content in enumerate(found):
        if taken and content not in taken:
            raise RecipeError(f"sources[{index}].kind: format {recipe.format.name!r} takes no {content}")
    return set(found)


def open_sources(recipe: Recipe) -> dict[str, Source]:
    """By name, in the recipe's order. Every source's keys and path are checked before any file is indexed."""
    is_evaluation = isinstance(recipe, EvaluationRecipe)
    checked = []
    for index, (name, options) in enumerate(zip(recipe.source_names, source_options(recipe), strict=True)):
        # Evaluation leaves sources out, so an index would not be that of the user's recipe.
        paths = Paths(recipe.folder, f"sources[{name!r}]" if is_evaluation else f"sources[{index}]")
        places = paths.expanded("path", options.path) if names_files(options.path, paths) else None
        checked.append((name, options, paths, places))
    return {
        name: _wanted_rows(_open(options, paths, places), options, is_evaluation, paths.where)
        for name, options, paths, places in checked
    }


def _open(options: SourceOptions, paths: Paths, places: list[Location] | None) -> Source:
    """All rows of the source. ``places`` is None if the recipe holds the rows themselves."""
    if places is not None:
        source = _open_places(options, paths, places)
    elif isinstance(options, RowOptions) and options.split is not None:
        raise RecipeError(
            f"{paths.where}.split: `path` holds the rows themselves, so give it only that split"
        )
    else:
        source = KINDS[options.kind].open(options, paths)
    if isinstance(options, GeometryOptions) and options.scenes is not None:
        return chosen_scenes(source, options.scenes, paths)
    return source


def _open_places(options: SourceOptions, paths: Paths, places: list[Location]) -> Source:
    kind, folders = KINDS[options.kind], folders_among(places)
    prepared = [place for place in places if place in folders and is_prepared(place)]
    if len(prepared) == len(places):
        return joined([Prepared(options, place, paths.where) for place in places])
    if prepared:
        raise RecipeError(
            f"{paths.where}.path: {prepared[0]} holds prepared shards, but the other paths do not; "
            "give the raw data a source of its own"
        )
    has_scene_folders = kind.content == "scenes" and bool(folders)  # The source finds their split itself.
    if isinstance(options, RowOptions) and options.split is not None and not has_scene_folders:
        places = rows_of_split(places, options.split, paths.where)
        paths = replace(paths, dataset_folders=tuple(sorted(folders, key=str, reverse=True)))
    parts = grouped(places, kind.grouping)
    return joined([kind.open(options.model_copy(update={"path": part}), paths) for part in parts])


def _wanted_rows(source: Source, options: SourceOptions, is_evaluation: bool, where: str) -> Source:
    """One side of the source's ``holdout``, and of that no more than its ``limit``."""
    if options.holdout is not None:
        side = partial(side_of_holdout, holdout=options.holdout, is_held_out=is_evaluation, where=where)
        source = source.with_parts(side) if isinstance(source, Unpaired) else side(source)
    if options.limit is None or options.limit >= len(source):
        return source
    return Limited(source, options.limit, options.subset == "random")
