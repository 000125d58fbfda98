"""The discs and boxes that a SPAR row's metadata asks for."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from PIL import ImageColor

from dali_mm.core.media import Mark
from dali_mm.errors import DataError, Reason

_COLOUR_ORDER = ("red", "green", "blue", "yellow")
_NUMBERS: dict[Literal["point", "bbox"], int] = {"point": 2, "bbox": 4}
_LABEL_KEY = re.compile(r"(point|bbox)_list|(.*_)?(point|bbox)_(label|text)s?")


def marks_by_frame(metadata: Mapping[str, Any], frames: int) -> list[tuple[Mark, ...]]:
    given = {str(key): value for key, value in metadata.items() if value not in (None, [], "")}
    has_marks = any(key.endswith(("_point", "_bbox")) for key in given)
    # In SPAR's video tasks the question calls each mark by a name that is printed beside it.
    if any(map(_LABEL_KEY.fullmatch, given)) or (has_marks and str(given.get("type")).endswith("_video")):
        raise DataError(f"type {given.get('type')!r} needs printed labels", Reason.NEEDS_LABELS)
    found: list[tuple[Mark, ...]] = [()] * frames
    for kind in _NUMBERS:
        marks = list(_marks(given, kind))
        for mark, frame in zip(marks, _frames_of(given, kind, len(marks), frames), strict=True):
            found[frame] += (mark,)
    return found


def _marks(given: Mapping[str, Any], kind: Literal["point", "bbox"]) -> Iterator[Mark]:
    """In the order that their frame indexes follow, which a Parquet file's order of keys does not keep."""
    colours = {key.removesuffix(f"_{kind}") for key in given if key.endswith(f"_{kind}")}
    for colour in [c for c in _COLOUR_ORDER if c in colours] + sorted(colours - set(_COLOUR_ORDER)):
        key = f"{colour}_{kind}"
        if colour not in ImageColor.colormap:
            raise DataError(f"metadata: {key!r} names no known colour")
        numbers = _numbers(given, key)
        if len(numbers) % _NUMBERS[kind] or not all(abs(number) <= 10_000 for number in numbers):
            raise DataError(
                f"metadata: {key!r} needs {_NUMBERS[kind]} coordinates in thousandths, not {given[key]!r:.60}"
            )
        for start in range(0, len(numbers), _NUMBERS[kind]):
            yield Mark(kind, colour, tuple(numbers[start : start + _NUMBERS[kind]]))


def _frames_of(given: Mapping[str, Any], kind: str, marks: int, frames: int) -> list[int]:
    key = f"{kind}_img_idx"
    indexes = _numbers(given, key) if marks and key in given else [0.0]
    if len(indexes) == 1:
        indexes *= marks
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
