"""Computes a vector for each pixel from its ray.

On the CPU a kernel does it, since torch takes ten times as long for a last axis of three.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.render.host.buffers import BufferPool
from dali_mm.util.compiled import kernel

Float32s = NDArray[np.float32]


def along_rays(
    x: torch.Tensor,
    y: torch.Tensor,
    poses: torch.Tensor,
    depth: torch.Tensor | None,
    pool: BufferPool,
    *,
    has_origins: bool = False,
) -> torch.Tensor:
    """Returns the point [N, H, W, 3] of each pixel, moved by ``poses`` [N, 4, 4].

    ``x`` [N, W] and ``y`` [N, H] are the rays at a z of 1. Without ``depth`` [N, H, W], the points lie at
    that z and are then scaled to unit length. With ``has_origins``, the pose's translation comes before each.
    """
    if x.device.type != "cpu":
        return by_torch(x, y, poses, depth, has_origins)
    shape = len(x), y.shape[1], x.shape[1], 6 if has_origins else 3
    out = pool.take(shape, np.float32)
    depths = torch.empty(0, 0, 0) if depth is None else depth
    _fill(*(one.contiguous().numpy() for one in (x, y, poses, depths)), out.reshape(*shape[:2], -1))
    return torch.from_numpy(out)


def by_torch(
    x: torch.Tensor, y: torch.Tensor, poses: torch.Tensor, depth: torch.Tensor | None, has_origins: bool
) -> torch.Tensor:
    """Is ``along_rays`` for any device. It has no matrix product, which may run at reduced precision."""
    right, down, forward, origin = poses[:, None, None, :3].unbind(-1)
    rays = (y[:, :, None, None] * down + forward) + x[:, None, :, None] * right
    if depth is None:
        rays += origin
        rays /= torch.linalg.vector_norm(rays, dim=-1, keepdim=True).clamp_(min=1e-12)
    else:
        rays.mul_(depth[..., None]).add_(origin)
    return torch.cat([origin.expand_as(rays), rays], dim=-1) if has_origins else rays


@kernel
def _fill(x: Float32s, y: Float32s, poses: Float32s, depth: Float32s, out: Float32s) -> None:
    width = x.shape[1]
    for view in range(len(x)):
        pose, xs = poses[view], x[view]
        right_x, right_y, right_z = pose[0, 0], pose[1, 0], pose[2, 0]
        origin_x, origin_y, origin_z = pose[0, 3], pose[1, 3], pose[2, 3]
        for v in range(y.shape[1]):
            row, row_x = out[view, v], y[view, v] * pose[0, 1] + pose[0, 2]
            row_y, row_z = y[view, v] * pose[1, 1] + pose[1, 2], y[view, v] * pose[2, 1] + pose[2, 2]
            if len(depth):
                depths = depth[view, v]
                for u in range(width):
                    row[3 * u] = (row_x + xs[u] * right_x) * depths[u] + origin_x
                    row[3 * u + 1] = (row_y + xs[u] * right_y) * depths[u] + origin_y
                    row[3 * u + 2] = (row_z + xs[u] * right_z) * depths[u] + origin_z
                continue
            for u in range(width):
                a, b = row_x + xs[u] * right_x + origin_x, row_y + xs[u] * right_y + origin_y
                c = row_z + xs[u] * right_z + origin_z
                length = np.sqrt(a * a + b * b + c * c) + np.float32(1e-12)
                if len(row) == 3 * width:
                    row[3 * u], row[3 * u + 1], row[3 * u + 2] = a / length, b / length, c / length
                else:
                    row[6 * u], row[6 * u + 1], row[6 * u + 2] = origin_x, origin_y, origin_z
                    row[6 * u + 3], row[6 * u + 4], row[6 * u + 5] = a / length, b / length, c / length
