"""How files state poses, intrinsics and depth, and the way from there to our one convention."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dali_mm.geometry.camera import Floats, Size

Direction = Literal["camera_to_world", "world_to_camera"]
DepthKind = Literal["z", "ray"]

NAMED_AXES = {"opencv": "RDF", "opengl": "RUB", "ned": "FRD", "pytorch3d": "LUF"}
"""Where a camera's x, y and z point: Right or Left, Down or Up, Forward or Back."""

_POINTING = {
    "R": (1, 0, 0),
    "L": (-1, 0, 0),
    "D": (0, 1, 0),
    "U": (0, -1, 0),
    "F": (0, 0, 1),
    "B": (0, 0, -1),
}


def axes_matrix(axes: str) -> Floats:
    """4x4: from OpenCV's camera frame to the one that a name or three letters describe."""
    letters = NAMED_AXES.get(axes, axes)
    matrix = np.eye(4)
    matrix[:3, :3] = [_POINTING.get(letter, (0, 0, 0)) for letter in letters] if len(letters) == 3 else 0
    if not np.linalg.det(matrix):
        raise ValueError(
            f"must be {', '.join(NAMED_AXES)}, or three letters such as RUF for x right, y up, z forward; "
            f"not {axes!r}"
        )
    return matrix


@dataclass(frozen=True, slots=True)
class Convention:
    """But for the last, each field is the recipe key of the same name."""

    pose_direction: Direction = "camera_to_world"
    axes: str = "opencv"
    pose_scale: float = 1.0
    """A pose's units in a metre."""
    pixel_centre: float = 0.0
    """The coordinate of the first pixel's centre."""
    intrinsics_size: Size | None = None
    depth_scale: float = 1000.0
    depth_kind: DepthKind = "z"
    focal_signs: tuple[float, float] = (1.0, 1.0)
    """A negative focal length is a way to say that its axis points the other way."""

    def poses(self, stated: Floats) -> Floats:
        """[..., 4, 4] as the files state them, to camera-to-world with OpenCV's axes, in metres."""
        poses = np.array(stated, np.float64)
        if self.pose_direction == "world_to_camera":
            poses = np.asarray(np.linalg.inv(poses), np.float64)
        if (self.axes, self.focal_signs) != ("opencv", (1, 1)):
            poses = poses @ self._axes()
        if self.pose_scale != 1:
            poses[..., :3, 3] /= self.pose_scale
        return poses

    def stated(self, poses: Floats) -> Floats:
        """Undoes ``poses``."""
        stated = poses @ self._axes().T
        stated[..., :3, 3] *= self.pose_scale
        return np.asarray(
            np.linalg.inv(stated) if self.pose_direction == "world_to_camera" else stated, float
        )

    def _axes(self) -> Floats:
        return axes_matrix(self.axes) * (*self.focal_signs, 1, 1)
