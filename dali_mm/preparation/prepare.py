"""From a recipe to a folder of shards for each source, and a recipe that reads them."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import yaml
from rich.markup import escape

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, RecipeError
from dali_mm.preparation.shards import ShardWriter, Written
from dali_mm.recipe.files import RECIPE_NAME, read_recipe_file, recipe_file_at
from dali_mm.recipe.options import as_location, is_url
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sources import SourceEntry, SourceOptions
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.schedule import Schedule
from dali_mm.sources import source_options
from dali_mm.sources.geometry_options import GeometryOptions
from dali_mm.sources.kinds import KINDS
from dali_mm.sources.paths import Paths
from dali_mm.sources.prepared.index import checked_index
from dali_mm.sources.prepared.manifest import (
    MANIFEST,
    MEDIA_LOCATION_KEYS,
    PREPARED_VERSION,
    Manifest,
    settings_of,
    shard_names,
)
from dali_mm.sources.row_options import RowOptions
from dali_mm.sources.rows.table import names_files, row_files
from dali_mm.sources.splits import rows_of_split
from dali_mm.storage.files import read_blob
from dali_mm.storage.locations import Location, inside, kind_of, stamp_of, stamps_in
from dali_mm.storage.writing import whole_file
from dali_mm.util.progress import progress_bar
from dali_mm.util.seeds import digest
from dali_mm.util.threads import Workers

_HEADING = "# Written by `dali-mm prepare`.\n"


@dataclass(frozen=True, slots=True)
class Preparation:
    out: Location
    max_side: int | None = None
    depth: Literal["keep", "tiff"] = "keep"
    shard_bytes: int = 1 << 29
    threads: int | None = None

    def run(self, recipe_file: Path) -> list[Written]:
        """This rank's share of the shards that are still missing. Token sources stay where they are."""
        recipe, target = Recipe.load(recipe_file), inside(self.out, RECIPE_NAME)
        if kind_of(target) and read_blob(Blob(str(target)), 0, len(_HEADING)) != _HEADING.encode():
            raise RecipeError(f"{target} is in the way; name a new or empty folder")
        options = dict(zip(recipe.source_names, source_options(recipe), strict=True))
        folders = _folder_names([n for n, one in options.items() if KINDS[one.kind].content != "tokens"])
        if not folders:
            raise RecipeError(
                "sources: all are token sources, which are read as they lie; their rows may be in tars"
            )
        placement = Placement.resolve("cpu", "host", None, None, self.threads)
        whole = tuple(map(_with_all_rows, recipe.sources, options.values()))
        schedule = Schedule(recipe.model_copy(update={"sources": whole}), placement)
        with Workers(placement.threads, "worker") as workers:
            writers = {n: ShardWriter(schedule, n, workers, self.max_side, self.depth) for n in folders}
            places = {name: inside(self.out, folder) for name, folder in folders.items()}
            manifests = {n: self._manifest(schedule, options[n], writers[n], places[n]) for n in folders}
            with whole_file(target) as file:
                file.write(self._recipe_text(recipe_file, recipe, options, folders).encode())
            for name in folders:
                _write_shards(writers[name], places[name], manifests[name], placement)
        return [writer.written for writer in writers.values()]

    def _manifest(
        self, schedule: Schedule, options: SourceOptions, writer: ShardWriter, folder: Location
    ) -> Manifest:
        source, names = schedule.sources[writer.written.name], stamps_in(folder) if kind_of(folder) else {}
        wanted = partial(
            Manifest,
            version=PREPARED_VERSION,
            kind=options.kind,
            settings=settings_of(options),
            fingerprint=source.fingerprint,
            origin=_origin(options, schedule.recipe),
            blocks=tuple(source.blocks),
            max_side=self.max_side,
            depth=self.depth,
        )
        if not names:
            manifest = wanted(rows_per_shard=max(1, int(self.shard_bytes / writer.bytes_per_row())))
            with whole_file(inside(folder, MANIFEST)) as file:
                file.write(manifest.model_dump_json().encode())
            return manifest
        if not kind_of(inside(folder, MANIFEST)):
            raise RecipeError(f"{folder} holds files that were not prepared; name a new or empty folder")
        found = Manifest.read(folder)
        if changed := [
            key for key, value in wanted(rows_per_shard=found.rows_per_shard) if value != dict(found)[key]
        ]:
            words = {"fingerprint": "rows", "blocks": "rows", "origin": "raw files (moved, or changed)"}
            what = ", ".join(dict.fromkeys(words.get(key, key) for key in changed))
            raise RecipeError(f"{folder} was begun with other {what}; name a new folder, or remove that one")
        return found

    def _recipe_text(
        self, file: Path, recipe: Recipe, options: dict[str, SourceOptions], folders: dict[str, str]
    ) -> str:
        def anchored(value: Any) -> Any:
            is_here = isinstance(value, str) and os.path.exists(recipe.folder / os.path.expanduser(value))
            return str(recipe.folder / os.path.expanduser(value)) if is_here else value

        def from_recipe(path: str) -> str:
            place = as_location(path)
            return str(recipe.folder / place.expanduser()) if isinstance(place, Path) else place

        given, sources = read_recipe_file(recipe_file_at(file)), []
        for section, key in ((given, "tokenizer"), (given.get("format"), "processor")):
            if isinstance(section, dict) and section.get(key, "bytes") != "bytes":
                section[key] = anchored(section[key])
        for entry, (name, checked) in zip(given["sources"], options.items(), strict=True):
            if name in folders:
                path = folders[name] if isinstance(self.out, Path) else inside(self.out, folders[name])
                own = {key: value for key, value in entry.items() if key not in MEDIA_LOCATION_KEYS} | {
                    "path": path
                }
                if isinstance(checked, GeometryOptions) and checked.scenes is not None:
                    del own["scenes"]  # The shards hold no other scenes.
            else:
                own = dict(entry)
                for key, value in checked:
                    if key in entry and isinstance(value, Path):
                        own[key] = from_recipe(entry[key])
                    elif key in ("path", "texts") and names_files(value, Paths(recipe.folder, "sources")):
                        own[key] = value if is_url(value) else [from_recipe(path) for path in value]
            sources.append(own | {"name": name})
        return _HEADING + yaml.safe_dump(given | {"sources": sources}, sort_keys=False)


def _with_all_rows(entry: SourceEntry, checked: SourceOptions) -> SourceEntry:
    """Rows keep their numbers in the shards, so ``limit`` and ``holdout`` apply when those are loaded."""
    changes = {"limit": None, "subset": "first"}
    if checked.holdout is not None:
        changes["holdout"] = None
    return entry.model_copy(update=changes)


def _origin(options: SourceOptions, recipe: Recipe) -> str:
    """Stricter than a fingerprint, which is the same for other files of the same names."""
    named, stamps = Paths(recipe.folder, "sources").expanded("path", options.path), []
    files = named
    if isinstance(options, RowOptions) and options.split is not None:
        with suppress(RecipeError):  # Folders of scenes have no files of rows.
            files = rows_of_split(named, options.split, "sources")
    with suppress(DataError):
        stamps = [stamp_of(file)[:2] for place in files for file in row_files(place)]
    places = [*named, *(value for key, value in options if key in MEDIA_LOCATION_KEYS)]
    full = [os.path.realpath(recipe.folder / one) if isinstance(one, Path) else one for one in places]
    return f"{digest(full, stamps):016x}"


def _folder_names(names: list[str]) -> dict[str, str]:
    """A source's name can be any text, and must not lead out of the folder."""
    folders: dict[str, str] = {}
    for name in names:
        folder = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[:80]
        while folder.lower() in map(str.lower, folders.values()):
            folder += "_"
        folders[name] = folder
    return folders


def _write_shards(writer: ShardWriter, folder: Location, manifest: Manifest, placement: Placement) -> None:
    shards, stamps = range(placement.rank, manifest.shards, placement.world_size), stamps_in(folder)

    def is_done(shard: int) -> bool:
        with suppress(DataError, KeyError):
            checked_index(folder, manifest, shard, stamps[shard_names(shard)[0]][0])
            return True
        return False

    with progress_bar(shown=os.environ.get("LOCAL_RANK", "0") == "0") as progress:
        total = sum(len(manifest.rows_of(shard)) for shard in shards)
        bar = progress.add_task(escape(f"Preparing {writer.written.name}"), total=total)
        for shard in shards:
            if is_done(shard):
                writer.written.shards_kept += 1
                progress.advance(bar, len(manifest.rows_of(shard)))
            else:
                writer.write(folder, manifest, shard, partial(progress.advance, bar))
        progress.update(bar, completed=total)
