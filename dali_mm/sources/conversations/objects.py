"""Reads ms-swift's ``objects``, whose names and boxes go to each ``<ref-object>`` and ``<bbox>``."""

import json
import re
from collections.abc import Sequence
from typing import Any

from dali_mm.core.media import ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.sample import ObjectName, Part, Region, Sample, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import unknown
from dali_mm.sources.conversations.placeholders import Placeholder
from dali_mm.sources.rows.fields import as_json_data, field, parse_literal, text_of
from dali_mm.sources.rows.keys import is_empty, present, unread_keys

_NAME = Placeholder("ref-object", re.compile("<ref-object>"))
_BOX = Placeholder("bbox", re.compile("<bbox>"))
_FULL_SIDE = {"real": None, "norm1": 1, "norm1000": 1000}
"""The coordinate of a picture's far edge under each ``bbox_type``. For ``real`` it is the picture's size."""
_MARGIN = 0.01
_ODD_BOX = Notice(
    "box outside its picture",
    "A box or point in 'objects' lies outside its picture, or has its corners in the wrong order. A box must "
    "be [left, top, right, bottom], in pixels of the upright picture unless 'bbox_type' says otherwise.",
)


def with_objects(
    turns: list[Turn], row: dict[str, Any], listed: Sequence[ImageRef], notices: list[Notice]
) -> list[Turn]:
    """Removes ``objects`` from the row if the text refers to it, and puts its entries at their placeholders.

    ``listed`` holds the pictures that ``image_id`` counts. Without any, it counts those in the turns.
    """
    if is_empty(row.get("objects")):
        return turns
    for turn in turns:
        hidden_text = turn.reasoning + json.dumps([call.arguments for call in turn.tool_calls])
        if _NAME.text in hidden_text or _BOX.text in hidden_text:
            raise DataError("'objects' inside reasoning or a tool call are not supported", Reason.UNSUPPORTED)
    if not (_NAME.count(turns) or _BOX.count(turns)):
        return turns
    value = row.pop("objects")
    value = as_json_data(parse_literal("objects", value) if isinstance(value, str) else value, "'objects'")
    if not isinstance(value, dict):
        raise DataError("'objects' is supported only as an object with 'ref' and 'bbox'", Reason.UNSUPPORTED)
    objects = present(value)
    notices += unread_keys(objects, "a row's 'objects'", ("ref", "bbox", "bbox_type", "image_id"))
    names = [ObjectName(text_of(name, "each 'ref' of 'objects'")) for name in _list(objects, "ref")]
    regions = _regions(objects, Sample(tuple(turns)).pictures, listed, notices)
    return _filled(_filled(turns, _NAME, names, "ref"), _BOX, regions, "bbox")


def _regions(
    objects: dict[str, Any], shown: list[ImageRef], listed: Sequence[ImageRef], notices: list[Notice]
) -> list[Region]:
    boxes, box_type = _list(objects, "bbox"), str(objects.get("bbox_type") or "real")
    if box_type not in _FULL_SIDE:
        raise DataError(unknown("bbox_type", box_type[:40], _FULL_SIDE))
    if boxes and not shown:
        raise DataError("boxes in 'objects' are supported only in a row with a picture", Reason.UNSUPPORTED)
    pictures = listed or shown
    image_ids = _list(objects, "image_id") or [0] * len(boxes)
    if len(image_ids) != len(boxes) or not all(image_id in range(len(pictures)) for image_id in image_ids):
        raise DataError(
            f"'image_id' needs a picture below {len(pictures)} for each of {len(boxes)} boxes, "
            f"not {image_ids!r:.60}"
        )
    indexes = {id(picture): index for index, picture in enumerate(shown)}
    regions = []
    for box, image_id in zip(boxes, image_ids, strict=True):
        if not (isinstance(box, list) and len(box) in (2, 4) and all(map(_is_coordinate, box))):
            raise DataError(f"each 'bbox' of 'objects' needs 2 or 4 numbers, not {box!r:.60}")
        picture, side = pictures[int(image_id)], _FULL_SIDE[box_type]
        xs = [x / (side or picture.size.width) for x in box[0::2]]
        ys = [y / (side or picture.size.height) for y in box[1::2]]
        if xs != sorted(xs) or ys != sorted(ys) or min(xs + ys) < -_MARGIN or max(xs + ys) > 1 + _MARGIN:
            notices.append(_ODD_BOX)
        at = tuple(value for corner in zip(sorted(xs), sorted(ys), strict=True) for value in corner)
        regions.append(Region(at, indexes[id(picture)]))
    return regions


def _is_coordinate(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**31


def _list(objects: dict[str, Any], key: str) -> list[Any]:
    return field(objects, key, list) if key in objects else []


def _filled(turns: list[Turn], placeholder: Placeholder, parts: Sequence[Part], key: str) -> list[Turn]:
    count = placeholder.count(turns)
    if count != len(parts):
        raise DataError(
            f"the text has {count} {placeholder.text}, but 'objects' has {len(parts)} under {key!r}"
        )
    return placeholder.fill(turns, parts)
