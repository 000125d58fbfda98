"""Depth files, decoded and sampled on the host. DALI would decode a PNG on the CPU too, more slowly."""

import io

import numba
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob, DepthCoding, DepthRef
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth_files import Stored, decode_depth
from dali_mm.media.header import load_as_stored, open_image
from dali_mm.storage.files import read_blob

_LARGEST = 1e30
"""Renderers write their largest float for the sky, which would overflow as a point."""


def read_depth(ref: DepthRef | None, view: ViewMap) -> Stored:
    """The view's z [H, W] in stored units, each from the nearest source pixel; 0 where there is no depth."""
    if ref is None:
        return np.zeros(view.turned_size[::-1], np.uint16)
    stored, (rows, columns) = _known(ref), view.nearest()
    values = np.empty((view.size.height, view.size.width), stored.dtype)
    _gather(stored, rows, columns, values)
    if ref.rays is not None:
        values = (values / ref.rays.ray_lengths(rows, columns)).astype(np.float32)
    if not _has_depth(values, ref.coding):
        where = " inside the crop" if _has_depth(stored, ref.coding) else ""
        raise DataError(f"{ref.blob.name}: no valid depth{where}", Reason.NO_DEPTH)
    return np.ascontiguousarray(np.rot90(values, view.turn)) if view.turn else values


def _known(ref: DepthRef) -> Stored:
    """The whole map, with 0 for every way of saying that there is no depth."""
    stored = decode_depth(ref.blob, ref.size, ref.coding.form)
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


def _has_depth(values: Stored, coding: DepthCoding) -> bool:
    # Positive floats are ordered as their bits are. Subtracting 1 wraps 0 to the top.
    bits = values.view(f"u{values.itemsize}")
    least = ((bits - 1).min(keepdims=True) + 1).view(values.dtype).astype(np.float32).item(0)
    return bool(0 < np.float32(least) / np.float32(coding.scale) < np.float32(coding.far))


@numba.njit(cache=True, nogil=True)
def _gather(stored: Stored, rows: NDArray[np.int64], columns: NDArray[np.int64], out: Stored) -> None:
    """``stored[rows][:, columns]``, with 0 outside the image."""
    height, width = stored.shape
    for y in range(len(rows)):
        if not 0 <= rows[y] < height:
            out[y] = 0
            continue
        source, target = stored[rows[y]], out[y]
        for x in range(len(columns)):
            column = np.uint64(columns[x])  # A negative one becomes huge.
            target[x] = source[column] if column < np.uint64(width) else 0
