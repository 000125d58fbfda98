"""Measures how much the frames of a scene overlap, by MapAnything's definition of covisibility.

Entry (i, j) is the share of frame i's pixels that land in frame j at about the depth that frame j has there.
For sparse depth, it is the share of frame i's points that frame j has too.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.scene import Frame
from dali_mm.geometry.camera import Floats, Size, pose_matrix
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth import read_depth
from dali_mm.util.compiled import kernel

Float32s = NDArray[np.float32]
Indexes = NDArray[np.int64]

MAX_COMPARISONS = 15_000_000_000
"""If comparing each pixel with each frame takes more, an even sample of each frame's pixels is compared."""
_MIN_PIXELS = 2048
_RUN = 1024
_RELATIVE_TOLERANCE = 0.005
_MIN_DEPTH = 0.04


class SmallDepth(NamedTuple):
    """A frame's depth map at a low resolution, in metres and with 0 where it has no depth."""

    metres: Float32s
    projection: Floats
    """The 4x4 matrix that maps a world point to (u * z, v * z, z, 1)."""


def small_depth(frame: Frame, side: int) -> SmallDepth:
    """Reads a frame's depth with a longest side of ``side`` pixels. Raises ``DataError`` if none is valid."""
    assert frame.depth is not None
    full_size, coding = frame.depth.size, frame.depth.coding
    scale = min(1, side / max(full_size))
    size = Size(*(max(1, round(length * scale)) for length in full_size))
    metres = read_depth(frame.depth, ViewMap.whole(full_size, size)) / np.float32(coding.scale)
    intrinsics = np.eye(4)
    intrinsics[:3, :3] = frame.depth_camera.resized(size).matrix()
    near = np.where(metres < np.float32(coding.far), metres, 0).astype(np.float32)
    return SmallDepth(near, intrinsics @ np.linalg.inv(pose_matrix(frame.pose)))


class Overlaps:
    """Computes the columns of a scene's covisibility matrix. Any thread may call it.

    Args:
        depths: The depth of each frame, or None for a frame without any, which overlaps no frame.
        tolerance: MapAnything's absolute threshold and its temperature, which it sets to the same value.
    """

    def __init__(self, depths: Sequence[SmallDepth | None], tolerance: float) -> None:
        self._frames, self._max_error = len(depths), tolerance * (1 + math.log(2))
        self._depths = {index: depth for index, depth in enumerate(depths) if depth is not None}
        most = max(_MIN_PIXELS, MAX_COMPARISONS // len(self._depths) ** 2)
        pixels = [_compared_pixels(depth.metres, most) for depth in self._depths.values()]
        self._totals = np.array([min(most, depth.metres.size) for depth in self._depths.values()])
        self._starts = np.cumsum([0, *(one.shape[1] for one in pixels)])
        self._pixels = np.concatenate(pixels, axis=1)
        self._to_world = np.linalg.inv([depth.projection for depth in self._depths.values()])
        self._corners = np.array([_corners(depth.metres) for depth in self._depths.values()])

    def column(self, frame: int) -> Float32s:
        """Returns the share of each frame's pixels that this frame sees."""
        shares = np.zeros(self._frames, np.float32)
        if (depth := self._depths.get(frame)) is None:
            return shares
        transforms, (height, width) = depth.projection @ self._to_world, depth.metres.shape
        # A frame whose whole frustum lies beyond one of the edges needs no comparison.
        uz, vz, z, _ = (transforms @ self._corners).swapaxes(0, 1)
        sides = (z > 0, uz > -z, vz > -z, uz < width * z, vz < height * z)
        in_sight = np.flatnonzero(np.all([inside.any(axis=1) for inside in sides], axis=0))
        matches = _count_matches(
            self._pixels, self._starts, in_sight, transforms.astype(np.float32), depth.metres, self._max_error
        )
        shares[list(self._depths)] = matches / self._totals
        return shares


def _compared_pixels(metres: Float32s, most: int) -> Float32s:
    """Returns u * z, v * z and z for those with depth among all pixels, or among ``most`` from all over."""
    indexes = np.arange(metres.size)
    if most < metres.size:  # The golden ratio keeps the pixels from lining up in columns.
        runs = np.arange(most)
        indexes = ((runs + runs * 0.6180339887 % 1) * metres.size / most).astype(int)
    v, u = np.divmod(indexes[metres.ravel()[indexes] > 0], metres.shape[1])
    return np.array([u * metres[v, u], v * metres[v, u], metres[v, u]], np.float32)


def _corners(metres: Float32s) -> Floats:
    extremes = (0, metres.shape[1]), (0, metres.shape[0]), (0, float(metres.max()))
    return np.array([(u * z, v * z, z, 1) for u, v, z in product(*extremes)]).T


class SharedPoints:
    """Computes the rows of a covisibility matrix from the ids of each frame's points, which may be none."""

    def __init__(self, ids: Sequence[NDArray[np.uint32] | None]) -> None:
        self._ids = [np.empty(0, np.uint32) if of_frame is None else np.unique(of_frame) for of_frame in ids]
        all_ids = np.concatenate(self._ids)
        order = np.argsort(all_ids)
        self._sorted_ids = all_ids[order]
        self._frames = np.repeat(np.arange(len(ids)), [*map(len, self._ids)])[order]

    def row(self, frame: int) -> Float32s:
        """Returns the share of the frame's points that each frame of the scene has."""
        ids = self._ids[frame]
        starts, stops = self._sorted_ids.searchsorted(ids), self._sorted_ids.searchsorted(ids, "right")
        lengths = stops - starts
        sightings = np.repeat(stops - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        counts = np.bincount(self._frames[sightings], minlength=len(self._ids))
        return (counts / max(1, len(ids))).astype(np.float32)


@kernel
def _count_matches(
    pixels: Float32s,
    starts: Indexes,
    frames: Indexes,
    transforms: Float32s,
    target: Float32s,
    max_error: float,
) -> Indexes:
    """Counts the pixels of ``frames`` that ``transforms`` put on a pixel of ``target`` with a like depth."""
    (height, width), seen = target.shape, target.reshape(-1)
    counts = np.zeros(len(transforms), np.int64)
    places, depths = np.empty(_RUN, np.uint32), np.empty(_RUN, np.float32)
    half, near, absolute = np.float32(0.5), np.float32(_MIN_DEPTH), np.float32(max_error)
    for frame in frames:
        t = transforms[frame]
        a, b, c, d, e, f, g, h = t[0, 0], t[0, 1], t[0, 2], t[0, 3], t[1, 0], t[1, 1], t[1, 2], t[1, 3]
        i, j, k, m = t[2, 0], t[2, 1], t[2, 2], t[2, 3]
        for start in range(starts[frame], starts[frame + 1], _RUN):
            xs, ys, zs = pixels[0, start:], pixels[1, start:], pixels[2, start:]
            length, matches = min(_RUN, starts[frame + 1] - start), 0
            for n in range(length):  # This loop has no lookup and no branch, so it is vectorised.
                z = i * xs[n] + j * ys[n] + k * zs[n] + m
                u = (a * xs[n] + b * ys[n] + c * zs[n] + d) / z + half
                v = (e * xs[n] + f * ys[n] + g * zs[n] + h) / z + half
                inside = (z > near) & (u >= 0) & (u < np.float32(width)) & (v >= 0) & (v < np.float32(height))
                places[n] = np.int32(v) * np.int32(width) + np.int32(u) if inside else np.int32(0)
                depths[n] = z if inside else np.float32(np.nan)
            for n in range(length):
                found, z = seen[places[n]], depths[n]
                matches += (found > 0) & (abs(found - z) < absolute + np.float32(_RELATIVE_TOLERANCE) * z)
            counts[frame] += matches
    return counts
