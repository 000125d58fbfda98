"""Resolves a recipe by the kinds of its sources, and opens them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from dali_mm.core.notice import MIXED_SPLITS
from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.recipe.options import unknown
from dali_mm.recipe.recipe import FormatEntry, Recipe
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sampling import keys_that_are_set
from dali_mm.recipe.sources import SourceEntry, SourceOptions
from dali_mm.recipe.views import SAMPLING_KEYS, ViewOptions
from dali_mm.sources.conversations.about_scenes import AboutScenes, SceneIndex
from dali_mm.sources.conversations.scene_keys import SceneKeys
from dali_mm.sources.kinds import BUILT_IN_KINDS, KINDS, Kind, kind_of_entry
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

_FRAMES_OF_A_QUESTION = 8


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


def lent_scenes(recipe: ResolvedRecipe) -> tuple[ResolvedRecipe | None, dict[str, list[str]]]:
    """Returns a recipe of all the scenes that ``scenes_from`` names, and their names for each source."""
    own = {name: one.scenes_from for name, one in recipe.source_options.items() if isinstance(one, SceneKeys)}
    listed = [entry for entries in own.values() for entry in entries or ()]
    if not listed:
        return None, {}
    entries = [entry for index, entry in enumerate(listed) if entry not in listed[:index]]
    sampling = {key: value for key, value in keys_that_are_set(recipe.views).items() if key in SAMPLING_KEYS}
    views = ViewOptions.parse({"sampler": "even", "count": _FRAMES_OF_A_QUESTION} | sampling, "views")
    scenes = Recipe(
        sources=tuple(entries),
        format=FormatEntry(name="views"),
        views=views,
        on_error=recipe.on_error,
        error_budget=recipe.error_budget,
        accept_truncated=recipe.accept_truncated,
    )
    scenes._folder = recipe.folder
    with _as_part_of_scenes_from():
        resolved = resolve(scenes)
        for index, (name, content) in enumerate(resolved.contents.items()):
            if content != "scenes":
                raise RecipeError(f"sources[{index}].kind: it must hold scenes, not {content}")
            for key in resolved.view_settings[name].views.model_fields_set - SAMPLING_KEYS:
                raise RecipeError(f"sources[{index}].views.{key}: the frames of a question are shown whole")
    names = resolved.source_names
    return resolved, {name: [names[entries.index(entry)] for entry in own[name]] for name in own if own[name]}


def scene_indexes(recipe: ResolvedRecipe) -> dict[str, SceneIndex]:
    """Opens the scenes of each source that has ``scenes_from``."""
    scenes, names = lent_scenes(recipe)
    if scenes is None:
        return {}
    with _as_part_of_scenes_from():
        sources = open_sources(scenes)
    for source in sources.values():  # The questions say which scenes are trained on.
        source.notices = [notice for notice in source.notices if notice.topic != MIXED_SPLITS]
    indexes = {}
    for name, own in names.items():
        keys = dict(recipe.source_options[name])
        opened = [(sources[one], scenes.view_settings[one]) for one in dict.fromkeys(own)]
        indexes[name] = SceneIndex(opened, keys["frame_rate"] if keys["scene_as"] == "video" else None)
    return indexes


@contextmanager
def _as_part_of_scenes_from() -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise RecipeError(re.sub(r"^sources\[\d+\]", "scenes_from", str(error))) from None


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
    for name, scenes in scene_indexes(recipe).items():
        rows, options, paths = opened[number := recipe.source_names.index(name)]
        assert isinstance(options, SceneKeys)
        is_users = any(entry.kind not in BUILT_IN_KINDS for entry in options.scenes_from)
        opened[number] = AboutScenes(rows, scenes, runs_users_code=is_users), options, paths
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
