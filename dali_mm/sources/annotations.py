"""The discs, boxes and labels that a SPAR row's metadata asks for.

A question calls its objects by colour ("the red point") or by label ("object0"). The row's ``type`` decides
which keys of the metadata are drawn, and which entry of ``point_img_idx`` or ``bbox_img_idx`` names the frame
of each.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import ImageColor

from dali_mm.core.media import Annotation
from dali_mm.errors import DataError, Reason

_Kind = Literal["point", "bbox"]
_Placed = list[tuple[int, Annotation]]
"""Marks in the order in which they are drawn, each with its frame."""

_COORDINATES: dict[_Kind, int] = {"point": 2, "bbox": 4}
_USUAL_ORDER = ("red", "green", "blue", "yellow")
_LABEL_KEY = re.compile(r"(point|bbox)_list|(.*_)?(point|bbox)_(label|text)s?")
# SPAR gives OpenCV its yellow with red and blue swapped, so models have learnt that box as cyan.
_PLATE_COLOURS = {"green": "#00ff00", "blue": "#0000ff", "red": "#ff0000", "yellow": "#00e1e1"}


@dataclass(frozen=True, slots=True)
class _Coloured:
    """A type of question with one mark under each key ``<colour>_<kind>``. Absent colours are left out."""

    kind: _Kind
    colours: tuple[str, ...]
    """In the order of their frame indexes."""
    frames: Literal["listed", "first listed", "first", "all"] = "listed"
    drawing_order: tuple[str, ...] | None = None
    """Where marks overlap, the later one shows. By default the order of ``colours``."""
    usual_count: int | None = None
    """How many of the colours a complete row has, if not all."""
    has_labels: bool = False

    def place(self, given: Mapping[str, Any], frames: int) -> _Placed:
        colours = [colour for colour in self.colours if f"{colour}_{self.kind}" in given]
        frames_by_colour = dict(zip(colours, self._frames(given, len(colours), frames), strict=True))
        return [
            (frame, self._mark(given, colour))
            for colour in self.drawing_order or self.colours
            for frame in frames_by_colour.get(colour, ())
        ]

    def _frames(self, given: Mapping[str, Any], marks: int, frames: int) -> list[Sequence[int]]:
        """For each mark, the frames that show it."""
        if self.frames == "all":
            return [range(frames)] * marks
        if self.frames == "first" or not marks:
            return [[0]] * marks
        if self.frames == "first listed":
            return [_frame_indexes(given, self.kind, 1, frames, allow_extra=True)] * marks
        # If a mark is missing, an extra index may be its own, and the others could not be matched.
        is_complete = marks >= (self.usual_count or len(self.colours))
        return [[frame] for frame in _frame_indexes(given, self.kind, marks, frames, allow_extra=is_complete)]

    def _mark(self, given: Mapping[str, Any], colour: str) -> Annotation:
        at = _coordinates(given, f"{colour}_{self.kind}", self.kind)[0]
        if self.has_labels:
            label = f"object{self.colours.index(colour)}"
            return Annotation(self.kind, _PLATE_COLOURS[colour], at, label, has_plate=True)
        return Annotation(self.kind, colour, at)


@dataclass(frozen=True, slots=True)
class _Listed:
    """A type of question with a blue, labelled mark for each entry of ``<kind>_list``."""

    kind: _Kind
    first_labels: tuple[str, ...] = ()
    """These come before ``object0``, ``object1`` and so on."""

    def place(self, given: Mapping[str, Any], frames: int) -> _Placed:
        positions = _coordinates(given, f"{self.kind}_list", self.kind)
        indexes = _frame_indexes(given, self.kind, len(positions), frames, allow_extra=True)
        labels = [*self.first_labels, *(f"object{number}" for number in range(len(positions)))]
        return [
            (frame, Annotation(self.kind, "blue", at, label))
            for frame, at, label in zip(indexes, positions, labels, strict=False)
        ]


_UNMARKED = _Coloured("point", ())
_TYPES: dict[str, _Coloured | _Listed] = {
    # Questions about one frame.
    "depth_prediction_oc": _Coloured("point", ("red", "blue"), "all"),
    "depth_prediction_oo": _Coloured("point", ("red", "blue", "green"), "all"),
    "distance_prediction_oc": _Coloured("point", ("red",), "all"),
    "distance_prediction_oo": _Coloured("point", ("red", "blue"), "all"),
    "distance_infer_center_oc": _UNMARKED,
    "distance_infer_center_oo": _Coloured("point", ("red", "blue", "green"), "all"),
    "obj_spatial_relation_oo": _Coloured("bbox", ("red", "blue"), "all"),
    "spatial_volume_infer": _Coloured("bbox", ("red",), "all"),
    "spatial_imagination_oc": _Coloured("bbox", ("red", "blue", "green"), "all"),
    "spatial_imagination_oo": _Coloured("bbox", ("red", "blue", "green", "yellow"), "all"),
    # Questions about a few views.
    "camera_motion_infer": _UNMARKED,
    "view_change_infer": _UNMARKED,
    "position_matching": _Coloured("bbox", ("red",), "first"),
    "depth_prediction_oc_mv": _Coloured("point", ("red", "blue")),
    "depth_prediction_oo_mv": _Coloured("point", ("red", "blue", "green")),
    "distance_prediction_oc_mv": _Coloured("point", ("red",)),
    "distance_prediction_oo_mv": _Coloured("point", ("red", "blue")),
    "distance_infer_center_oc_mv": _UNMARKED,
    "distance_infer_center_oo_mv": _Coloured("point", ("red", "green", "blue")),
    "obj_spatial_relation_oc_mv": _Coloured("bbox", ("red", "blue", "green"), "first listed"),
    "obj_spatial_relation_oo_mv": _Coloured("bbox", ("red", "blue", "green"), usual_count=2),
    "spatial_imagination_oc_mv": _Coloured("bbox", ("green", "blue", "red"), drawing_order=_USUAL_ORDER),
    "spatial_imagination_oo_mv": _Coloured(
        "bbox", ("green", "blue", "red", "yellow"), drawing_order=_USUAL_ORDER
    ),
    "spatial_imagination_map_mv": _Listed("bbox"),
    # Questions about a video.
    "appearance_order": _UNMARKED,
    "nav": _UNMARKED,
    "obj_count": _UNMARKED,
    "room_size": _UNMARKED,
    "obj_frame_locate": _Coloured("bbox", ("red",)),
    "distance_prediction_oo_video": _Coloured("point", ("red", "blue")),
    "distance_infer_center_oo_video": _Listed("point", first_labels=("objectA",)),
    "spatial_imagination_oc_video": _Coloured("bbox", ("green", "blue", "red"), has_labels=True),
    "spatial_imagination_oo_video": _Coloured("bbox", ("green", "blue", "red", "yellow"), has_labels=True),
    "spatial_imagination_oc_video_hard": _UNMARKED,
    "spatial_imagination_oo_video_hard": _UNMARKED,
}


def annotations_by_frame(metadata: Mapping[str, Any], frames: int) -> list[tuple[Annotation, ...]]:
    """The marks of each of a row's frames, in the order in which they are drawn."""
    given = {str(key): value for key, value in metadata.items() if not _is_empty(value)}
    question_type = _TYPES.get(str(given.get("type")))
    placed = question_type.place(given, frames) if question_type else _place_every_mark(given, frames)
    marks: list[tuple[Annotation, ...]] = [()] * frames
    for frame, mark in placed:
        marks[frame] += (mark,)
    return marks


def _place_every_mark(given: Mapping[str, Any], frames: int) -> _Placed:
    """For a row whose type is absent or is none of SPAR's."""
    has_marks = any(key.endswith(("_point", "_bbox")) for key in given)
    # Such a question may call its marks by labels, and nothing tells what those should say.
    if any(map(_LABEL_KEY.fullmatch, given)) or (has_marks and str(given.get("type")).endswith("_video")):
        raise DataError(
            f"type {given.get('type')!r} needs printed labels, which are known only for SPAR's own types",
            Reason.NEEDS_LABELS,
        )
    placed: _Placed = []
    for kind in _COORDINATES:
        marks = [
            Annotation(kind, colour, at)
            for colour in _colours(given, kind)
            for at in _coordinates(given, f"{colour}_{kind}", kind)
        ]
        if marks:
            placed += zip(_frame_indexes(given, kind, len(marks), frames), marks, strict=True)
    return placed


def _colours(given: Mapping[str, Any], kind: _Kind) -> list[str]:
    """In a fixed order, since a Parquet file does not keep the order of keys."""
    colours = {key.removesuffix(f"_{kind}") for key in given if key.endswith(f"_{kind}")}
    if unknown := colours - ImageColor.colormap.keys():
        raise DataError(f"metadata: '{min(unknown)}_{kind}' names no known colour")
    return [colour for colour in _USUAL_ORDER if colour in colours] + sorted(colours - set(_USUAL_ORDER))


def _coordinates(given: Mapping[str, Any], key: str, kind: _Kind) -> list[tuple[float, ...]]:
    """Those of each of the one or more marks under a key."""
    count = _COORDINATES[kind]
    numbers = _numbers(given, key) if key in given else []
    if not numbers or len(numbers) % count or not all(abs(number) <= 10_000 for number in numbers):
        raise DataError(
            f"metadata: {key!r} needs {count} coordinates in thousandths, not {given.get(key)!r:.60}"
        )
    return [tuple(numbers[start : start + count]) for start in range(0, len(numbers), count)]


def _frame_indexes(
    given: Mapping[str, Any], kind: _Kind, marks: int, frames: int, allow_extra: bool = False
) -> list[int]:
    """A frame for each mark. A single index serves them all, and without any they go on the first frame."""
    key = f"{kind}_img_idx"
    indexes = _numbers(given, key) if key in given else [0.0]
    if len(indexes) == 1:
        indexes *= marks
    if allow_extra:
        indexes = indexes[:marks]
    if len(indexes) != marks or not all(index in range(frames) for index in indexes):
        raise DataError(
            f"metadata: {key!r} needs a frame below {frames} for each of {marks} marks, not {indexes!r:.60}"
        )
    return [int(index) for index in indexes]


def _numbers(given: Mapping[str, Any], key: str) -> list[float]:
    try:
        return list(np.array(given[key], np.float64).ravel().tolist())
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"metadata: {key!r} must hold numbers, not {given[key]!r:.60}") from None


def _is_empty(value: object) -> bool:
    """Rows of all types share a table's columns, and leave those that they do not use null or empty."""
    if isinstance(value, list):
        return all(map(_is_empty, value))
    return value is None or (isinstance(value, str) and not value)
