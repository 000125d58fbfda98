"""Camera poses: from quaternions, and the distances between them."""

import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Floats


def rotation_matrix(w: float, x: float, y: float, z: float) -> Floats:
    """Of a quaternion of any length but 0."""
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]], np.float64)
    return np.eye(3) + 2 * (w * cross + cross @ cross) / (w * w + x * x + y * y + z * z)


def pose_distances(poses: Floats, anchor: int, *, weight: float = 1.0, normalise: bool = True) -> Floats:
    """From ``poses[anchor]`` to each of ``poses`` [N, 4, 4]: angle over pi, plus ``weight`` times the way.

    With ``normalise`` the way is measured in the cameras' mean distance from the origin.
    """
    rotations, positions = poses[:, :3, :3], poses[:, :3, 3]
    traces = (rotations * rotations[anchor]).sum(axis=(1, 2))
    angles = np.arccos(np.clip((traces - 1) / 2, -1, 1))
    unit = float(np.linalg.norm(positions, axis=1).mean()) if normalise else 1.0
    ways = np.linalg.norm(positions - positions[anchor], axis=1) / (unit or 1.0)
    return np.asarray(angles / np.pi + weight * ways)


def rank_by_pose(poses: Floats, anchor: int) -> NDArray[np.intp]:
    """All frames, nearest to ``anchor`` first, wherever the world's origin lies."""
    centred = poses.copy()
    centred[:, :3, 3] -= poses[:, :3, 3].mean(axis=0)
    return np.argsort(pose_distances(centred, anchor), kind="stable")
