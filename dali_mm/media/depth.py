"""Depth files, decoded and sampled on the host. DALI would decode a PNG on the CPU too, more slowly."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob, DepthCoding, DepthRef
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth_files import Stored, decode_depth
from dali_mm.media.header import load_as_stored, open_image
from dali_mm.storage.files import Contents, read_blob
from dali_mm.util.compiled import kernel

_LARGEST = 1e24
"""Renderers write their largest float for the sky, which would overflow as a point."""


class EncodedDepth(NamedTuple):
    """A map for the graph to decode, and the view that it is to take of it."""

    encoded: NDArray[np.uint8]
    view: ViewMap


def read_depth(ref: DepthRef | None, view: ViewMap, data: Contents | None = None) -> Stored:
    """The view's z [H, W] in stored units, each from the nearest source pixel; 0 where there is no depth."""
    if ref is None:
        return np.zeros(view.turned_size[::-1], np.uint16)
    stored, edges = whole_depth(ref, data), (view.top, view.bottom, view.left, view.right)
    values = np.empty(view.size[::-1], stored.dtype)
    least = _gather(stored, *map(float, edges), values)
    if ref.rays is not None:
        values = (values / ref.rays.ray_lengths(*view.nearest())).astype(np.float32)
        least = values.min(where=values > 0, initial=np.inf)
    if not _counts(least, ref.coding):
        where = " inside the crop" * bool(stored.any() and _counts(stored[stored > 0].min(), ref.coding))
        raise DataError(f"{ref.blob.name}: no valid depth{where}", Reason.NO_DEPTH)
    return np.ascontiguousarray(np.rot90(values, view.turn)) if view.turn else values


def left_encoded(ref: DepthRef, view: ViewMap, data: Contents) -> EncodedDepth | None:
    """If the graph would make of it just what ``read_depth`` does."""
    if ref.witness is None or view.turn or not view.samples_inside(ref.size, *ref.witness):
        return None
    return EncodedDepth(np.frombuffer(data, np.uint8), view)


def whole_depth(ref: DepthRef, data: Contents | None = None) -> Stored:
    """The map in stored units, with 0 for every way of saying that there is no depth."""
    stored = decode_depth(
        ref.blob.name, read_blob(ref.blob) if data is None else bytes(data), ref.size, ref.coding.form
    )
    if stored.dtype == np.float32:
        with np.errstate(invalid="ignore"):
            stored = np.where((stored > 0) & (stored < _LARGEST), stored, np.float32(0))
    for invalid in ref.coding.invalid:
        stored[stored == invalid] = 0
    for mask in ref.masks:
        stored[_light(mask, ref.size) != ref.coding.masks_keep] = 0
    if ref.coding.percentile is not None and stored.any():
        stored[stored > np.percentile(stored[stored > 0], ref.coding.percentile)] = 0
    return stored


def _light(mask: Blob, size: Size) -> NDArray[np.bool_]:
    """Above half of its lightest, since masks come as 0 and 1, as 0 and 255, and as JPEGs."""
    with open_image(mask.name, io.BytesIO(read_blob(mask))) as image:
        image = load_as_stored(image)
        values = np.asarray(image if len(image.getbands()) == 1 and image.mode != "P" else image.convert("L"))
    rows, columns = ViewMap.whole(Size(*values.shape[::-1]), size).nearest()
    return np.asarray(values[rows][:, columns] > values.max() / 2)


def _counts(value: Any, coding: DepthCoding) -> bool:
    """In float32, as the graph decides it."""
    if coding.far == math.inf:
        return bool(value < math.inf)
    return bool(np.float32(value) / np.float32(coding.scale) < np.float32(coding.far))


@kernel
def _gather(stored: Stored, top: float, bottom: float, left: float, right: float, out: Stored) -> float:
    """``stored[rows][:, columns]`` by ``ViewMap.nearest``, with 0 outside. Returns the least above 0."""
    height, width = stored.shape
    down, across = (bottom - top) / out.shape[0], (right - left) / out.shape[1]
    columns = np.floor(left + (np.arange(out.shape[1]) + 0.5) * across).astype(np.int64)
    first, end = np.searchsorted(columns, 0), np.searchsorted(columns, width)
    inside, nearest = columns[first:end].astype(np.uint32), np.full(out.shape[1], np.inf, np.float32)
    for y in range(out.shape[0]):
        row, target = int(np.floor(top + (y + 0.5) * down)), out[y]
        target[:] = 0
        if 0 <= row < height:
            source, own = stored[row], target[first:end]
            for x in range(len(inside)):
                own[x] = source[inside[x]]
            for x in range(len(target)):
                value = np.float32(target[x])
                nearest[x] = value if (value > 0) & (value < nearest[x]) else nearest[x]
    return float(nearest.min())
