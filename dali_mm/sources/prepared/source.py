"""The source that reads a prepared folder instead of the raw files that it was made from."""

from collections.abc import Sequence
from functools import lru_cache, partial

from dali_mm.core.notice import Notice
from dali_mm.core.sample import Sample, Source
from dali_mm.errors import RecipeError
from dali_mm.recipe.sources import Content, SourceOptions
from dali_mm.sources.prepared.index import Index
from dali_mm.sources.prepared.manifest import Manifest, settings_of, shard_names
from dali_mm.sources.prepared.records import notes_of_record, read_record, scene_of_record
from dali_mm.sources.prepared.scenes import undistorted_sample
from dali_mm.sources.scenes.source import OPEN_SCENES
from dali_mm.sources.selection.scene_choice import read_scene_names
from dali_mm.storage.locations import Location, inside


class Prepared(Source):
    """A source that reads prepared shards.

    Unless its images were resized or its videos stored as frames, it has the same rows, order and
    fingerprint as the raw source.
    """

    is_indexed = True

    def __init__(self, options: SourceOptions, content: Content, folder: Location, where: str) -> None:
        manifest = Manifest.read(folder)
        differences = (
            manifest.other_settings(options) if options.kind == manifest.kind else {"kind": manifest.kind}
        )
        # Since version 2 the lenses are kept, so their distortion is removed as the shards are read.
        if manifest.version > 1 and not manifest.settings.get("undistort"):
            differences.pop("undistort", None)
        undistorts = manifest.version > 1 and bool(
            getattr(options, "undistort", False) or manifest.settings.get("undistort")
        )
        for key, value in ({"kind": options.kind} | settings_of(options)).items():
            if key in options.model_fields_set and key in differences:
                raise RecipeError(
                    f"{where}.{key}: {folder} was prepared with {differences[key]!r}; "
                    f"for {value!r}, prepare the raw files again"
                )
        self.notices = tuple(Notice(*notice) for notice in manifest.notices)
        self.blocks, self.contents, self.has_shared_keys = manifest.blocks, manifest.contents, True
        self.fingerprint = manifest.fingerprint + (f" at {manifest.max_side}" if manifest.max_side else "")
        self.fingerprint += f" at {manifest.video_fps:g} fps" if manifest.video_fps else ""
        self.holds_scenes = content == "scenes"
        self.reads_whole_blocks = len(manifest.blocks) > 1
        self._has_scenes = content in ("scenes", "scene_qa") or bool(getattr(options, "scenes_from", ()))
        self._index = index = Index(folder, manifest)
        self._tars = tars = [str(inside(folder, shard_names(shard)[0])) for shard in range(manifest.shards)]
        self._read = lru_cache(OPEN_SCENES if self.holds_scenes else 0)(
            partial(_read, index, tars, undistorts)
        )

    def sample(self, row: int) -> Sample:
        """Returns a row's sample from the index, without opening the tar."""
        return self._read(row)

    def scene_names(self) -> list[str] | None:
        """Returns the scene name of each row, or None if this kind of source has no scenes."""
        return read_scene_names(self, self._scene_of) if self._has_scenes else None

    def shared_keys(self, row: int) -> Sequence[str]:
        """Returns the keys that the raw row had."""
        shard, record = self._index.record(row)
        return notes_of_record(self._tars[shard], record).shared

    def _scene_of(self, row: int) -> str:
        shard, record = self._index.record(row)
        return scene_of_record(self._tars[shard], record)


def _read(index: Index, tars: list[str], undistorts: bool, row: int) -> Sample:
    shard, record = index.record(row)
    sample = read_record(tars[shard], record)
    return undistorted_sample(sample) if undistorts else sample
