"""Resolves a recipe by the kinds of its sources, and opens them."""

from dataclasses import replace

from dali_mm.core.notice import MIXED_SPLITS
from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.recipe.options import unknown
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sources import SourceEntry, SourceOptions
from dali_mm.sources.kinds import KINDS, Kind, kind_of_entry
from dali_mm.sources.prepared.manifest import is_prepared
from dali_mm.sources.prepared.source import Prepared
from dali_mm.sources.rows.datasets_files import hub_dataset, is_hub_name
from dali_mm.sources.rows.options import ALL_SPLITS, RowOptions
from dali_mm.sources.rows.table import RowSource, names_files
from dali_mm.sources.scenes.options import GeometryOptions
from dali_mm.sources.selection.energon import energon_split
from dali_mm.sources.selection.file_notices import file_notices
from dali_mm.sources.selection.joined import grouped, joined
from dali_mm.sources.selection.paths import Paths, folders_among, has_wildcards
from dali_mm.sources.selection.scene_choice import chosen_scenes
from dali_mm.sources.selection.splits import paths_of_split
from dali_mm.sources.selection.wanted_rows import wanted_rows
from dali_mm.storage.locations import Location
from dali_mm.storage.tree import is_folder


def resolve(recipe: Recipe) -> ResolvedRecipe:
    """Validates each source's keys by its kind, and merges them with the recipe's. It opens no file."""
    options, contents = {}, {}
    for index, (name, entry) in enumerate(zip(recipe.source_names, recipe.sources, strict=True)):
        kind = _kind(entry, f"sources[{index}]")
        keys = {key: value for key, value in entry if key != "path" or value is not None}
        source = kind.options.parse(keys, f"sources[{index}]")
        if (
            isinstance(source, RowOptions)
            and "split" in kind.options.model_fields
            and source.split == ALL_SPLITS
        ):
            source = source.model_copy(update={"split": None})
        options[name], contents[name] = source, kind.content
    training = recipe.written if isinstance(recipe, ResolvedRecipe) and recipe.mode == "eval" else None
    return ResolvedRecipe.of(recipe, options, contents, training)


def _kind(entry: SourceEntry, where: str) -> Kind:
    if (kind := kind_of_entry(entry)) is None:
        raise RecipeError(
            f"{where}.kind: {unknown('kind', entry.kind, KINDS)} "
            "(a kind of your own needs its module imported, as by `dali-mm --import MODULE`)"
        )
    return kind


def open_sources(recipe: ResolvedRecipe) -> dict[str, Source]:
    """Opens the recipe's sources, and returns them by name in the recipe's order.

    Every source's path is checked before any file is indexed.
    """
    is_evaluation = recipe.mode == "eval"
    checked = []
    for index, (name, options) in enumerate(recipe.source_options.items()):
        # An evaluation recipe omits some sources, so its indexes differ from the user's. Errors use the name.
        paths = Paths(recipe.folder, f"sources[{name!r}]" if is_evaluation else f"sources[{index}]")
        if isinstance(options, RowOptions) and is_hub_name(options.path, paths):
            rows = hub_dataset(options.path, options.split, paths)
            options = options.model_copy(update={"path": rows, "split": None})
        locations = paths.expanded("path", options.path) if names_files(options.path, paths) else None
        checked.append((_kind(recipe.sources[index], paths.where), options, paths, locations))
    opened = [(_open(kind, options, paths, found), options, paths) for kind, options, paths, found in checked]
    for entry, (source, _, _) in zip(recipe.sources, opened, strict=True):
        if getattr(entry, "split", None) == ALL_SPLITS:
            source.notices = [notice for notice in source.notices if notice.topic != MIXED_SPLITS]
    return dict(zip(recipe.source_names, wanted_rows(opened, is_evaluation), strict=True))


def _open(kind: Kind, options: SourceOptions, paths: Paths, locations: list[Location] | None) -> Source:
    """Opens a source without applying its ``holdout`` and ``limit``.

    ``locations`` is None if the recipe holds the rows themselves.
    """
    if locations is not None:
        source = _open_locations(kind, options, paths, locations)
    elif isinstance(options, RowOptions) and options.split is not None:
        raise RecipeError(
            f"{paths.where}.split: `path` holds the rows themselves, so there are no files to choose from; "
            "remove `split`, and put only that split's rows in `path`"
        )
    else:
        source = kind.open(options, paths)
    if isinstance(options, GeometryOptions) and options.scenes is not None:
        return chosen_scenes(source, options.scenes, paths)
    return source


def _open_locations(kind: Kind, options: SourceOptions, paths: Paths, locations: list[Location]) -> Source:
    folders = folders_among(locations)
    prepared = [location for location in locations if location in folders and is_prepared(location)]
    if len(prepared) == len(locations):
        return joined([Prepared(options, kind.content, location, paths.where) for location in locations])
    if prepared:
        raise RecipeError(
            f"{paths.where}.path: {prepared[0]} holds prepared shards, but the other paths do not; "
            "give the raw data a source of its own"
        )
    # A source of scenes applies `split` to its folders itself.
    has_scene_folders = kind.content == "scenes" and (bool(folders) or any(map(is_folder, locations)))
    split, notices = options.split if isinstance(options, RowOptions) else None, []
    if isinstance(options, RowOptions) and not has_scene_folders:
        paths = replace(paths, dataset_folders=tuple(sorted(folders, key=str, reverse=True)))
        listed = [energon_split(one, split, paths.where) if one in folders else None for one in locations]
        found = [one for one in listed if one]
        others = [location for location, one in zip(locations, listed, strict=True) if not one]
        if others and split is not None:
            others = paths_of_split(others, split, paths.where)
        locations = [*others, *(shard for one in found for shard in one.shards)]
        paths = replace(
            paths, excluded_rows={key: rows for one in found for key, rows in one.excluded.items()}
        )
        notices = [notice for one in found for notice in one.notices]
    groups = grouped(locations, kind.grouping)
    parts = [kind.open(options.model_copy(update={"path": group}), paths) for group in groups]
    source = joined(parts)
    if folders or has_wildcards(options.path):  # Files that are named one by one were chosen on purpose.
        files = [file for part in parts if isinstance(part, RowSource) for file in part.files]
        source.notices = [*source.notices, *notices, *file_notices(files, bool(split or notices))]
    return source
