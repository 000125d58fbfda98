"""A scene's views fused into one cloud of points, with their cameras."""

import os
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dali_mm.core.batch import Batch
from dali_mm.geometry.camera import Floats
from dali_mm.viz.panel import Group, Panel, Tile, first
from dali_mm.viz.pixels import View, label, scene_count, scenes_of

_SIZE = (640, 420)
_MOST_POINTS = 2_000_000
_CAMERA_COLOUR = (230, 30, 90)
_EDGES = ((0, 1), (0, 2), (0, 3), (0, 4), (1, 2), (2, 3), (3, 4), (4, 1))
_VERTEX = np.dtype([("position", "<f4", 3), ("colour", "u1", 3)])


def cloud(batch: Batch, most: int = 6) -> Panel:
    """Each scene from behind its cameras, and from above."""
    groups = []
    for sample, scene in islice(scenes_of(batch), most):
        points, colours = _fused(scene)
        cameras, angles = _cameras(scene, points), {"from behind the cameras": 30, "from above": 88}
        tiles = [
            Tile(name, _picture(points, colours, cameras, _looking(scene, tilt)))
            for name, tilt in angles.items()
        ]
        groups.append(Group(label(sample), tiles))
    note = "Walls should be single, flat and square to one another. The cameras are red."
    return Panel("Fused point cloud", note, first(groups, most, scene_count(batch)))


def save_ply(batch: Batch, path: str | os.PathLike[str]) -> list[Path]:
    """Writes a file for each scene, in which cameras are red points. Later scenes get ``-2`` and so on."""
    paths = []
    for number, (_, scene) in enumerate(scenes_of(batch), 1):
        points, colours = _fused(scene)
        ends = _cameras(scene, points)[:, _EDGES].reshape(-1, 2, 3)
        lines = np.linspace(ends[:, 0], ends[:, 1], 24).reshape(-1, 3)
        vertices = np.empty(len(points) + len(lines), _VERTEX)
        vertices["position"], vertices["colour"] = np.vstack([points, lines]), _CAMERA_COLOUR
        vertices["colour"][: len(points)] = colours
        properties = [
            *(f"float {axis}" for axis in "xyz"),
            *(f"uchar {name}" for name in ("red", "green", "blue")),
        ]
        header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
        header += [*(f"property {one}" for one in properties), "end_header\n"]
        paths.append(Path(path) if number == 1 else Path(path).with_stem(f"{Path(path).stem}-{number}"))
        paths[-1].write_bytes("\n".join(header).encode() + vertices.tobytes())
    return paths


def _fused(scene: list[View]) -> tuple[NDArray[Any], NDArray[Any]]:
    stride = max(1, int(np.ceil(np.sqrt(sum(view.mask.sum() for view in scene) / _MOST_POINTS))))
    some = np.s_[::stride, ::stride]
    points = np.vstack([view.points[some][view.mask[some]] for view in scene])
    return points, np.vstack([view.colour[some][view.mask[some]] for view in scene])


def _cameras(scene: list[View], points: NDArray[Any]) -> Floats:
    """[views, 5, 3]: each one's centre and the corners of its image."""
    centres = np.array([view.pose[:3, 3] for view in scene])
    reach = 0.08 * (np.median(np.linalg.norm((points if len(points) else centres) - centres[0], axis=1)) or 1)
    height, width = scene[0].depth.shape
    corners = np.array([(0, 0, 0), (0, 0, 1), (width, 0, 1), (width, height, 1), (0, height, 1)])
    return np.array(
        [reach * corners @ (v.pose[:3, :3] @ np.linalg.inv(v.k)).T + v.pose[:3, 3] for v in scene]
    )


def _looking(scene: list[View], tilt: float) -> Floats:
    """Rows that point right, down and ahead, for an eye that looks down by ``tilt`` degrees."""
    rotations = np.array([view.pose[:3, :3] for view in scene])
    # Cameras are mostly held level, so down is square to all their x axes, and near their y axes.
    mean_down = rotations[:, :, 1].mean(axis=0)
    down = np.linalg.solve(rotations[:, :, 0].T @ rotations[:, :, 0] + 0.02 * np.eye(3), mean_down)
    down = down / np.linalg.norm(down) if np.linalg.norm(down) > 1e-6 else rotations[0, :, 1]
    right = rotations[0, :, 0] - down * (down @ rotations[0, :, 0])
    right /= np.linalg.norm(right) or 1
    ahead = np.cross(right, down) * np.sign(np.linalg.det(rotations[0]))
    sine, cosine = np.sin(np.radians(tilt)), np.cos(np.radians(tilt))
    return np.array([right, cosine * down - sine * ahead, cosine * ahead + sine * down])


def _picture(points: NDArray[Any], colours: NDArray[Any], cameras: Floats, axes: Floats) -> Image.Image:
    """Without perspective. Enlarged before the cameras are drawn and then reduced, which smooths them."""
    points, cameras, size = points @ axes.T, cameras @ axes.T, np.array(_SIZE)
    bulk = [np.percentile(points[::16], (0.1, 99.9), axis=0)] if len(points) else []
    kept = np.vstack([cameras.reshape(-1, 3), *bulk])[:, :2]
    low, high = kept.min(axis=0), kept.max(axis=0)
    scale, middle = 0.94 * np.min(size / np.maximum(high - low, 1e-9)), (low + high) / 2
    pixels = np.rint((points[:, :2] - middle) * scale + size / 2)
    inside = ((pixels >= 0) & (pixels < size - 1)).all(axis=1)
    at, distances = (pixels[inside] @ (1, size[0])).astype(np.intp), points[inside, 2]
    nearest, canvas = np.full(size.prod(), np.inf), np.full((size.prod(), 3), 244, np.uint8)
    for dot in (at, at + 1, at + size[0], at + size[0] + 1):
        np.minimum.at(nearest, dot, distances)
        is_nearest = distances <= nearest[dot]
        canvas[dot[is_nearest]] = colours[inside][is_nearest]
    image = Image.fromarray(canvas.reshape(*size[::-1], 3)).resize((2 * _SIZE[0], 2 * _SIZE[1]))
    for ends in ((cameras[..., :2] - middle) * scale + size / 2)[:, _EDGES].reshape(-1, 4):
        ImageDraw.Draw(image).line((2 * ends).tolist(), _CAMERA_COLOUR, 3)
    return image.reduce(2)
