"""Decodes and samples depth files on the host. DALI would also decode a PNG on the CPU, but more slowly."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.depth import DepthCoding, DepthMask, DepthRef
from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth_files import Stored, decode_depth, probe_depth
from dali_mm.media.header import load_as_stored, open_image
from dali_mm.media.registration import registered
from dali_mm.media.sparse_depth import Points, decode_points, draw_points, pixels_of
from dali_mm.storage.files import Contents, read_blob
from dali_mm.util.compiled import kernel, zeros

_FLOAT_MASK_SUFFIXES = (".exr", ".npy")
_MAX_VALID_DEPTH = 1e9
"""Float depth from this value up is invalid. Blender has 1e10 for the background, and others the largest
float."""
_TYPE_LIMITS = (32767, 65504, 65535)
"""The largest values of int16, float16 and uint16."""
_BACKGROUND_METRES, _BACKGROUND_SHARE = 99.0, 0.001
"""No real surface so far away has one exact depth in such a share of the pixels. A clipping plane does."""


class EncodedDepth(NamedTuple):
    """A depth file for the DALI graph to decode, and the view that the graph samples from it."""

    encoded: NDArray[np.uint8]
    view: ViewMap


def read_depth(ref: DepthRef | None, view: ViewMap, data: Contents | None = None) -> Stored:
    """Returns the view's z-depth [H, W] in stored units, with 0 where there is no depth.

    Each value comes from the nearest source pixel, or from a point of sparse depth. Without a ``ref``, all
    values are 0. Otherwise, a view that has no valid depth raises ``DataError``.
    """
    if ref is None:
        return np.zeros(view.turned_size[::-1], np.uint16)
    values: Stored
    if ref.coding.form == "points":
        points = whole_points(ref, data)
        stored, values = points["z"], draw_points(points, ref.size, view)
        min_depth = values.min(where=values > 0, initial=np.inf)
    else:
        stored = whole_depth(ref, data)
        edges = (view.top, view.bottom, view.left, view.right)
        values = np.empty(view.size[::-1], stored.dtype)
        min_depth = _gather(stored, *map(float, edges), values)
    if ref.rays is not None:
        values = (values / ref.rays.ray_lengths(*view.nearest())).astype(np.float32)
        min_depth = values.min(where=values > 0, initial=np.inf)
    if not _is_nearer_than_far(min_depth, ref.coding):
        if stored.any() and _is_nearer_than_far(stored[stored > 0].min(), ref.coding):
            raise DataError(f"{ref.blob.name}: no valid depth inside the crop", Reason.NO_DEPTH)
        raise DataError(f"{ref.blob.name}: no valid depth", Reason.NO_DEPTH)
    return np.ascontiguousarray(np.rot90(values, view.turn)) if view.turn else values


def encoded_depth_for_graph(ref: DepthRef, view: ViewMap, data: Contents) -> EncodedDepth | None:
    """Returns the undecoded file if the graph would give the same values as ``read_depth``, else None."""
    if ref.valid_square is None or view.turn or not view.samples_square(ref.size, *ref.valid_square):
        return None
    return EncodedDepth(np.frombuffer(data, np.uint8), view)


def whole_depth(ref: DepthRef, data: Contents | None = None) -> Stored:
    """Returns the whole depth map in stored units, with every invalid or masked value set to 0."""
    if ref.coding.form == "points":
        return draw_points(whole_points(ref, data), ref.size, ViewMap.whole(ref.size, ref.size))
    stored = _decoded(ref, data)
    if stored.dtype == np.float32:
        with np.errstate(invalid="ignore"):
            stored = np.where((stored > 0) & (stored < _MAX_VALID_DEPTH), stored, np.float32(0))
    for invalid in ref.coding.invalid:
        stored[stored == invalid] = 0
    # The graph decodes a file with a valid square as it is.
    saturated = (
        _saturated(stored, ref.coding) if ref.coding.masks_saturation and not ref.valid_square else None
    )
    if ref.rays and ref.coding.sky < math.inf:  # As z, the sky would be nearer than its limit.
        stored[_is_as_far_as(stored, ref.coding.sky, ref.coding)] = 0
    if ref.coding.percentile_of == "all":
        _cut_at_percentile(stored, ref.coding)
    for mask in ref.masks:
        stored[_removed_by(mask, ref.size)] = 0
    if ref.coding.percentile_of != "all":
        _cut_at_percentile(stored, ref.coding)
    if saturated is not None:
        stored[saturated] = 0
    if ref.registration:
        stored = registered(stored, ref.registration, ref.coding.scale)
    return ref.undistortion.nearest(stored) if ref.undistortion else stored


def whole_points(ref: DepthRef, data: Contents | None = None) -> Points:
    """Returns the points of sparse depth that are valid and not masked, after any undistortion."""
    points = decode_points(ref.blob.name, read_blob(ref.blob) if data is None else bytes(data))
    points = points[~np.isin(points["z"], np.array(ref.coding.invalid, np.float32))]
    for mask in ref.masks:
        pixels = pixels_of(points, ref.size, ViewMap.whole(ref.size, ref.size))
        points = points[~_removed_by(mask, ref.size)[pixels]]
    if ref.coding.percentile is not None and len(points):
        points = points[points["z"] <= np.percentile(points["z"], ref.coding.percentile)]
    if ref.undistortion:
        points["x"], points["y"] = ref.undistortion.points(np.column_stack([points["x"], points["y"]])).T
        points = points[np.isfinite(points["x"])]
    return points


def whole_sky(ref: DepthRef, data: Contents | None = None) -> NDArray[np.bool_]:
    """Returns which pixels [H, W] of the whole depth map are sky."""
    is_sky = np.zeros(ref.size[::-1], bool)
    if ref.coding.sky < math.inf or ref.coding.is_empty_sky:
        stored = _decoded(ref, data)
        is_sky = _is_as_far_as(stored, ref.coding.sky, ref.coding)
        if ref.coding.is_empty_sky:
            is_sky |= ~(stored > 0)
    for mask in ref.masks:
        if mask.rule.is_sky:
            is_sky |= _removed_by(mask, ref.size)
    return ref.undistortion.nearest(is_sky) if ref.undistortion else is_sky


def _decoded(ref: DepthRef, data: Contents | None) -> Stored:
    encoded = read_blob(ref.blob) if data is None else bytes(data)
    return decode_depth(ref.blob.name, encoded, ref.size, ref.coding.form)


def _is_as_far_as(stored: Stored, metres: float, coding: DepthCoding) -> NDArray[np.bool_]:
    return stored >= np.float32(metres * coding.scale)


def _saturated(stored: Stored, coding: DepthCoding) -> NDArray[np.bool_] | None:
    """Returns where the largest value is, if a number type ends there, or a renderer's background does."""
    largest = float(stored.max())
    if largest in _TYPE_LIMITS or largest >= _BACKGROUND_METRES * coding.scale:
        is_largest: NDArray[np.bool_] = stored == largest
        if largest in _TYPE_LIMITS or np.count_nonzero(is_largest) > _BACKGROUND_SHARE * stored.size:
            return is_largest
    return None


def _cut_at_percentile(stored: Stored, coding: DepthCoding) -> None:
    """Sets the values above the coding's percentile, if it has one, to 0."""
    if coding.percentile is None:
        return
    ranked = stored
    if coding.percentile_of != "all":
        limit = min(coding.sky, coding.far) if coding.percentile_of == "near" else coding.sky
        ranked = stored[(stored > 0) & ~_is_as_far_as(stored, limit, coding)]
    if ranked.size:
        stored[stored > np.percentile(ranked, coding.percentile)] = 0


def _removed_by(mask: DepthMask, size: Size) -> NDArray[np.bool_]:
    """Returns which pixels of a depth map of ``size`` the mask removes.

    The default threshold is relative because masks are stored as 0 and 1, as 0 and 255, and as lossy JPEGs.
    """
    name, data = mask.blob.name, read_blob(mask.blob)
    if name.lower().endswith(_FLOAT_MASK_SUFFIXES):
        values = decode_depth(name, data, probe_depth(Blob(name, data)).size, "plain")
    else:
        with open_image(name, io.BytesIO(data)) as image:
            image = load_as_stored(image)
            is_grey = len(image.getbands()) == 1 and image.mode != "P"
            values = np.asarray(image if is_grey else image.convert("L"))
    rows, columns = ViewMap.whole(Size(*values.shape[::-1]), size).nearest()
    threshold = values.max() / 2 if mask.rule.threshold is None else mask.rule.threshold
    return np.asarray((values[rows][:, columns] > threshold) != mask.rule.keeps)


def _is_nearer_than_far(value: Any, coding: DepthCoding) -> bool:
    """Returns whether a stored value is nearer than ``coding.far``, computed in float32 as the graph does."""
    if coding.far == math.inf:
        return bool(value < math.inf)
    return bool(np.float32(value) / np.float32(coding.scale) < np.float32(coding.far))


@kernel
def _gather(stored: Stored, top: float, bottom: float, left: float, right: float, out: Stored) -> float:
    """Fills ``out`` with ``stored[rows][:, columns]`` and returns its smallest positive value, or infinity.

    The rows and columns are those of ``ViewMap.nearest``. Pixels that lie outside ``stored`` become 0.
    """
    height, width = stored.shape
    row_step, column_step = (bottom - top) / out.shape[0], (right - left) / out.shape[1]
    # Plain loops compile five times as fast as NumPy's functions.
    columns, column_minima = zeros(out.shape[1], np.uint32), zeros(out.shape[1], np.float32)
    first = end = 0
    for x in range(out.shape[1]):
        column, column_minima[x] = math.floor(left + (x + 0.5) * column_step), np.inf
        first, end, columns[x] = first + (column < 0), end + (column < width), column
    inside_columns = columns[first:end]
    for y in range(out.shape[0]):
        row, target = math.floor(top + (y + 0.5) * row_step), out[y]
        target[:] = 0
        if 0 <= row < height:
            source, target_inside = stored[row], target[first:end]
            for x in range(len(inside_columns)):
                target_inside[x] = source[inside_columns[x]]
            for x in range(len(target)):
                value = np.float32(target[x])
                column_minima[x] = value if (value > 0) & (value < column_minima[x]) else column_minima[x]
    smallest = np.inf
    for minimum in column_minima:
        smallest = float(minimum) if minimum < smallest else smallest
    return smallest
