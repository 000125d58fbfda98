"""From stored depth to metres, masks and world points."""

import numba
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.render import Geometry
from dali_mm.geometry.camera import ray_tables
from dali_mm.graph.kernels.simd import fence, stream
from dali_mm.media.depth_files import Stored

Singles = NDArray[np.float32]


def unproject(
    stored: Stored, geometry: Geometry, depth: Singles, mask: NDArray[np.bool_], points: Singles
) -> None:
    """Fills ``depth`` and ``mask`` [H, W] and ``points`` [H, W, 3]. Points are kept under a false mask."""
    rows, columns, origin = (table.astype(np.float32) for table in ray_tables(geometry.camera, geometry.pose))
    scale, far = np.float32(geometry.coding.scale), np.float32(geometry.coding.far)
    _unproject(
        stored,
        scale,
        far,
        rows,
        np.ascontiguousarray(columns.T),
        origin,
        depth.reshape(-1),
        mask,
        points.reshape(-1),
    )


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _unproject(
    stored: Stored,
    scale: float,
    far: float,
    rows: Singles,
    columns: Singles,
    origin: Singles,
    depth: Singles,
    mask: NDArray[np.bool_],
    points: Singles,
) -> None:
    height, width = stored.shape
    metres, depth_row = np.empty(width, np.float32), np.empty(width, np.float32)
    point_row = np.empty(3 * width, np.float32)
    column_x, column_y, column_z = columns[0], columns[1], columns[2]
    origin_x, origin_y, origin_z = origin[0], origin[1], origin[2]
    for v in range(height):
        stored_row, mask_row = stored[v], mask[v]
        for u in range(width):
            metres[u] = z = np.float32(stored_row[u]) / scale
            mask_row[u] = valid = (z > 0) & (z < far)
            depth_row[u] = z if valid else np.float32(0)
        row_x, row_y, row_z = rows[v, 0], rows[v, 1], rows[v, 2]
        for u in range(width):
            z = metres[u]
            point_row[3 * u] = (row_x + column_x[u]) * z + origin_x
            point_row[3 * u + 1] = (row_y + column_y[u]) * z + origin_y
            point_row[3 * u + 2] = (row_z + column_z[u]) * z + origin_z
        stream(depth_row, 0, width, depth, v * width)
        stream(point_row, 0, 3 * width, points, 3 * v * width)
    fence()
