"""Pinhole cameras and their poses."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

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


def ray_tables(camera: Camera, pose: Pose) -> tuple[Floats, Floats, Floats]:
    """Tables with which pixel (u, v) at depth z lies at ``(rows[v] + columns[u]) * z + origin``."""
    matrix = pose_matrix(pose)
    x = (np.arange(camera.size.width) - camera.cx) / camera.fx
    y = (np.arange(camera.size.height) - camera.cy) / camera.fy
    rows = y[:, None] * matrix[:3, 1] + matrix[:3, 2]
    return rows, x[:, None] * matrix[:3, 0], matrix[:3, 3]
