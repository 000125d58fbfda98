"""Writes the shards of one source."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.sample import Part, Sample, SampleId, Skip, Source
from dali_mm.core.scene import Covisibility, Frame, Scene
from dali_mm.errors import DataError, Reason
from dali_mm.preparation.conversion import Conversion, Storage
from dali_mm.preparation.tar_writer import TarWriter
from dali_mm.runtime.schedule import Schedule
from dali_mm.sources.prepared.index import index_bytes, record_in
from dali_mm.sources.prepared.manifest import Manifest, shard_names
from dali_mm.sources.prepared.records import RowNotes, error_record, notes_of_record, sample_record
from dali_mm.sources.prepared.scenes import with_scene
from dali_mm.sources.scenes.covisibility import find_covisibility
from dali_mm.sources.scenes.video_frames import decoded_frames, frame_or_error
from dali_mm.storage.locations import Location, inside
from dali_mm.storage.writing import atomic_write
from dali_mm.text.coordinates import with_resized_pictures
from dali_mm.util.seeds import digest
from dali_mm.util.threads import Workers

_ROWS_MEASURED = 16
_ROW_OVERHEAD_BYTES = 1024


@dataclass(slots=True)
class WriteStats:
    """Counts what this rank wrote for one source, and lists the damage that it met.

    ``tokens`` is counted with the recipe's format and excludes the tokens of views. ``shards_kept`` counts
    the shards that were already complete.
    """

    name: str
    shards: int = 0
    shards_kept: int = 0
    rows: int = 0
    frames: int = 0
    tokens: int = 0
    bytes: int = 0
    problems: list[Skip] = field(default_factory=list)
    lost: list[Skip] = field(default_factory=list)
    """One problem for each row that training would lose."""


class _ConvertedRow(NamedTuple):
    sample: Sample
    frames: list[Frame]
    tokens: int | None


class ShardWriter:
    """Converts the rows of one source on worker threads, and writes them as tars with indexes."""

    def __init__(
        self,
        schedule: Schedule,
        name: str,
        workers: Workers,
        storage: Storage,
    ) -> None:
        self.stats = WriteStats(name)
        self._source: Source = schedule.sources[name]
        self._items, self._workers = schedule.planner.items, workers
        self._covisibility_folder = schedule.recipe.view_settings[name].covisibility_folder
        self._problems: dict[int, list[Skip]] = defaultdict(list)
        self._over_limit: dict[int, Skip] = {}
        self._stops_at_damage = schedule.recipe.on_error == "raise"
        self._conversion = partial(Conversion, storage, schedule.recipe.accept_truncated)

    def bytes_per_row(self) -> float:
        """Estimates the stored size of a row from a few evenly spaced rows, and one frame of each scene.

        Every rank gets the same estimate. Raises ``DataError`` if all of those rows are damaged.
        """
        rows = range(0, len(self._source), -(-len(self._source) // _ROWS_MEASURED))
        sizes = list(self._workers.in_order(self._media_bytes, rows))
        problems = [skip for skips in self._problems.values() for skip in skips]
        if sizes.count(None) == len(rows) == len({skip.row for skip in problems}):
            last = max(problems, key=lambda skip: skip.row)
            raise DataError(
                f"all {len(rows)} rows that were tried are damaged. The last: {last}", last.reason
            )
        self._problems.clear()
        self._over_limit.clear()
        return _ROW_OVERHEAD_BYTES + sum(filter(None, sizes)) / len(rows)

    def keeps(self, manifest: Manifest, shard: int, index: bytes) -> bool:
        """Returns whether a complete shard stays, because none of its damaged rows has been mended since."""
        rows, data = manifest.rows_of(shard), np.frombuffer(index, np.uint8)
        records = ((row, record_in(data, len(rows), row - rows.start)) for row in rows)
        stored = {
            row: notes for row, record in records if (notes := notes_of_record("a shard", record)).problems
        }
        for row, notes in stored.items():
            if not isinstance(converted := self._convert_row(row), DataError) and isinstance(
                scene := converted.sample.geometry, Scene
            ):
                deque(self._converted_frames(row, scene), 0)
            if len({skip.message for skip in self._problems.pop(row, ())}) < len(notes.problems):
                return False
        for row, notes in stored.items():
            self._count(row, notes)
        self.stats.shards_kept += 1
        return True

    def write(
        self, folder: Location, manifest: Manifest, shard: int, advance: Callable[[float], None]
    ) -> None:
        """Writes one shard, and calls ``advance`` with the progress made, in rows.

        The tar is written atomically, and then its index. A shard counts as complete once it has both.
        """
        tar_name, index_name = shard_names(shard)
        rows = manifest.rows_of(shard)
        with atomic_write(inside(folder, tar_name)) as file:
            tar = TarWriter(file)
            converted_rows = zip(rows, self._workers.in_order(self._convert_row, rows), strict=True)
            records = [self._write_row(tar, number, row, advance) for number, row in converted_rows]
            size = tar.finish()
        with atomic_write(inside(folder, index_name)) as file:
            file.write(index_bytes(records, size, manifest, shard))
        self.stats.shards += 1
        self.stats.rows += len(rows)
        self.stats.bytes += size

    @cached_property
    def _scene_names(self) -> Sequence[str] | None:
        return self._source.scene_names()

    def _write_row(
        self, tar: TarWriter, number: int, row: _ConvertedRow | DataError, advance: Callable[[float], None]
    ) -> bytes:
        """Adds a row's files to the tar, and returns the row's record for the index."""
        if isinstance(row, DataError):
            advance(1)
            return error_record(
                row,
                self._scene_names[number] if self._scene_names else "",
                self._notes(number, row.reason.is_damage),
            )
        converted: Iterator[Frame | DataError] | Sequence[Frame] = row.frames
        scene = row.sample.geometry
        frames: list[Frame | DataError] = []
        if isinstance(scene, Scene):  # A scene may not fit in memory, so its frames are streamed.
            converted = self._converted_frames(number, scene)
        for index, frame in enumerate(converted):
            frames.append(tar.frame(f"{number:09}-{index:06}", frame) if isinstance(frame, Frame) else frame)
            advance(1 / len(scene.frames if scene else frames))
        advance(0 if frames else 1)
        self.stats.frames += len(frames)
        self.stats.tokens += row.tokens or 0
        sample = row.sample
        if isinstance(scene, Scene) and (covisibility := self._covisibility(number, scene)):
            stored = tar.covisibility(f"{number:09}", covisibility)
            sample = with_scene(sample, replace(scene, covisibility=stored))
        return sample_record(
            tar.sample(f"{number:09}", sample), frames, row.tokens, self._notes(number, scene is None)
        )

    def _notes(self, number: int, is_lost_if_damaged: bool) -> RowNotes:
        """Returns the notes of a row that has been converted, and counts its problems."""
        problems = sorted({(skip.reason, skip.message) for skip in self._problems.pop(number, ())})
        keys: Sequence[str] = ()
        with suppress(DataError):
            keys = self._source.shared_keys(number) if self._source.has_shared_keys else ()
        notes = RowNotes(
            [f"{digest(key):x}" for key in keys], problems, is_lost_if_damaged and bool(problems)
        )
        self._count(number, notes)
        return notes

    def _count(self, number: int, notes: RowNotes) -> None:
        skips = [Skip(self.stats.name, number, Reason(reason), message) for reason, message in notes.problems]
        if skips and self._stops_at_damage:
            raise DataError(str(skips[0]), skips[0].reason)
        self.stats.problems += skips
        if lost := (skips[0] if notes.is_lost else self._over_limit.pop(number, None)):
            self.stats.lost.append(lost)

    def _covisibility(self, number: int, scene: Scene) -> Covisibility | None:
        try:
            return find_covisibility(scene, self._covisibility_folder)
        except DataError as error:
            self._report(number, error)
            return None

    def _convert_row(self, number: int) -> _ConvertedRow | DataError:
        conversion = self._conversion(partial(self._report, number))

        def converted(part: Part) -> Part:
            if isinstance(part, Clip):
                return conversion.clip(part)
            return conversion.image(part) if isinstance(part, ImageRef) else part

        try:
            sample = self._source.sample(number)
            turns = tuple(replace(turn, parts=tuple(map(converted, turn.parts))) for turn in sample.turns)
            sample, geometry = with_resized_pictures(sample, turns), sample.geometry
            frames: list[Frame] = []
            if geometry is not None and not isinstance(geometry, Scene):
                frames = [conversion.frame(frame) for frame in geometry.frames]
        except DataError as error:
            return self._report(number, error)
        for reason, message in sample.left_out:
            self._report(number, DataError(message, reason))
        tokens = None
        try:
            tokens = self._items.build(sample, SampleId(self.stats.name, 0, number)).item.tokens
        except DataError as error:  # The sample is stored, since it may fit another recipe.
            if error.reason.is_loss and not sample.is_prompt_only:
                self._over_limit[number] = Skip(self.stats.name, number, error.reason, str(error))
        return _ConvertedRow(sample, frames, tokens)

    def _converted_frames(self, number: int, scene: Scene) -> Iterator[Frame | DataError]:
        convert, indexes = partial(self._convert_frame, number, scene), range(len(scene.frames))
        if scene.is_video:  # This thread decodes it in one pass, and the workers encode its frames.
            return self._workers.in_order(convert, decoded_frames(scene.frames, indexes))
        return self._workers.in_order(lambda index: convert(frame_or_error(scene.frames, index)), indexes)

    def _convert_frame(self, number: int, scene: Scene, frame: Frame | DataError) -> Frame | DataError:
        if isinstance(frame, DataError):
            return self._report(number, frame)
        try:
            return self._conversion(partial(self._report, number)).frame(frame, is_of_video=scene.is_video)
        except DataError as error:
            return self._report(number, error)

    def _report(self, number: int, error: DataError) -> DataError:
        """Records the error if it is damage, and returns a copy of it without the traceback."""
        if error.reason.is_damage:
            self._problems[number].append(Skip(self.stats.name, number, error.reason, str(error)))
        return DataError(str(error), error.reason)

    def _media_bytes(self, number: int) -> int | None:
        """Returns the estimated bytes of a row's media, or None if the row cannot be used."""
        if isinstance(row := self._convert_row(number), DataError):
            return None
        frames, copies = row.frames, 1
        if isinstance(scene := row.sample.geometry, Scene):
            (decoded,) = decoded_frames(scene.frames, [len(scene.frames) // 2])
            middle = self._convert_frame(number, scene, decoded)
            copies = len(scene.frames)
            frames = [middle] if isinstance(middle, Frame) else []
        blobs = {ref.blob for frame in frames for ref in (frame.colour, frame.depth, *frame.rasters) if ref}
        for part in (part for turn in row.sample.turns for part in turn.parts):
            if isinstance(part, ImageRef):
                blobs.add(part.blob)
            elif isinstance(part, Clip):
                for index in range(len(part.times)):
                    with suppress(DataError):
                        blobs.add(part.frame(index).blob)
        return copies * sum(len(blob.data or b"") for blob in blobs)
