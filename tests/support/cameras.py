"""Projective geometry, written apart from the package's."""

import numpy as np

from tests.support.batches import frame_numbers
from tests.support.files import pose


def source_coordinates(batch, view, k):
    """Where each pixel's ray meets an image with the intrinsics ``k``, by way of the world's frame."""
    height, width = batch.packed_depths.shape[1:]
    pixels = np.stack([*np.indices((height, width))[::-1], np.ones((height, width))], axis=-1)
    to_source = (
        pose(frame_numbers(batch)[view])[:3, :3].T @ batch.packed_extrinsics[view, :3, :3].double().numpy()
    )
    rays = pixels @ np.linalg.inv(batch.packed_intrinsics[view].double().numpy()).T @ to_source.round().T
    return (rays @ k.T)[..., :2]


def reprojection_error(points, depth, k, camera_to_world):
    """The median over ``points`` [N, 3] of how far their z is from the depth at the nearest pixel."""
    seen = (points - camera_to_world[:3, 3]) @ np.linalg.inv(camera_to_world[:3, :3]).T
    u, v = np.round((seen @ k.T)[:, :2] / seen[:, 2:]).astype(int).T
    inside = (seen[:, 2] > 0) & (u >= 0) & (u < depth.shape[1]) & (v >= 0) & (v < depth.shape[0])
    target = depth[v[inside], u[inside]]
    return np.median(np.abs(seen[inside, 2] - target)[target > 0])
