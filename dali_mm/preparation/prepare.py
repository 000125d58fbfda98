"""Turns a recipe into a folder of shards for each source, and a new recipe that reads those shards."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import yaml

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, RecipeError
from dali_mm.preparation.all_rows import with_all_rows
from dali_mm.preparation.conversion import Storage
from dali_mm.preparation.shards import ShardWriter, WriteStats
from dali_mm.recipe.files import RECIPE_NAME, read_recipe_file, recipe_file_at
from dali_mm.recipe.options import as_location, is_url
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sources import SourceOptions
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.schedule import Schedule
from dali_mm.sources import source_options
from dali_mm.sources.geometry_options import GeometryOptions
from dali_mm.sources.kinds import KINDS
from dali_mm.sources.paths import Paths
from dali_mm.sources.prepared.index import checked_index
from dali_mm.sources.prepared.manifest import (
    MEDIA_LOCATION_KEYS,
    PREPARED_VERSION,
    Manifest,
    settings_of,
    shard_names,
)
from dali_mm.sources.row_options import RowOptions
from dali_mm.sources.rows.table import names_files, row_files
from dali_mm.sources.sampling_options import sampling_of
from dali_mm.sources.splits import paths_of_split
from dali_mm.storage.files import read_blob
from dali_mm.storage.locations import MANIFEST, Location, inside, kind_of, stamp_of, stamps_in
from dali_mm.storage.writing import atomic_write
from dali_mm.util.progress import progress_bar
from dali_mm.util.seeds import digest
from dali_mm.util.threads import Workers

_HEADING = "# Written by `dali-mm prepare`.\n"


@dataclass(frozen=True, slots=True)
class Preparation:
    """The settings of one ``dali-mm prepare`` command, which writes to the folder or URL ``out``."""

    out: Location
    max_side: int | None = None
    depth: Literal["keep", "tiff"] = "keep"
    shard_bytes: int = 1 << 29
    threads: int | None = None
    colour: Literal["keep", "tiff"] = "keep"
    video_fps: float | None = None

    @property
    def _storage(self) -> Storage:
        return Storage(self.max_side, self.depth, self.colour, self.video_fps)

    def run(self, recipe_file: Path) -> list[WriteStats]:
        """Writes this rank's share of the missing shards, and returns the statistics of each source.

        Token sources are not copied. The new recipe reads them from their original location.
        """
        recipe = Recipe.load(recipe_file)
        target = inside(self.out, RECIPE_NAME)
        if kind_of(target) and read_blob(Blob(str(target)), 0, len(_HEADING)) != _HEADING.encode():
            raise RecipeError(
                f"{target} exists and was not written by `dali-mm prepare`; choose a new or empty folder"
            )
        options = dict(zip(recipe.source_names, source_options(recipe), strict=True))
        folders = _folder_names(
            [name for name, source in options.items() if KINDS[source.kind].content != "tokens"]
        )
        if not folders:
            raise RecipeError(
                "sources: there is nothing to prepare, because all are token sources, which are read in "
                "place; their rows may be stored in WebDataset tars"
            )
        placement = Placement.resolve("cpu", "host", None, None, self.threads)
        schedule = Schedule(_with_lenses(with_all_rows(recipe)), placement)
        with Workers(placement.threads, "worker") as workers:
            writers = {name: ShardWriter(schedule, name, workers, self._storage) for name in folders}
            locations = {name: inside(self.out, folder) for name, folder in folders.items()}
            manifests = {
                name: self._manifest(schedule, options[name], writers[name], locations[name])
                for name in folders
            }
            with atomic_write(target) as file:
                file.write(self._recipe_text(recipe_file, recipe, options, folders).encode())
            for name in folders:
                _write_shards(writers[name], locations[name], manifests[name], placement)
        return [writer.stats for writer in writers.values()]

    def _manifest(
        self, schedule: Schedule, options: SourceOptions, writer: ShardWriter, folder: Location
    ) -> Manifest:
        """Writes the manifest of a new folder, or returns the existing one if its settings still match."""
        source = schedule.sources[writer.stats.name]
        existing_files = stamps_in(folder) if kind_of(folder) else {}
        new_manifest = partial(
            Manifest,
            version=PREPARED_VERSION,
            kind=options.kind,
            settings={key: key != "undistort" and value for key, value in settings_of(options).items()},
            fingerprint=source.fingerprint,
            origin=_origin(options, schedule.recipe),
            blocks=tuple(source.blocks),
            **self._storage._asdict(),
            notices=tuple((notice.topic, notice.message) for notice in source.notices),
        )
        if not existing_files:
            manifest = new_manifest(rows_per_shard=max(1, int(self.shard_bytes / writer.bytes_per_row())))
            with atomic_write(inside(folder, MANIFEST)) as file:
                file.write(manifest.model_dump_json().encode())
            return manifest
        if not kind_of(inside(folder, MANIFEST)):
            raise RecipeError(f"{folder} holds files that were not prepared; choose a new or empty folder")
        existing = Manifest.read(folder)
        kept = {key: dict(existing)[key] for key in ("version", "settings", "rows_per_shard", "notices")}
        changed = [key for key, value in new_manifest(**kept) if value != dict(existing)[key]]
        if existing.other_settings(options).keys() - {"undistort"}:
            changed.append("settings")
        if changed:
            descriptions = {
                "fingerprint": "rows",
                "blocks": "rows",
                "origin": "raw files (moved, or changed)",
            }
            differences = ", ".join(dict.fromkeys(descriptions.get(key, key) for key in changed))
            raise RecipeError(
                f"{folder} was prepared earlier with different {differences}; "
                "remove it, or choose a new folder"
            )
        if existing.version != PREPARED_VERSION and not all(
            _is_complete(folder, existing, shard, existing_files) for shard in range(existing.shards)
        ):
            raise RecipeError(
                f"{folder} was begun in format version {existing.version} and has missing or damaged shards, "
                f"but this dali-mm writes version {PREPARED_VERSION}; remove the folder and prepare it "
                "again, or finish it with the release that began it"
            )
        return existing

    def _recipe_text(
        self, file: Path, recipe: Recipe, options: dict[str, SourceOptions], folders: dict[str, str]
    ) -> str:
        """Returns the YAML of the recipe that reads the shards.

        Other local paths are resolved against the original recipe's folder, so that they work from ``out``.
        """

        def resolve_if_local(value: Any) -> Any:
            is_local = isinstance(value, str) and os.path.exists(recipe.folder / os.path.expanduser(value))
            return str(recipe.folder / os.path.expanduser(value)) if is_local else value

        def resolve_path(path: str) -> str:
            location = as_location(path)
            return str(recipe.folder / location.expanduser()) if isinstance(location, Path) else location

        document = read_recipe_file(recipe_file_at(file))
        sources = []
        for section, key in ((document, "tokenizer"), (document.get("format"), "processor")):
            if isinstance(section, dict) and section.get(key, "bytes") != "bytes":
                section[key] = resolve_if_local(section[key])
        for entry, (name, parsed) in zip(document["sources"], options.items(), strict=True):
            if name in folders:
                path = folders[name] if isinstance(self.out, Path) else inside(self.out, folders[name])
                new_entry = {key: value for key, value in entry.items() if key not in MEDIA_LOCATION_KEYS}
                new_entry["path"] = path
                for key, value in sampling_of(parsed):
                    if isinstance(value, Path):
                        new_entry[key] = resolve_path(entry[key])
                if isinstance(parsed, GeometryOptions) and parsed.scenes is not None:
                    del new_entry["scenes"]  # The shards hold no other scenes.
            else:
                new_entry = dict(entry)
                for key, value in parsed:
                    if key in entry and isinstance(value, Path):
                        new_entry[key] = resolve_path(entry[key])
                    elif key in ("path", "texts") and names_files(value, Paths(recipe.folder, "sources")):
                        new_entry[key] = value if is_url(value) else [resolve_path(path) for path in value]
            sources.append(new_entry | {"name": name})
        return _HEADING + yaml.safe_dump(document | {"sources": sources}, sort_keys=False)


def _with_lenses(recipe: Recipe) -> Recipe:
    """Returns the recipe without ``undistort``, which loading applies at the size of each view."""
    entries = (
        entry.model_copy(update={"undistort": False}) if getattr(options, "undistort", False) else entry
        for entry, options in zip(recipe.sources, source_options(recipe), strict=True)
    )
    return recipe.model_copy(update={"sources": tuple(entries)})


def _origin(options: SourceOptions, recipe: Recipe) -> str:
    """Returns a digest of the locations of the raw data, and of the stamps of its row files.

    The digest is stricter than a fingerprint, which can be the same for different files with the same names.
    """
    data_paths = Paths(recipe.folder, "sources").expanded("path", options.path)
    stamps = []
    files = data_paths
    if isinstance(options, RowOptions) and options.split is not None:
        with suppress(RecipeError):  # Folders of scenes have no files of rows.
            files = paths_of_split(data_paths, options.split, "sources")
    with suppress(DataError):
        stamps = [stamp_of(file)[:2] for location in files for file in row_files(location)]
    locations = [*data_paths, *(value for key, value in options if key in MEDIA_LOCATION_KEYS)]
    resolved = [
        os.path.realpath(recipe.folder / path) if isinstance(path, Path) else path for path in locations
    ]
    return f"{digest(resolved, stamps):016x}"


def _folder_names(names: list[str]) -> dict[str, str]:
    """Returns a distinct, safe folder name for each source name.

    A source's name can be any text, and must not lead out of the output folder.
    """
    folders: dict[str, str] = {}
    for name in names:
        folder = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[:80]
        while folder.lower() in map(str.lower, folders.values()):
            folder += "_"
        folders[name] = folder
    return folders


def _is_complete(folder: Location, manifest: Manifest, shard: int, stamps: Mapping[str, Any]) -> bool:
    """Returns whether a shard has its whole tar and a sound index. ``stamps`` are those of the folder."""
    with suppress(DataError, KeyError):
        checked_index(folder, manifest, shard, stamps[shard_names(shard)[0]][0])
        return True
    return False


def _write_shards(writer: ShardWriter, folder: Location, manifest: Manifest, placement: Placement) -> None:
    shards = range(placement.rank, manifest.shards, placement.world_size)
    stamps = stamps_in(folder)
    with progress_bar() as progress:
        total = sum(len(manifest.rows_of(shard)) for shard in shards)
        bar = progress.add_task(f"Preparing {writer.stats.name}", total=total)
        for shard in shards:
            if _is_complete(folder, manifest, shard, stamps):
                writer.stats.shards_kept += 1
                progress.advance(bar, len(manifest.rows_of(shard)))
            else:
                writer.write(folder, manifest, shard, partial(progress.advance, bar))
        progress.update(bar, completed=total)
