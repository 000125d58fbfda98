"""Reads from a SPAR row's metadata which marks (discs, boxes and labels) to draw on its frames.

A question refers to its objects by colour ("the red point") or by label ("object0"). The row's ``type``
decides which keys of the metadata are drawn, and which entry of ``point_img_idx`` or ``bbox_img_idx`` gives
the frame of each mark.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import ImageColor

from dali_mm.core.media import Annotation
from dali_mm.errors import DataError, Reason
from dali_mm.sources.rows.keys import is_empty

_Kind = Literal["point", "bbox"]
_FrameMarks = list[tuple[int, Annotation]]
"""Pairs of a frame index and a mark, in drawing order."""

_COORDINATES: dict[_Kind, int] = {"point": 2, "bbox": 4}
_USUAL_ORDER = ("red", "green", "blue", "yellow")
_LABEL_KEY = re.compile(r"(point|bbox)_list|(.*_)?(point|bbox)_(label|text)s?")
# SPAR passes yellow to OpenCV with red and blue swapped, so models have learnt the "yellow" box as cyan.
_PLATE_COLOURS = {"green": "#00ff00", "blue": "#0000ff", "red": "#ff0000", "yellow": "#00e1e1"}


@dataclass(frozen=True, slots=True)
class _ColourMarks:
    """A type of question with one mark under each key ``<colour>_<kind>``. Absent colours are left out."""

    kind: _Kind
    colours: tuple[str, ...]
    """The colours, in the order in which the row lists their frame indexes."""
    frames: Literal["listed", "first listed", "first", "all"] = "listed"
    drawing_order: tuple[str, ...] | None = None
    """Where marks overlap, the later one is on top. The default is the order of ``colours``."""
    usual_count: int | None = None
    """How many of the colours a complete row has. None means all of them."""
    has_labels: bool = False

    def marks(self, metadata: Mapping[str, Any], frame_count: int) -> _FrameMarks:
        colours = [colour for colour in self.colours if f"{colour}_{self.kind}" in metadata]
        frames_by_colour = dict(zip(colours, self._frames(metadata, len(colours), frame_count), strict=True))
        return [
            (frame, self._mark(metadata, colour))
            for colour in self.drawing_order or self.colours
            for frame in frames_by_colour.get(colour, ())
        ]

    def _frames(self, metadata: Mapping[str, Any], mark_count: int, frame_count: int) -> list[Sequence[int]]:
        """Returns, for each mark, the indexes of the frames that show it."""
        if self.frames == "all":
            return [range(frame_count)] * mark_count
        if self.frames == "first" or not mark_count:
            return [[0]] * mark_count
        if self.frames == "first listed":
            return [_frame_indexes(metadata, self.kind, 1, frame_count, allow_extra=True)] * mark_count
        # Extra indexes are allowed only in a complete row. If a mark is missing, an extra index may belong to
        # that mark, and then it is unclear which index belongs to each of the others.
        is_complete = mark_count >= (self.usual_count or len(self.colours))
        return [
            [frame]
            for frame in _frame_indexes(metadata, self.kind, mark_count, frame_count, allow_extra=is_complete)
        ]

    def _mark(self, metadata: Mapping[str, Any], colour: str) -> Annotation:
        coordinates = _coordinates(metadata, f"{colour}_{self.kind}", self.kind)[0]
        if self.has_labels:
            label = f"object{self.colours.index(colour)}"
            return Annotation(self.kind, _PLATE_COLOURS[colour], coordinates, label, has_plate=True)
        return Annotation(self.kind, colour, coordinates)


@dataclass(frozen=True, slots=True)
class _ListedMarks:
    """A type of question with a blue, labelled mark for each entry of ``<kind>_list``."""

    kind: _Kind
    first_labels: tuple[str, ...] = ()
    """The labels of the first marks. Later marks are labelled ``object0``, ``object1`` and so on."""

    def marks(self, metadata: Mapping[str, Any], frame_count: int) -> _FrameMarks:
        positions = _coordinates(metadata, f"{self.kind}_list", self.kind)
        indexes = _frame_indexes(metadata, self.kind, len(positions), frame_count, allow_extra=True)
        labels = [*self.first_labels, *(f"object{number}" for number in range(len(positions)))]
        return [
            (frame, Annotation(self.kind, "blue", coordinates, label))
            for frame, coordinates, label in zip(indexes, positions, labels, strict=False)
        ]


_UNMARKED = _ColourMarks("point", ())
_TYPES: dict[str, _ColourMarks | _ListedMarks] = {
    # Questions about one frame.
    "depth_prediction_oc": _ColourMarks("point", ("red", "blue"), "all"),
    "depth_prediction_oo": _ColourMarks("point", ("red", "blue", "green"), "all"),
    "distance_prediction_oc": _ColourMarks("point", ("red",), "all"),
    "distance_prediction_oo": _ColourMarks("point", ("red", "blue"), "all"),
    "distance_infer_center_oc": _UNMARKED,
    "distance_infer_center_oo": _ColourMarks("point", ("red", "blue", "green"), "all"),
    "obj_spatial_relation_oo": _ColourMarks("bbox", ("red", "blue"), "all"),
    "spatial_volume_infer": _ColourMarks("bbox", ("red",), "all"),
    "spatial_imagination_oc": _ColourMarks("bbox", ("red", "blue", "green"), "all"),
    "spatial_imagination_oo": _ColourMarks("bbox", ("red", "blue", "green", "yellow"), "all"),
    # Questions about a few views.
    "camera_motion_infer": _UNMARKED,
    "view_change_infer": _UNMARKED,
    "position_matching": _ColourMarks("bbox", ("red",), "first"),
    "depth_prediction_oc_mv": _ColourMarks("point", ("red", "blue")),
    "depth_prediction_oo_mv": _ColourMarks("point", ("red", "blue", "green")),
    "distance_prediction_oc_mv": _ColourMarks("point", ("red",)),
    "distance_prediction_oo_mv": _ColourMarks("point", ("red", "blue")),
    "distance_infer_center_oc_mv": _UNMARKED,
    "distance_infer_center_oo_mv": _ColourMarks("point", ("red", "green", "blue")),
    "obj_spatial_relation_oc_mv": _ColourMarks("bbox", ("red", "blue", "green"), "first listed"),
    "obj_spatial_relation_oo_mv": _ColourMarks("bbox", ("red", "blue", "green"), usual_count=2),
    "spatial_imagination_oc_mv": _ColourMarks("bbox", ("green", "blue", "red"), drawing_order=_USUAL_ORDER),
    "spatial_imagination_oo_mv": _ColourMarks(
        "bbox", ("green", "blue", "red", "yellow"), drawing_order=_USUAL_ORDER
    ),
    "spatial_imagination_map_mv": _ListedMarks("bbox"),
    # Questions about a video.
    "appearance_order": _UNMARKED,
    "nav": _UNMARKED,
    "obj_count": _UNMARKED,
    "room_size": _UNMARKED,
    "obj_frame_locate": _ColourMarks("bbox", ("red",)),
    "distance_prediction_oo_video": _ColourMarks("point", ("red", "blue")),
    "distance_infer_center_oo_video": _ListedMarks("point", first_labels=("objectA",)),
    "spatial_imagination_oc_video": _ColourMarks("bbox", ("green", "blue", "red"), has_labels=True),
    "spatial_imagination_oo_video": _ColourMarks("bbox", ("green", "blue", "red", "yellow"), has_labels=True),
    "spatial_imagination_oc_video_hard": _UNMARKED,
    "spatial_imagination_oo_video_hard": _UNMARKED,
}


def annotations_by_frame(metadata: Mapping[str, Any], frame_count: int) -> list[tuple[Annotation, ...]]:
    """Returns the marks of each of a row's frames, in drawing order."""
    present = {str(key): value for key, value in metadata.items() if not is_empty(value)}
    question_type = _TYPES.get(str(present.get("type")))
    if question_type:
        frame_marks = question_type.marks(present, frame_count)
    else:
        frame_marks = _marks_of_unknown_type(present, frame_count)
    marks: list[tuple[Annotation, ...]] = [()] * frame_count
    for frame, mark in frame_marks:
        marks[frame] += (mark,)
    return marks


def _marks_of_unknown_type(metadata: Mapping[str, Any], frame_count: int) -> _FrameMarks:
    """Returns every mark in the metadata of a row whose type is absent or is not one of SPAR's."""
    has_marks = any(key.endswith(("_point", "_bbox")) for key in metadata)
    # Such a question may refer to its marks by labels, and the row does not say what their text should be.
    if any(map(_LABEL_KEY.fullmatch, metadata)) or (
        has_marks and str(metadata.get("type")).endswith("_video")
    ):
        raise DataError(
            f"type {metadata.get('type')!r} needs printed labels, which are known only for SPAR's own types",
            Reason.NEEDS_LABELS,
        )
    frame_marks: _FrameMarks = []
    for kind in _COORDINATES:
        marks = [
            Annotation(kind, colour, coordinates)
            for colour in _colours(metadata, kind)
            for coordinates in _coordinates(metadata, f"{colour}_{kind}", kind)
        ]
        if marks:
            frame_marks += zip(_frame_indexes(metadata, kind, len(marks), frame_count), marks, strict=True)
    return frame_marks


def _colours(metadata: Mapping[str, Any], kind: _Kind) -> list[str]:
    """Returns the colours of the marks in a fixed order, since Parquet does not keep the order of keys."""
    colours = {key.removesuffix(f"_{kind}") for key in metadata if key.endswith(f"_{kind}")}
    if unknown := colours - ImageColor.colormap.keys():
        raise DataError(f"metadata: '{min(unknown)}_{kind}' names no known colour")
    return [colour for colour in _USUAL_ORDER if colour in colours] + sorted(colours - set(_USUAL_ORDER))


def _coordinates(metadata: Mapping[str, Any], key: str, kind: _Kind) -> list[tuple[float, ...]]:
    """Returns the coordinates of each mark under ``key``. There must be at least one mark."""
    count = _COORDINATES[kind]
    numbers = _numbers(metadata, key) if key in metadata else []
    if not numbers or len(numbers) % count or not all(abs(number) <= 10_000 for number in numbers):
        raise DataError(
            f"metadata: {key!r} needs {count} coordinates in thousandths of the image's size, "
            f"not {metadata.get(key)!r:.60}"
        )
    return [tuple(numbers[start : start + count]) for start in range(0, len(numbers), count)]


def _frame_indexes(
    metadata: Mapping[str, Any], kind: _Kind, mark_count: int, frame_count: int, allow_extra: bool = False
) -> list[int]:
    """Returns the frame index of each mark.

    If the row gives a single index, all marks use it. If it gives none, all marks go on the first frame.
    """
    key = f"{kind}_img_idx"
    indexes = _numbers(metadata, key) if key in metadata else [0.0]
    if len(indexes) == 1:
        indexes *= mark_count
    if allow_extra:
        indexes = indexes[:mark_count]
    if len(indexes) != mark_count or not all(index in range(frame_count) for index in indexes):
        raise DataError(
            f"metadata: {key!r} needs a frame below {frame_count} for each of {mark_count} marks, "
            f"not {indexes!r:.60}"
        )
    return [int(index) for index in indexes]


def _numbers(metadata: Mapping[str, Any], key: str) -> list[float]:
    try:
        return list(np.array(metadata[key], np.float64).ravel().tolist())
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"metadata: {key!r} must hold numbers, not {metadata[key]!r:.60}") from None
