"""Encodes and decodes the record of one row in a shard's index.

A record is a length as a uint64, then the row's ``Sample`` as that many bytes of JSON, and then the table of
posed frames if the row has any.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Annotation, Blob, Clip, Extent, FrameTimestamp, ImageRef
from dali_mm.core.overrides import Overrides
from dali_mm.core.sample import ObjectName, Part, Region, Sample
from dali_mm.core.scene import Frame, Scene, Views
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.sources.prepared.conversation_entries import (
    sample_arguments,
    sample_entries,
    stored_turn,
    turn_entries,
)
from dali_mm.sources.prepared.frames import PreparedFrames, frames_record
from dali_mm.sources.prepared.scenes import read_scene, scene_entry
from dali_mm.sources.rows.media_keys import contents_key
from dali_mm.sources.selection.scene_choice import scene_of_files
from dali_mm.util.parsing import parse_json


class RowNotes(NamedTuple):
    """What a record says about its raw row, whether or not that could be prepared."""

    shared: Sequence[str]
    """The row's ``shared_keys``."""
    problems: Sequence[tuple[str, str]]
    """The reason and the message of each damaged file or frame."""
    is_lost: bool


def error_record(error: DataError, scene: str, notes: RowNotes) -> bytes:
    """Returns the record of a row that could not be prepared.

    The record keeps the name of the row's scene, so that a holdout chooses the same rows as it does from the
    raw files.
    """
    entry: dict[str, Any] = {"error": [error.reason, str(error)], "notes": notes}
    if scene:
        entry["scene"] = scene
    return _record(entry)


def sample_record(
    sample: Sample, frames: Sequence[Frame | DataError], tokens: int | None, notes: RowNotes
) -> bytes:
    """Returns the record of a sample whose blobs all have extents in the tar.

    ``frames`` are stored instead of the frames of the sample's geometry.
    """
    files: dict[Blob, int] = {}

    def image(ref: ImageRef) -> list[Any]:
        number = files.setdefault(ref.blob, len(files))
        return [number, *ref.size, ref.upright, [*map(_annotation_entry, ref.annotations)], ref.timestamp]

    def clip_frame(clip: Clip, index: int) -> object:
        try:
            return image(clip.frame(index))
        except DataError as error:
            return {"error": [error.reason, str(error)]}

    def part_entry(part: Part) -> object:
        match part:
            case ImageRef(overrides=Overrides() as overrides) | Clip(overrides=Overrides() as overrides):
                return {"overridden": [part_entry(replace(part, overrides=None)), overrides]}
            case ObjectName(text):
                return {"name": text}
            case Region(at, picture):
                return {"region": [at, picture]}
            case ImageRef():
                return {"image": image(part)}
            case Clip(name, size, times, duration):
                frame_entries = [clip_frame(part, index) for index in range(len(times))]
                return {
                    "clip": [name, size, times.tolist(), float(duration), frame_entries, [*part.key_frames]]
                }
            case Scene():
                return {"scene": scene_entry(part)}
            case Views():
                return {"views": []}
        return part

    turns = [[turn.role, [*map(part_entry, turn.parts)], *turn_entries(turn)] for turn in sample.turns]
    entry: dict[str, Any] = {"tokens": tokens, "turns": turns, "left_out": sample.left_out, "notes": notes}
    entry |= sample_entries(sample)
    entry["files"] = [[blob.name, *blob.extent[1:]] for blob in files if blob.extent]
    if (geometry := sample.geometry) is None:
        return _record(entry)
    poses = (
        geometry.frames.poses
        if isinstance(geometry, Scene)
        else np.array([frame.pose for frame in geometry.frames])
    )
    entry["frames"], table = frames_record(frames, poses)
    return _record(entry, table)


def _annotation_entry(annotation: Annotation) -> list[Any]:
    """Returns an annotation as a JSON list.

    An annotation without a label is stored as three values, which every release can read.
    """
    entry = [annotation.kind, annotation.colour, annotation.at]
    return [*entry, annotation.label, annotation.has_plate] if annotation.label else entry


def _record(entry: object, table: bytes = b"") -> bytes:
    text = json.dumps(entry, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + table


def read_record(tar: str, record: NDArray[np.uint8]) -> Sample:
    """Returns the sample in a record, whose blobs point into ``tar``.

    Raises ``DataError`` if the record is damaged, or if the row could not be prepared.
    """
    try:
        end = _end_of_json(record)
        return _sample(tar, json.loads(record[8:end].tobytes()), record[end:])
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise DataError(f"{tar}: its index is damaged: {error!r:.80}", Reason.BAD_FILE) from None


def scene_of_record(tar: str, record: NDArray[np.uint8]) -> str:
    """Returns the name of the scene that a record's row belongs to, or an empty string if it is unknown."""
    try:
        sample = read_record(tar, record)
    except DataError:
        entry = parse_json(record[8 : _end_of_json(record)].tobytes(), tar)
        return str(entry.get("scene", "")) if isinstance(entry, dict) else ""
    if isinstance(geometry := sample.geometry, Scene):
        return geometry.name.partition("/")[2]
    if geometry is None:
        return sample.named_scene.name if sample.named_scene else ""
    first = geometry.frames[0]
    return scene_of_files(first.colour.blob.name, first.depth.blob.name if first.depth else None)


def notes_of_record(tar: str, record: NDArray[np.uint8]) -> RowNotes:
    """Returns a record's notes. Before version 3 there were none, and files are known by their contents."""
    entry = parse_json(record[8 : _end_of_json(record)].tobytes(), tar)
    try:
        if "notes" in entry:
            shared, problems, is_lost = entry["notes"]
            return RowNotes(
                [*map(str, shared)], [(Reason(reason), str(text)) for reason, text in problems], bool(is_lost)
            )
        keys = [contents_key(length, crc) for _, _, length, crc in entry.get("files", ())]
        problems = [
            one
            for one in [entry.get("error"), *entry.get("left_out", ())]
            if one and Reason(one[0]).is_damage
        ]
        return RowNotes([] if "frames" in entry else keys, problems, "error" in entry and bool(problems))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DataError(f"{tar}: its index is damaged: {error!r:.80}", Reason.BAD_FILE) from None


def _end_of_json(record: NDArray[np.uint8]) -> int:
    return 8 + int.from_bytes(record[:8].tobytes(), "little")


def _sample(tar: str, entry: dict[str, Any], table: NDArray[np.uint8]) -> Sample:
    _raise_if_error(entry)
    blobs = [Blob(str(name), None, Extent(tar, *map(int, extent))) for name, *extent in entry["files"]]

    def image(values: Any) -> ImageRef:
        _raise_if_error(values)
        number, width, height, upright, annotation_entries, timestamp = values
        annotations = tuple(
            Annotation(kind, colour, tuple(at), *label) for kind, colour, at, *label in annotation_entries
        )
        return ImageRef(
            blobs[number],
            Size(int(width), int(height)),
            upright,
            annotations,
            timestamp and FrameTimestamp(*timestamp),
        )

    def part(stored_part: Any) -> Part:
        match stored_part:
            case str():
                return stored_part
            case {"overridden": [medium, overrides]} if isinstance(plain := part(medium), ImageRef | Clip):
                return replace(plain, overrides=Overrides(*overrides))
            case {"name": text}:
                return ObjectName(str(text))
            case {"region": [at, picture]}:
                return Region(tuple(map(float, at)), int(picture))
            case {"image": values}:
                return image(values)
            case {"clip": [name, size, times, duration, frame_entries, key_frames]}:
                return Clip(
                    name,
                    Size(*size),
                    np.array(times, float),
                    duration,
                    lambda i: image(frame_entries[i]),
                    key_frames,
                )
            case {"scene": scene_fields}:
                return read_scene(tar, scene_fields, PreparedFrames(tar, entry["frames"], table))
            case {"views": _}:
                frames = PreparedFrames(tar, entry["frames"], table)
                return Views(tuple(frames[index] for index in range(len(frames))))
        raise ValueError("a part of a turn has an unknown type")

    turns = tuple(stored_turn(role, tuple(map(part, parts)), rest) for role, parts, *rest in entry["turns"])
    left_out = tuple((Reason(reason), str(message)) for reason, message in entry["left_out"])
    return Sample(turns, left_out, **sample_arguments(entry))


def _raise_if_error(entry: Any) -> None:
    if isinstance(entry, dict) and "error" in entry:
        raise DataError(entry["error"][1], Reason(entry["error"][0]))
