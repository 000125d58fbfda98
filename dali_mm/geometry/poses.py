"""Rotations from quaternions, and distances between camera poses."""

import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Floats


def rotation_matrix(w: float, x: float, y: float, z: float) -> Floats:
    """Returns the 3x3 rotation matrix of a quaternion, which may have any length except 0."""
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]], np.float64)
    return np.eye(3) + 2 * (w * cross + cross @ cross) / (w * w + x * x + y * y + z * z)


def pose_distances(poses: Floats, anchor: int, *, weight: float = 1.0, normalise: bool = True) -> Floats:
    """Returns the distance from ``poses[anchor]`` to each of ``poses`` [N, 4, 4].

    The distance is the rotation angle divided by pi, plus ``weight`` times the distance between the cameras.
    With ``normalise``, the latter is divided by the cameras' mean distance from the origin.
    """
    rotations, positions = poses[:, :3, :3], poses[:, :3, 3]
    traces = (rotations * rotations[anchor]).sum(axis=(1, 2))
    angles = np.arccos(np.clip((traces - 1) / 2, -1, 1))
    unit = float(np.linalg.norm(positions, axis=1).mean()) if normalise else 1.0
    distances = np.linalg.norm(positions - positions[anchor], axis=1) / (unit or 1.0)
    return np.asarray(angles / np.pi + weight * distances)


def rank_by_pose(poses: Floats, anchor: int) -> NDArray[np.intp]:
    """Returns the indexes of all poses, sorted by their distance from ``poses[anchor]``, nearest first.

    The poses are centred first, so the order does not depend on where the world's origin lies.
    """
    centred = poses.copy()
    centred[:, :3, 3] -= poses[:, :3, 3].mean(axis=0)
    return np.argsort(pose_distances(centred, anchor), kind="stable")
