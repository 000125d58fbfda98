"""Tests whether a scene's colour lies on its depth: the edges of objects must fall in the same places."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.scene import Frame, Scene, Views
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Floats, Size
from dali_mm.media.colour import decode_colour
from dali_mm.media.depth import whole_depth
from dali_mm.sources.scenes.video_frames import decoded_frames
from dali_mm.storage.files import read_blob

_FRAMES_READ, _MIN_FRAMES = 8, 4
_WIDTH = 320
"""Colour is compared at this width, and all distances below are in its pixels."""
_MIN_STEP = 0.04
"""An edge of depth is a step of this share of the depth."""
_AROUND = np.ones((3, 3), np.uint8)
_MIN_POINTS, _MAX_POINTS = 100, 1000
_MOVES = np.array([*product(np.arange(-16, 17, 2) / 100, range(-12, 13, 2), range(-12, 13, 2))])
"""The changes of scale and the shifts that are tried."""
_MIN_DISTANCE, _MIN_GAIN = 3.0, 1.3


def misalignment(geometry: Scene | Views) -> float | None:
    """Returns about how many of its pixels colour lies off depth, or None unless it clearly does.

    The move that fits half of the frames best must also fit the other half, which rules out chance.
    """
    if len(geometry.frames) < _MIN_FRAMES:
        return None
    scores, distances, width = [], [], 0
    indexes = np.unique(np.linspace(0, len(geometry.frames) - 1, _FRAMES_READ).astype(int)).tolist()
    for frame in decoded_frames(geometry.frames, indexes):
        with suppress(DataError):  # Reading the files reports damage.
            if isinstance(frame, Frame) and (found := _edges(frame)) is not None:
                score, distance = _fit_of_moves(*found)
                scores.append(score)
                distances.append(distance)
                width = frame.colour.size.width
    if len(scores) < _MIN_FRAMES:
        return None
    halves, distance = [np.mean(scores[start::2], axis=0) for start in (0, 1)], np.mean(distances, axis=0)
    for one, other in (halves, halves[::-1]):
        if other[one.argmax()] < _MIN_GAIN * other[distance < _MIN_DISTANCE / 2].max():
            return None
    best = distance[np.add(*halves).argmax()]
    return float(best * width / _WIDTH) if best >= _MIN_DISTANCE else None


def _edges(frame: Frame) -> tuple[NDArray[np.float32], NDArray[np.float64]] | None:
    """Returns the strength of the colour's edges [H, W], and where the depth's edges [2, N] lie in it."""
    if frame.depth is None or frame.depth.coding.form == "points":
        return None
    # Any lens bends both alike.
    depth = whole_depth(replace(frame.depth, undistortion=None)).astype(np.float32)
    step = 1 + _MIN_STEP
    is_rim = (cv2.dilate(depth, _AROUND) > step * depth) | (cv2.erode(depth, _AROUND) == 0)
    reach = 2 * (depth.shape[1] // 160) + 3  # A sensor has no depth in a thin shadow beside each edge.
    is_in_front = cv2.dilate(depth, np.ones((reach, reach))) > step * step * depth
    nearest = cv2.erode(np.where(depth > 0, depth, depth.max()), _AROUND)
    rows, columns = np.nonzero((depth > 0) & is_rim & is_in_front & (depth < step * nearest))
    if len(rows) < _MIN_POINTS:
        return None
    source, size = frame.depth_camera, frame.colour.size
    target = frame.colour_camera.resized(Size(_WIDTH, max(2, round(_WIDTH * size.height / size.width))))
    stride = -(-len(rows) // _MAX_POINTS)
    x = (columns[::stride] - source.cx) / source.fx * target.fx + target.cx
    y = (rows[::stride] - source.cy) / source.fy * target.fy + target.cy
    pixels = decode_colour(frame.colour, False, read_blob(frame.colour.blob))
    small = cv2.resize(pixels, target.size, interpolation=cv2.INTER_AREA).astype(np.float32)
    strength = np.sqrt(np.hypot(*np.gradient(small, axis=(0, 1))).max(axis=2))
    return cv2.GaussianBlur(strength, (0, 0), 0.8), np.stack([x, y])


def _fit_of_moves(strength: NDArray[np.float32], points: NDArray[np.float64]) -> tuple[Floats, Floats]:
    """Returns, for each of ``_MOVES``, the colour's edge strength at the moved points and their distance."""
    centre = (np.array(strength.shape[::-1])[:, None] - 1) / 2
    offsets = (_MOVES[:, :1, None] * (points - centre) + _MOVES[:, 1:, None]).astype(np.float32)
    x, y = (points.astype(np.float32) + offsets).transpose(1, 0, 2)
    found = cv2.remap(strength, x.copy(), y.copy(), cv2.INTER_LINEAR, borderValue=(float(strength.mean()),))
    return found.mean(axis=1) / (strength.mean() + 1e-6), np.hypot(offsets[:, 0], offsets[:, 1]).mean(axis=1)
