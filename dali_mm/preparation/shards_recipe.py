"""Writes the recipe that reads prepared shards, unless the user has edited the one that is there."""

import logging
import os
from pathlib import Path
from typing import Any

import yaml

from dali_mm.errors import RecipeError
from dali_mm.recipe.files import RECIPE_NAME, read_recipe_file, recipe_file_at
from dali_mm.recipe.options import as_location, is_url
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.sources.prepared.manifest import MEDIA_LOCATION_KEYS
from dali_mm.sources.rows.table import names_files
from dali_mm.sources.scenes.options import GeometryOptions
from dali_mm.sources.selection.paths import Paths
from dali_mm.storage.files import read_text
from dali_mm.storage.locations import Location, inside, kind_of
from dali_mm.storage.writing import atomic_write
from dali_mm.util.seeds import digest

_HEADING = "# Written by `dali-mm prepare`."


def refuse_foreign_recipe(out: Location) -> None:
    """Raises ``RecipeError`` if the folder has a recipe that ``prepare`` did not write."""
    target = inside(out, RECIPE_NAME)
    if kind_of(target) and _HEADING not in read_text(target):
        raise RecipeError(
            f"{target} exists and was not written by `dali-mm prepare`; choose a new or empty folder"
        )


def write_recipe(out: Location, body: str) -> None:
    """Writes the recipe under a heading with its digest, by which a later run tells whether it was edited."""
    target = inside(out, RECIPE_NAME)
    if kind_of(target):
        existing = read_text(target)
        existing_body = existing.partition("\n")[2]
        if existing_body != body and existing != _with_heading(existing_body):
            logging.getLogger("dali_mm").warning("%s has been edited, so it is kept as it is", target)
            return
    with atomic_write(target) as file:
        file.write(_with_heading(body).encode())


def _with_heading(body: str) -> str:
    return f"{_HEADING} Its digest was {digest(body):016x}.\n{body}"


def recipe_of_shards(
    out: Location,
    file: Path,
    recipe: ResolvedRecipe,
    folders: dict[str, str],
    scene_folders: dict[str, list[str]],
) -> str:
    """Returns the YAML of the recipe that reads the shards.

    ``scene_folders`` holds the folders of each source's ``scenes_from``. Other local paths are resolved
    against the original recipe's folder, so that they work from ``out``.
    """

    def resolve_if_local(value: Any) -> Any:
        is_local = isinstance(value, str) and os.path.exists(recipe.folder / os.path.expanduser(value))
        return str(recipe.folder / os.path.expanduser(value)) if is_local else value

    def resolve_path(path: str) -> str:
        location = as_location(path)
        return str(recipe.folder / location.expanduser()) if isinstance(location, Path) else location

    def of_shards(entry: dict[str, Any], folder: str, *, has_scenes: bool) -> dict[str, Any]:
        new_entry = {key: value for key, value in entry.items() if key not in MEDIA_LOCATION_KEYS}
        if has_scenes:
            new_entry.pop("scenes", None)  # The shards hold no other scenes.
            new_entry |= {
                key: resolve_path(entry[key])
                for key in ("eval_frames", "covisibility_folder")
                if entry.get(key)
            }
        return new_entry | {"path": folder if isinstance(out, Path) else inside(out, folder)}

    document = read_recipe_file(recipe_file_at(file))
    sources = []
    for section, key in ((document, "tokenizer"), (document.get("format"), "processor")):
        if isinstance(section, dict) and section.get(key, "bytes") != "bytes":
            section[key] = resolve_if_local(section[key])
    for entry, (name, parsed) in zip(document["sources"], recipe.source_options.items(), strict=True):
        if name in folders:
            new_entry = of_shards(entry, folders[name], has_scenes=isinstance(parsed, GeometryOptions))
            if name in scene_folders:
                written = (
                    entry["scenes_from"] if isinstance(entry["scenes_from"], list) else [entry["scenes_from"]]
                )
                new_entry["scenes_from"] = [
                    of_shards(keys if isinstance(keys, dict) else {}, folder, has_scenes=True)
                    for keys, folder in zip(written, scene_folders[name], strict=True)
                ]
        else:
            new_entry = dict(entry)
            for key, value in parsed:
                if key in entry and isinstance(value, Path):
                    new_entry[key] = resolve_path(entry[key])
                elif key in ("path", "texts") and names_files(value, Paths(recipe.folder, "sources")):
                    new_entry[key] = value if is_url(value) else [resolve_path(path) for path in value]
        sources.append(new_entry | {"name": name})
    return yaml.safe_dump(document | {"sources": sources}, sort_keys=False)
