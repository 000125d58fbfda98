"""Pinhole cameras and their poses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

Floats = NDArray[np.float64]
"""An array of float64 values."""

Pose = tuple[float, ...]
"""A 4x4 camera-to-world matrix in metres, flattened in row-major order. It is a tuple so that plans can be
compared and hashed."""


class Size(NamedTuple):
    """The width and height of an image, in pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True, slots=True)
class Camera:
    """Pinhole intrinsics in pixels, with the size of the image that they describe."""

    fx: float
    fy: float
    cx: float
    cy: float
    size: Size

    @classmethod
    def from_matrix(cls, matrix: ArrayLike, size: Size) -> Self:
        """Returns the camera that a 3x3 intrinsics matrix describes."""
        k = np.asarray(matrix, np.float64)
        return cls(float(k[0, 0]), float(k[1, 1]), float(k[0, 2]), float(k[1, 2]), size)

    def matrix(self) -> Floats:
        """Returns the 3x3 intrinsics matrix."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], np.float64)

    def ray_lengths(self, rows: ArrayLike, columns: ArrayLike) -> Floats:
        """Returns each pixel's distance from the camera at a z-depth of 1, as [rows, columns]."""
        x = (np.asarray(columns) - self.cx) / self.fx
        y = (np.asarray(rows) - self.cy) / self.fy
        return np.asarray(np.sqrt(1 + x**2 + y[:, None] ** 2))

    def resized(self, size: Size) -> "Camera":
        """Returns the camera with the same field of view at another resolution."""
        if size == self.size:
            return self
        scale_x, scale_y = size.width / self.size.width, size.height / self.size.height
        return Camera(
            self.fx * scale_x,
            self.fy * scale_y,
            (self.cx + 0.5) * scale_x - 0.5,
            (self.cy + 0.5) * scale_y - 0.5,
            size,
        )


def as_pose(matrix: ArrayLike) -> Pose:
    """Returns a 4x4 matrix as a ``Pose``."""
    return tuple(np.asarray(matrix, np.float64).reshape(16).tolist())


def pose_matrix(pose: Pose) -> Floats:
    """Returns a ``Pose`` as a 4x4 matrix."""
    return np.array(pose, np.float64).reshape(4, 4)


def ray_tables(cameras: Sequence[Camera], poses: Sequence[Pose]) -> tuple[Floats, Floats, Floats]:
    """Returns the tables ``(rows, columns, origins)`` that unproject depth to world points.

    Pixel (u, v) of view n, at depth z, lies at ``(rows[n, v] + columns[n, u]) * z + origins[n]``. All cameras
    must have the same size.
    """
    matrices = np.array(poses).reshape(-1, 1, 4, 4)
    width, height = cameras[0].size
    intrinsics = np.array([(camera.fx, camera.fy, camera.cx, camera.cy) for camera in cameras])
    fx, fy, cx, cy = intrinsics.T[..., None, None]
    x = (np.arange(width)[:, None] - cx) / fx
    y = (np.arange(height)[:, None] - cy) / fy
    return y * matrices[..., :3, 1] + matrices[..., :3, 2], x * matrices[..., :3, 0], matrices[:, 0, :3, 3]
