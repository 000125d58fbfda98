"""Rotations from quaternions and from inexact matrices, and distances between camera poses."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.geometry.camera import Floats

MIRROR = np.diag([-1.0, 1, 1, 1])
"""The reflection that makes a left-handed world right-handed. It negates x, which is seldom the up axis."""

_ROUNDING = 2e-3
"""A rotation matrix that is orthonormal to within this error was only rounded, and is left as it is."""


def rigid_poses(transforms: Floats) -> Floats:
    """Returns camera-to-world transforms [..., 4, 4] with a true rotation in each.

    A reflection gets a mirrored world. A scaled or skewed matrix is replaced by the nearest rotation.
    """
    poses = np.array(transforms, np.float64).reshape(-1, 4, 4)
    poses[np.linalg.det(poses) < 0, 0] *= -1
    if (is_inexact := _is_inexact(poses)).any():
        left, _, right = np.linalg.svd(poses[is_inexact, :3, :3])
        poses[is_inexact, :3, :3] = left @ right
    return poses.reshape(np.shape(transforms))


def split_transform(transform: Floats) -> tuple[Floats, float]:
    """Returns a 4x4 camera-to-world transform as ``rigid_poses`` gives it, and the scale that it removes.

    The scale is negative if the world was mirrored.
    """
    # This runs for every view, and plain floats are several times as fast as NumPy for one small matrix.
    x, y, z = transform[:3, :3].T.tolist()
    cross = x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], x[0] * y[1] - x[1] * y[0]
    determinant = _dot(cross, z)
    errors = _dot(x, x) - 1, _dot(y, y) - 1, _dot(z, z) - 1, _dot(x, y), _dot(y, z), _dot(z, x)
    if max(map(abs, errors)) > _ROUNDING:
        return rigid_poses(transform), float(np.cbrt(determinant))
    return (transform, 1.0) if determinant > 0 else (MIRROR @ transform, -1.0)


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


def _is_inexact(poses: Floats) -> NDArray[np.bool_]:
    rotations = poses[..., :3, :3]
    return np.asarray(abs(rotations.swapaxes(-1, -2) @ rotations - np.eye(3)).max(axis=(-1, -2)) > _ROUNDING)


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


def interpolated(first: Floats, second: Floats, share: float) -> Floats:
    """Returns the camera-to-world pose that lies ``share`` of the way from one 4x4 pose to another."""
    pose = (1 - share) * first + share * second
    turn = cv2.Rodrigues(first[:3, :3].T @ second[:3, :3])[0]
    pose[:3, :3] = first[:3, :3] @ cv2.Rodrigues(share * turn)[0]
    return pose
