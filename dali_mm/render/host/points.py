"""Converts stored depth to metres, validity masks and world points.

With z = stored / scale, the mask is 0 < z < far, and a point is ``R @ inverse(K) @ (u, v, 1) * z + t``.
"""

import struct

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.render import Geometry
from dali_mm.media.depth_files import Stored
from dali_mm.render.host.simd import fence, stream
from dali_mm.util.compiled import kernel, zeros

Float32s = NDArray[np.float32]

_PARAMETERS = struct.Struct("22d")
"""The 16 entries of the pose, followed by fx, fy, cx, cy, scale and far."""
_NO_FLOATS, _NO_MASK = np.empty(0, np.float32), np.empty(0, np.bool_)


def unproject(
    stored: Stored,
    geometry: Geometry,
    depth: Float32s = _NO_FLOATS,
    mask: NDArray[np.bool_] = _NO_MASK,
    points: Float32s = _NO_FLOATS,
) -> None:
    """Fills whichever of ``depth`` [H, W], ``mask`` [H, W] and ``points`` [H, W, 3] are given.

    Depth is 0 where the mask is false, but the mask is not applied to the points.
    """
    camera, coding = geometry.camera, geometry.coding
    parameters = _PARAMETERS.pack(
        *geometry.pose, camera.fx, camera.fy, camera.cx, camera.cy, coding.scale, coding.far
    )
    _unproject(stored, np.frombuffer(parameters), depth.ravel(), mask.ravel(), points.ravel())


@kernel
def _unproject(
    stored: Stored,
    parameters: NDArray[np.float64],
    depth: Float32s,
    mask: NDArray[np.bool_],
    points: Float32s,
) -> None:
    """Fills the flat outputs that are not empty.

    Each pixel's ray is the sum of a term for its column and a term for its row, as in ``ray_tables``.
    """
    height, width = stored.shape
    pose = parameters  # Its rows lie end to end.
    fx, fy, cx, cy = parameters[16], parameters[17], parameters[18], parameters[19]
    scale, far = np.float32(parameters[20]), np.float32(parameters[21])
    origin_x, origin_y, origin_z = np.float32(pose[3]), np.float32(pose[7]), np.float32(pose[11])
    metres, depth_row, point_row = (
        zeros(width, np.float32),
        zeros(width, np.float32),
        zeros(3 * width, np.float32),
    )
    column_x, column_y, column_z = (
        zeros(width, np.float32),
        zeros(width, np.float32),
        zeros(width, np.float32),
    )
    unused_mask_row = zeros(width, np.bool_)
    for u in range(width):
        x = (u - cx) / fx
        column_x[u], column_y[u], column_z[u] = x * pose[0], x * pose[4], x * pose[8]
    for v in range(height):
        stored_row = stored[v]
        mask_row = mask[v * width :] if len(mask) else unused_mask_row
        for u in range(width):
            metres[u] = z = np.float32(stored_row[u]) / scale
            mask_row[u] = valid = (z > 0) & (z < far)
            depth_row[u] = z if valid else np.float32(0)
        if len(depth):
            stream(depth_row, width, depth, v * width)
        if len(points):
            y = (v - cy) / fy
            row_x, row_y = np.float32(y * pose[1] + pose[2]), np.float32(y * pose[5] + pose[6])
            row_z = np.float32(y * pose[9] + pose[10])
            for u in range(width):
                z = metres[u]
                point_row[3 * u] = (row_x + column_x[u]) * z + origin_x
                point_row[3 * u + 1] = (row_y + column_y[u]) * z + origin_y
                point_row[3 * u + 2] = (row_z + column_z[u]) * z + origin_z
            stream(point_row, 3 * width, points, 3 * v * width)
    fence()
