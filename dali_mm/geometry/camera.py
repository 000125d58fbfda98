"""Pinhole cameras and their poses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

Floats = NDArray[np.float64]

Pose = tuple[float, ...]
"""A 4x4 camera-to-world matrix in metres, row after row. A tuple, so that plans compare and hash."""


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True, slots=True)
class Camera:
    """Intrinsics in pixels, with the size of the image that they describe."""

    fx: float
    fy: float
    cx: float
    cy: float
    size: Size

    @classmethod
    def from_matrix(cls, matrix: ArrayLike, size: Size) -> Self:
        k = np.asarray(matrix, np.float64)
        return cls(float(k[0, 0]), float(k[1, 1]), float(k[0, 2]), float(k[1, 2]), size)

    def matrix(self) -> Floats:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], np.float64)

    def ray_lengths(self, rows: ArrayLike, columns: ArrayLike) -> Floats:
        """[rows, columns]: how far along its ray each pixel's point is, for a z of 1."""
        x, y = (np.asarray(columns) - self.cx) / self.fx, (np.asarray(rows) - self.cy) / self.fy
        return np.asarray(np.sqrt(1 + x**2 + y[:, None] ** 2))

    def resized(self, size: Size) -> "Camera":
        """The camera of the same field of view at another resolution."""
        if size == self.size:
            return self
        x, y = size.width / self.size.width, size.height / self.size.height
        return Camera(self.fx * x, self.fy * y, (self.cx + 0.5) * x - 0.5, (self.cy + 0.5) * y - 0.5, size)


def as_pose(matrix: ArrayLike) -> Pose:
    return tuple(np.asarray(matrix, np.float64).reshape(16).tolist())


def pose_matrix(pose: Pose) -> Floats:
    return np.array(pose, np.float64).reshape(4, 4)


def ray_tables(cameras: Sequence[Camera], poses: Sequence[Pose]) -> tuple[Floats, Floats, Floats]:
    """Pixel (u, v) of view n, at depth z, lies at ``(rows[n, v] + columns[n, u]) * z + origins[n]``."""
    matrices, (width, height) = np.array(poses).reshape(-1, 1, 4, 4), cameras[0].size
    fx, fy, cx, cy = np.array([(one.fx, one.fy, one.cx, one.cy) for one in cameras]).T[..., None, None]
    x, y = (np.arange(width)[:, None] - cx) / fx, (np.arange(height)[:, None] - cy) / fy
    return y * matrices[..., :3, 1] + matrices[..., :3, 2], x * matrices[..., :3, 0], matrices[:, 0, :3, 3]
