"""Textured rooms with boxes in them, and a ray caster that gives their colour and exact depth."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from dali_mm.geometry.camera import Camera, Floats
from dali_mm.util.compiled import kernel

BOX_COLOURS = {
    "red": (0.85, 0.25, 0.2),
    "green": (0.3, 0.7, 0.35),
    "blue": (0.25, 0.4, 0.85),
    "yellow": (0.9, 0.8, 0.25),
    "violet": (0.6, 0.35, 0.75),
}

_TEXTURE_SIDE = 1024
_TEXELS_PER_METRE = 350.0


@dataclass(frozen=True, slots=True, eq=False)
class Room:
    """A room with boxes standing in it. Lengths are in metres, and the z axis points up.

    ``boxes`` [N, 2, 3] holds the lowest and highest corner of each box. The first box is the room itself.
    """

    boxes: Floats
    tints: Floats
    """The colour of each box's faces that are perpendicular to each axis, as [N, 3 axes, RGB]."""
    texture: NDArray[np.float32]
    box_colours: tuple[str, ...]

    @classmethod
    def draw(cls, random: np.random.Generator) -> Self:
        """Returns a random room with three to five coloured boxes."""
        room_half_size = random.uniform(2.6, 3.4, 2)
        names = tuple(random.permutation(list(BOX_COLOURS))[: random.integers(3, 6)].tolist())
        boxes = [[[*-room_half_size, 0], [*room_half_size, 2.8]]]
        tints = [[random.uniform(0.7, 0.95, 3), random.uniform(0.7, 0.95, 3), (0.75, 0.6, 0.45)]]
        for index, name in enumerate(names):
            angle = 2 * np.pi * (index + random.uniform(-0.15, 0.15)) / len(names)
            centre = random.uniform(0.7, 1.0) * np.array([np.cos(angle), np.sin(angle)])
            box_half_size = random.uniform(0.16, 0.28, 2)
            boxes.append([[*centre - box_half_size, 0], [*centre + box_half_size, random.uniform(0.4, 1.1)]])
            tints.append([np.multiply(BOX_COLOURS[name], shade) for shade in (0.75, 0.9, 1.1)])
        return cls(np.array(boxes, np.float64), np.array(tints, np.float64), _texture(random), names)

    def cast(self, camera: Camera, pose: Floats) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Returns the colour [H, W, 3] and the z-depth in metres [H, W] as seen from ``pose``."""
        colour = np.empty((camera.size.height, camera.size.width, 3), np.uint8)
        depth = np.empty(colour.shape[:2], np.float32)
        to_rays = pose[:3, :3] @ np.linalg.inv(camera.matrix())
        _cast(to_rays, pose[:3, 3].copy(), self.boxes, self.tints, self.texture, colour, depth)
        return colour, depth


def walk(frames: int, random: np.random.Generator) -> Floats:
    """Returns the camera-to-world poses [frames, 4, 4] of a handheld camera that circles the boxes."""
    poses = np.tile(np.eye(4), (frames, 1, 1))
    for pose, angle in zip(poses, random.uniform(0, 2 * np.pi) + np.linspace(0, 2.5, frames), strict=True):
        eye = np.array([2.3 * np.cos(angle), 2.3 * np.sin(angle), 1.5 + 0.15 * np.sin(3 * angle)])
        forward = random.normal((0, 0, 0.65), 0.06) - eye
        forward /= np.linalg.norm(forward)
        right = np.cross(forward, (0, 0, 1))
        right /= np.linalg.norm(right)
        pose[:3] = np.stack([right, np.cross(forward, right), forward, eye], axis=1)
    return poses


def _texture(random: np.random.Generator) -> NDArray[np.float32]:
    """Returns a random texture with detail at every scale, as a photograph has.

    A smooth image would be too cheap to decode for a realistic test.
    """
    side = _TEXTURE_SIDE
    texture = np.full((side, side, 3), 0.8, np.float32)
    for cells in (8, 16, 32, 64, 128, 256, 512):
        noise = random.normal(0, 0.04, (cells, cells, 1)) + random.normal(0, 0.012, (cells, cells, 3))
        texture += cv2.resize(noise.astype(np.float32), (side, side), interpolation=cv2.INTER_CUBIC)
    seams = np.arange(side) % 256 < 4
    texture[seams] *= 0.55
    texture[:, seams] *= 0.55
    return texture


@kernel
def _cast(
    to_rays: Floats,
    eye: Floats,
    boxes: Floats,
    tints: Floats,
    texture: NDArray[np.float32],
    colour: NDArray[np.uint8],
    depth: NDArray[np.float32],
) -> None:
    """Fills ``colour`` and ``depth`` by intersecting each pixel's ray with every box (the slab method)."""
    ray, inverse_ray = np.empty(3), np.empty(3)
    for v in range(depth.shape[0]):
        for u in range(depth.shape[1]):
            for axis in range(3):  # A ray's z is 1 in the camera's frame, so its parameter is the depth.
                ray[axis] = to_rays[axis, 0] * u + to_rays[axis, 1] * v + to_rays[axis, 2]
                inverse_ray[axis] = 1 / ray[axis]
            z, hit_box, face = np.inf, 0, 0
            for box in range(len(boxes)):
                enter, leave, enter_face, leave_face = -np.inf, np.inf, 0, 0
                for axis in range(3):
                    to_low = (boxes[box, 0, axis] - eye[axis]) * inverse_ray[axis]
                    to_high = (boxes[box, 1, axis] - eye[axis]) * inverse_ray[axis]
                    if min(to_low, to_high) > enter:
                        enter, enter_face = min(to_low, to_high), axis
                    if max(to_low, to_high) < leave:
                        leave, leave_face = max(to_low, to_high), axis
                if box == 0:
                    z, face = leave, leave_face
                elif 0 < enter < min(leave, z):
                    z, hit_box, face = enter, box, enter_face
            depth[v, u] = z
            across, along = (face + 1) % 3, (face + 2) % 3
            row = int((eye[across] + z * ray[across] + 8) * _TEXELS_PER_METRE) & (_TEXTURE_SIDE - 1)
            column = int((eye[along] + z * ray[along] + 8) * _TEXELS_PER_METRE) & (_TEXTURE_SIDE - 1)
            for channel in range(3):
                value = 255 * tints[hit_box, face, channel] * texture[row, column, channel]
                colour[v, u, channel] = min(max(value, 0.0), 255.0)
