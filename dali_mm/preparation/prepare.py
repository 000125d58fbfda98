"""Turns a recipe into a folder of shards for each source, and a new recipe that reads those shards."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from dali_mm.errors import DataError, RecipeError
from dali_mm.plan.error_budget import ALWAYS_ALLOWED_ROWS, over_budget
from dali_mm.preparation.all_rows import with_all_rows
from dali_mm.preparation.conversion import Storage
from dali_mm.preparation.shards import ShardWriter, WriteStats
from dali_mm.preparation.shards_recipe import recipe_of_shards, refuse_foreign_recipe, write_recipe
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sources import SourceOptions
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.schedule import Schedule
from dali_mm.sources.open import lent_scenes, resolve
from dali_mm.sources.prepared.index import checked_index
from dali_mm.sources.prepared.manifest import (
    MEDIA_LOCATION_KEYS,
    PREPARED_VERSION,
    Manifest,
    is_prepared,
    settings_of,
    shard_names,
)
from dali_mm.sources.rows.datasets_files import is_hub_name
from dali_mm.sources.rows.folders import row_files
from dali_mm.sources.rows.options import RowOptions
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.splits import paths_of_split
from dali_mm.storage.locations import MANIFEST, Location, folders_in, inside, kind_of, stamp_of, stamps_in
from dali_mm.storage.writing import atomic_write
from dali_mm.util.progress import progress_bar
from dali_mm.util.seeds import digest
from dali_mm.util.threads import Workers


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
        recipe = resolve(Recipe.load(recipe_file))
        refuse_foreign_recipe(self.out)
        scenes, scenes_by_source = lent_scenes(recipe)
        folders = _folder_names([name for name, content in recipe.contents.items() if content != "tokens"])
        scene_folders = {
            name: f"scenes_from.{one}"
            for name, one in _folder_names(scenes.source_names if scenes else ()).items()
        }
        if not folders:
            raise RecipeError(
                "sources: there is nothing to prepare, because all are token sources, which are read in "
                "place; their rows may be stored in WebDataset tars"
            )
        for other in set(folders_in(self.out) if kind_of(self.out) else ()) - {
            *folders.values(),
            *scene_folders.values(),
        }:
            if is_prepared(inside(self.out, other)):
                raise RecipeError(
                    f"{self.out} holds the shards of {other!r}, which is no source of this recipe; remove "
                    "them, or choose a new folder"
                )
        placement = Placement.resolve("cpu", "host", None, None, self.threads)
        schedule = Schedule(with_all_rows(recipe, keeps_lenses=True), placement)
        schedule.require_safe_recipe()
        parts = [(recipe, schedule, folders)]
        if scenes:
            parts.append(
                (scenes, Schedule(with_all_rows(scenes, keeps_lenses=True), placement), scene_folders)
            )
        shards = []
        with Workers(placement.threads, "worker") as workers:
            for own, schedule, own_folders in parts:
                for name, folder in own_folders.items():
                    writer, location = (
                        ShardWriter(schedule, name, workers, self._storage),
                        inside(self.out, folder),
                    )
                    shards.append(
                        (
                            writer,
                            location,
                            self._manifest(schedule, own.source_options[name], writer, location),
                        )
                    )
            lent = {name: [scene_folders[one] for one in own] for name, own in scenes_by_source.items()}
            write_recipe(self.out, recipe_of_shards(self.out, recipe_file, recipe, folders, lent))
            for writer, location, manifest in shards:
                _write_shards(writer, location, manifest, placement)
        for writer, _, manifest in shards:
            lost = writer.stats.lost
            rows = sum(len(manifest.rows_of(shard)) for shard in _own_shards(manifest, placement))
            if len(lost) > max(ALWAYS_ALLOWED_ROWS, recipe.error_budget * rows):
                raise over_budget(len(lost), rows, recipe.error_budget, lost[-1])
        return [writer.stats for writer, _, _ in shards]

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
            contents=source.contents,
            accept_truncated=schedule.recipe.accept_truncated,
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
        if existing.version < 3:
            kept |= {"contents": 0, "accept_truncated": False}
        changed = [key for key, value in new_manifest(**kept) if value != dict(existing)[key]]
        if existing.other_settings(options).keys() - {"undistort"}:
            changed.append("settings")
        if changed:
            descriptions = {
                "fingerprint": "rows",
                "blocks": "rows",
                "contents": "rows",
                "origin": "raw files (moved, or changed)",
            }
            differences = ", ".join(dict.fromkeys(descriptions.get(key, key) for key in changed))
            raise RecipeError(
                f"{folder} was prepared earlier with different {differences}; "
                "remove it, or choose a new folder"
            )
        if existing.version == 1 and not all(
            _complete_index(folder, existing, shard, existing_files) for shard in range(existing.shards)
        ):
            raise RecipeError(
                f"{folder} was begun in format version {existing.version} and has missing or damaged shards, "
                f"but this dali-mm writes version {PREPARED_VERSION}; remove the folder and prepare it "
                "again, or finish it with the release that began it"
            )
        return existing


def _origin(options: SourceOptions, recipe: Recipe) -> str:
    """Returns a digest of the locations of the raw data, and of the stamps of its row files.

    The digest is stricter than a fingerprint, which can be the same for different files with the same names.
    """
    paths = Paths(recipe.folder, "sources")
    data_paths = [] if is_hub_name(options.path, paths) else paths.expanded("path", options.path)
    stamps = []
    files = data_paths
    if isinstance(options, RowOptions) and options.split is not None:
        with suppress(RecipeError, DataError):  # Folders of scenes have no files of rows.
            files = paths_of_split(data_paths, options.split, "sources")
    with suppress(DataError):
        found = (file for location in files for file in row_files(location))
        stamps = [stamp_of(file)[:2] for file in found if kind_of(file) == "file"]
    locations = [*data_paths, *(value for key, value in options if key in MEDIA_LOCATION_KEYS)]
    resolved = [
        os.path.realpath(recipe.folder / path) if isinstance(path, Path) else path for path in locations
    ]
    return f"{digest(resolved, stamps):016x}"


def _folder_names(names: Sequence[str]) -> dict[str, str]:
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


def _complete_index(folder: Location, manifest: Manifest, shard: int, stamps: Mapping[str, Any]) -> bytes:
    """Returns a shard's index if it is sound and the tar is whole. ``stamps`` are those of the folder."""
    with suppress(DataError, KeyError):
        return checked_index(folder, manifest, shard, stamps[shard_names(shard)[0]][0])
    return b""


def _own_shards(manifest: Manifest, placement: Placement) -> range:
    return range(placement.rank, manifest.shards, placement.world_size)


def _write_shards(writer: ShardWriter, folder: Location, manifest: Manifest, placement: Placement) -> None:
    shards, stamps = _own_shards(manifest, placement), stamps_in(folder)
    with progress_bar() as progress:
        total = sum(len(manifest.rows_of(shard)) for shard in shards)
        bar = progress.add_task(f"Preparing {writer.stats.name}", total=total)
        for shard in shards:
            index = _complete_index(folder, manifest, shard, stamps)
            if index and manifest.version == 1:
                writer.stats.shards_kept += 1
            if index and (manifest.version == 1 or writer.keeps(manifest, shard, index)):
                progress.advance(bar, len(manifest.rows_of(shard)))
                continue
            if Manifest.read(folder) != manifest:
                raise RecipeError(f"{folder}: another `dali-mm prepare` with other settings is writing here")
            writer.write(folder, manifest, shard, partial(progress.advance, bar))
        progress.update(bar, completed=total)
