"""A row in the index: a length as a uint64, its Sample in that much JSON, then any table of frames."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Annotation, Blob, Clip, Extent, FrameTimestamp, ImageRef
from dali_mm.core.sample import Frame, Part, Sample, Scene, Turn, Views
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.sources.prepared.frames import PreparedFrames, frames_record
from dali_mm.sources.scene_choice import scene_of_files
from dali_mm.util.parsing import parse_json


def error_record(error: DataError, scene: str = "") -> bytes:
    """A damaged row keeps the name of its scene, so that a holdout chooses as it does from the raw files."""
    entry: dict[str, Any] = {"error": [error.reason, str(error)]}
    if scene:
        entry["scene"] = scene
    return _record(entry)


def sample_record(sample: Sample, frames: Sequence[Frame | DataError], tokens: int | None) -> bytes:
    """All blobs have their extents. ``frames`` stand for those of its geometry."""
    files: dict[Blob, int] = {}

    def image(ref: ImageRef) -> list[Any]:
        number = files.setdefault(ref.blob, len(files))
        return [number, *ref.size, ref.upright, [*map(_mark_entry, ref.annotations)], ref.timestamp]

    def clip_frame(clip: Clip, index: int) -> object:
        try:
            return image(clip.frame(index))
        except DataError as error:
            return {"error": [error.reason, str(error)]}

    def described(part: Part) -> object:
        match part:
            case ImageRef():
                return {"image": image(part)}
            case Clip(name, size, times, duration):
                own = [clip_frame(part, index) for index in range(len(times))]
                return {"clip": [name, size, times.tolist(), float(duration), own, [*part.key_frames]]}
            case Scene():
                return {"scene": [part.name, part.frames_without_depth, part.distortion]}
            case Views():
                return {"views": []}
        return part

    turns = [[turn.role, [*map(described, turn.parts)], turn.loss, turn.listed] for turn in sample.turns]
    entry: dict[str, Any] = {"tokens": tokens, "turns": turns, "left_out": sample.left_out}
    entry["files"] = [[blob.name, *blob.extent[1:]] for blob in files if blob.extent]
    if (geometry := sample.geometry) is None:
        return _record(entry)
    poses = (
        geometry.frames.poses if isinstance(geometry, Scene) else np.array([f.pose for f in geometry.frames])
    )
    entry["frames"], table = frames_record(frames, poses)
    return _record(entry, table)


def _mark_entry(mark: Annotation) -> list[Any]:
    """A mark without a label has the three values that every release can read."""
    entry = [mark.kind, mark.colour, mark.at]
    return [*entry, mark.label, mark.has_plate] if mark.label else entry


def _record(entry: object, table: bytes = b"") -> bytes:
    text = json.dumps(entry, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + table


def read_record(tar: str, record: NDArray[np.uint8]) -> Sample:
    try:
        end = _end_of_json(record)
        return _sample(tar, json.loads(record[8:end].tobytes()), record[end:])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise DataError(f"{tar}: its index is damaged: {error!r:.80}", Reason.BAD_FILE) from None


def scene_of_record(tar: str, record: NDArray[np.uint8]) -> str:
    try:
        geometry = read_record(tar, record).geometry
    except DataError:
        entry = parse_json(record[8 : _end_of_json(record)].tobytes(), tar)
        return str(entry.get("scene", "")) if isinstance(entry, dict) else ""
    if isinstance(geometry, Scene):
        return geometry.name.partition("/")[2]
    if geometry is None or (first := geometry.frames[0]).depth is None:
        return ""
    return scene_of_files(first.colour.blob.name, first.depth.blob.name)


def _end_of_json(record: NDArray[np.uint8]) -> int:
    return 8 + int.from_bytes(record[:8].tobytes(), "little")


def _sample(tar: str, entry: dict[str, Any], table: NDArray[np.uint8]) -> Sample:
    _raise_if_error(entry)
    blobs = [Blob(str(name), None, Extent(tar, *map(int, extent))) for name, *extent in entry["files"]]

    def image(values: Any) -> ImageRef:
        _raise_if_error(values)
        number, width, height, upright, marks, moment = values
        own = tuple(Annotation(kind, colour, tuple(at), *label) for kind, colour, at, *label in marks)
        return ImageRef(
            blobs[number], Size(int(width), int(height)), upright, own, moment and FrameTimestamp(*moment)
        )

    def part(described: Any) -> Part:
        match described:
            case str():
                return described
            case {"image": values}:
                return image(values)
            case {"clip": [name, size, times, duration, own, keys]}:
                return Clip(
                    name, Size(*size), np.array(times, float), duration, lambda i: image(own[i]), keys
                )
            case {"scene": facts}:
                return Scene(PreparedFrames(tar, entry["frames"], table), *facts)
            case {"views": _}:
                frames = PreparedFrames(tar, entry["frames"], table)
                return Views(tuple(frames[place] for place in range(len(frames))))
        raise ValueError("a part is of no known kind")

    turns = tuple(Turn(role, tuple(map(part, parts)), *rest) for role, parts, *rest in entry["turns"])
    return Sample(turns, tuple((Reason(why), str(text)) for why, text in entry["left_out"]))


def _raise_if_error(entry: Any) -> None:
    if isinstance(entry, dict) and "error" in entry:
        raise DataError(entry["error"][1], Reason(entry["error"][0]))
