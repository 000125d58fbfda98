"""Writes one source's shards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.sample import Frame, Frames, Part, Sample, SampleId, Scene, Skip, Source
from dali_mm.errors import DataError
from dali_mm.preparation.conversion import Conversion
from dali_mm.preparation.tar_writer import TarWriter
from dali_mm.runtime.schedule import Schedule
from dali_mm.sources.prepared.index import index_bytes
from dali_mm.sources.prepared.manifest import Manifest, shard_names
from dali_mm.sources.prepared.records import error_record, sample_record
from dali_mm.storage.locations import Location, inside
from dali_mm.storage.writing import whole_file
from dali_mm.util.threads import Workers

_ROWS_WEIGHED = 16
_BYTES_OF_A_ROW = 1024


@dataclass(slots=True)
class Written:
    """What this rank did for a source. Tokens are by the recipe's format, and without views."""

    name: str
    shards: int = 0
    shards_kept: int = 0
    rows: int = 0
    frames: int = 0
    tokens: int = 0
    bytes: int = 0
    problems: list[Skip] = field(default_factory=list)


class _Row(NamedTuple):
    sample: Sample
    frames: list[Frame]
    tokens: int | None


class ShardWriter:
    def __init__(
        self,
        schedule: Schedule,
        name: str,
        workers: Workers,
        max_side: int | None,
        depth: Literal["keep", "tiff"],
    ) -> None:
        self.written = Written(name)
        self._source: Source = schedule.sources[name]
        self._items, self._workers = schedule.planner.items, workers
        self._conversion = partial(Conversion, max_side, depth, schedule.recipe.accept_truncated)

    def bytes_per_row(self) -> float:
        """By a few rows, and one frame of each. Every rank finds the same."""
        rows = range(0, len(self._source), -(-len(self._source) // _ROWS_WEIGHED))
        weights, problems = list(self._workers.in_order(self._weigh, rows)), self.written.problems
        if weights.count(None) == len(rows) == len({one.row for one in problems}):
            last = max(problems, key=lambda one: one.row)
            raise DataError(
                f"all {len(rows)} rows that were tried are damaged. The last: {last}", last.reason
            )
        problems.clear()
        return _BYTES_OF_A_ROW + sum(filter(None, weights)) / len(rows)

    def write(
        self, folder: Location, manifest: Manifest, shard: int, advance: Callable[[float], None]
    ) -> None:
        """The tar appears whole, and then its index. A shard counts once it has both."""
        (tar_name, index_name), rows = shard_names(shard), manifest.rows_of(shard)
        with whole_file(inside(folder, tar_name)) as file:
            tar, read = TarWriter(file), zip(rows, self._workers.in_order(self._row, rows), strict=True)
            records = [self._record(tar, number, row, advance) for number, row in read]
            size = tar.finish()
        with whole_file(inside(folder, index_name)) as file:
            file.write(index_bytes(records, size, manifest, shard))
        self.written.shards += 1
        self.written.rows += len(rows)
        self.written.bytes += size

    @cached_property
    def _scene_names(self) -> Sequence[str] | None:
        return self._source.scene_names()

    def _record(
        self, tar: TarWriter, number: int, row: _Row | DataError, advance: Callable[[float], None]
    ) -> bytes:
        if isinstance(row, DataError):
            advance(1)
            return error_record(row, self._scene_names[number] if self._scene_names else "")
        read: Iterator[Frame | DataError] | Sequence[Frame] = row.frames
        scene, frames = row.sample.geometry, list[Frame | DataError]()
        if isinstance(scene, Scene):  # A scene may not fit in memory, so its frames go through one by one.
            read = self._workers.in_order(
                partial(self._frame, number, scene.frames), range(len(scene.frames))
            )
        for place, frame in enumerate(read):
            frames.append(tar.frame(f"{number:09}-{place:06}", frame) if isinstance(frame, Frame) else frame)
            advance(1 / len(scene.frames if scene else frames))
        advance(not frames)
        self.written.frames += len(frames)
        self.written.tokens += row.tokens or 0
        return sample_record(tar.sample(f"{number:09}", row.sample), frames, row.tokens)

    def _row(self, number: int) -> _Row | DataError:
        conversion = self._conversion(partial(self._tell, number))

        def converted(part: Part) -> Part:
            if isinstance(part, Clip):
                return conversion.clip(part)
            return conversion.image(part) if isinstance(part, ImageRef) else part

        try:
            sample = self._source.sample(number)
            turns = tuple(replace(turn, parts=tuple(map(converted, turn.parts))) for turn in sample.turns)
            part = sample.geometry
            frames = [] if part is None or isinstance(part, Scene) else [*map(conversion.frame, part.frames)]
        except DataError as error:
            return self._tell(number, error)
        for reason, message in sample.left_out:
            self._tell(number, DataError(message, reason))
        sample, tokens = replace(sample, turns=turns), None
        with suppress(DataError):  # Another recipe may have room for it.
            tokens = self._items.build(sample, SampleId(self.written.name, 0, number)).item.tokens
        return _Row(sample, frames, tokens)

    def _frame(self, number: int, frames: Frames, place: int) -> Frame | DataError:
        try:
            return self._conversion(partial(self._tell, number)).frame(frames[place])
        except DataError as error:
            return self._tell(number, error)

    def _tell(self, number: int, error: DataError) -> DataError:
        if error.reason.is_damage:
            self.written.problems.append(Skip(self.written.name, number, error.reason, str(error)))
        return DataError(str(error), error.reason)

    def _weigh(self, number: int) -> int | None:
        if isinstance(row := self._row(number), DataError):
            return None
        frames, copies = row.frames, 1
        if isinstance(scene := row.sample.geometry, Scene):
            middle, copies = self._frame(number, scene.frames, len(scene.frames) // 2), len(scene.frames)
            frames = [middle] if isinstance(middle, Frame) else []
        blobs = {ref.blob for frame in frames for ref in (frame.colour, frame.depth) if ref}
        for part in (part for turn in row.sample.turns for part in turn.parts):
            if isinstance(part, ImageRef):
                blobs.add(part.blob)
            for index in range(len(part.times)) if isinstance(part, Clip) else ():
                with suppress(DataError):
                    blobs.add(part.frame(index).blob)  # type: ignore[union-attr]
        return copies * sum(len(blob.data or b"") for blob in blobs)
