"""Depth files, decoded and sampled on the host. DALI would decode a PNG on the CPU too, more slowly."""

import io

import numba
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import DepthCoding, DepthRef
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media import png
from dali_mm.media.header import expect_size, open_image
from dali_mm.storage.files import read_blob


def read_depth(ref: DepthRef, view: ViewMap) -> NDArray[np.uint16]:
    """The view's stored values [H, W], each from the nearest source pixel; 0 where there is no depth."""
    stored = _decode(ref)
    values = np.empty((view.size.height, view.size.width), np.uint16)
    _gather(stored, *view.nearest(), values)
    for invalid in ref.coding.invalid:
        values[values == invalid] = 0
    if ref.coding.percentile is not None:
        valid = stored[~np.isin(stored, (0, *ref.coding.invalid))]
        if valid.size:
            values[values > np.percentile(valid, ref.coding.percentile)] = 0
    if not _has_depth(values, ref.coding):
        raise DataError(f"{ref.blob.name}: no valid depth inside the crop", Reason.NO_DEPTH)
    return np.ascontiguousarray(np.rot90(values, view.turn)) if view.turn else values


def _decode(ref: DepthRef) -> NDArray[np.uint16]:
    name, data = ref.blob.name, read_blob(ref.blob)
    if png.is_plain_grey16(data):
        expect_size(name, png.png_size(data), ref.size)
        return png.decode_grey16(name, data)
    with open_image(name, io.BytesIO(data)) as image:
        if not image.mode.startswith("I;16"):
            raise DataError(f"{name}: depth must be 16-bit grey, not of mode {image.mode}", Reason.BAD_FILE)
        if image.format == "PNG":
            png.checked_image_data(name, data)
        expect_size(name, Size(*image.size), ref.size)
        return np.array(image, np.uint16)


def _has_depth(values: NDArray[np.uint16], coding: DepthCoding) -> bool:
    # Subtracting 1 wraps 0 to the top, so the minimum is that of the positive values.
    least = int((values - np.uint16(1)).min()) + 1
    return least <= 65535 and bool(np.float32(least) / np.float32(coding.scale) < np.float32(coding.far))


@numba.njit(cache=True, nogil=True)
def _gather(
    stored: NDArray[np.uint16], rows: NDArray[np.int64], columns: NDArray[np.int64], out: NDArray[np.uint16]
) -> None:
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
