"""Fuses a scene's views into one point cloud, and draws or saves it together with the cameras."""

import os
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dali_mm.core.batch import Batch
from dali_mm.geometry.camera import Floats
from dali_mm.viz.panel import Group, Panel, Tile, limit_groups
from dali_mm.viz.pixels import View, label, scene_count, scenes_of

_SIZE = (640, 420)
_MAX_POINTS = 2_000_000
_CAMERA_COLOUR = (230, 30, 90)
_EDGES = ((0, 1), (0, 2), (0, 3), (0, 4), (1, 2), (2, 3), (3, 4), (4, 1))
_VERTEX = np.dtype([("position", "<f4", 3), ("colour", "u1", 3)])


def cloud(batch: Batch, most: int = 6) -> Panel:
    """Returns a panel that shows each scene's point cloud from behind its cameras and from above.

    At most ``most`` scenes are shown.
    """
    groups = []
    for sample, scene in islice(scenes_of(batch), most):
        points, colours = _fused(scene)
        cameras = _camera_frustums(scene, points)
        tilts = {"from behind the cameras": 30, "from above": 88}
        tiles = [
            Tile(name, _draw_cloud(points, colours, cameras, _viewing_axes(scene, tilt)))
            for name, tilt in tilts.items()
        ]
        groups.append(Group(label(sample), tiles))
    note = "Each wall should appear once, flat and at right angles to its neighbours. The cameras are red."
    return Panel("Fused point cloud", note, limit_groups(groups, most, scene_count(batch)))


def save_ply(batch: Batch, path: str | os.PathLike[str]) -> list[Path]:
    """Writes a PLY point cloud for each scene in the batch, and returns the paths of the files.

    The first scene goes to ``path``. Later scenes get ``-2``, ``-3`` and so on before the extension. The
    cameras are drawn as red points.
    """
    paths = []
    for number, (_, scene) in enumerate(scenes_of(batch), 1):
        points, colours = _fused(scene)
        ends = _camera_frustums(scene, points)[:, _EDGES].reshape(-1, 2, 3)
        lines = np.linspace(ends[:, 0], ends[:, 1], 24).reshape(-1, 3)
        vertices = np.empty(len(points) + len(lines), _VERTEX)
        vertices["position"] = np.vstack([points, lines])
        vertices["colour"] = _CAMERA_COLOUR
        vertices["colour"][: len(points)] = colours
        properties = [
            *(f"float {axis}" for axis in "xyz"),
            *(f"uchar {name}" for name in ("red", "green", "blue")),
        ]
        header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
        header += [*(f"property {declaration}" for declaration in properties), "end_header\n"]
        paths.append(Path(path) if number == 1 else Path(path).with_stem(f"{Path(path).stem}-{number}"))
        paths[-1].write_bytes("\n".join(header).encode() + vertices.tobytes())
    return paths


def _fused(scene: list[View]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the valid points of all views and their colours, subsampled if there are too many."""
    stride = max(1, int(np.ceil(np.sqrt(sum(view.mask.sum() for view in scene) / _MAX_POINTS))))
    subsample = np.s_[::stride, ::stride]
    points = np.vstack([view.points[subsample][view.mask[subsample]] for view in scene])
    return points, np.vstack([view.colour[subsample][view.mask[subsample]] for view in scene])


def _camera_frustums(scene: list[View], points: NDArray[Any]) -> Floats:
    """Returns [views, 5, 3]: each camera's centre and its image's four corners, in world coordinates."""
    centres = np.array([view.pose[:3, 3] for view in scene])
    frustum_depth = 0.08 * (
        np.median(np.linalg.norm((points if len(points) else centres) - centres[0], axis=1)) or 1
    )
    height, width = scene[0].depth.shape
    corners = np.array([(0, 0, 0), (0, 0, 1), (width, 0, 1), (width, height, 1), (0, height, 1)])
    return np.array(
        [
            frustum_depth * corners @ (view.pose[:3, :3] @ np.linalg.inv(view.intrinsics)).T
            + view.pose[:3, 3]
            for view in scene
        ]
    )


def _viewing_axes(scene: list[View], tilt: float) -> Floats:
    """Returns the right, down and forward axes, as rows, of a viewer who looks down by ``tilt`` degrees."""
    rotations = np.array([view.pose[:3, :3] for view in scene])
    # Cameras are mostly held level, so "down" is perpendicular to their x axes and close to their y axes.
    mean_down = rotations[:, :, 1].mean(axis=0)
    down = np.linalg.solve(rotations[:, :, 0].T @ rotations[:, :, 0] + 0.02 * np.eye(3), mean_down)
    down = down / np.linalg.norm(down) if np.linalg.norm(down) > 1e-6 else rotations[0, :, 1]
    right = rotations[0, :, 0] - down * (down @ rotations[0, :, 0])
    right /= np.linalg.norm(right) or 1
    ahead = np.cross(right, down) * np.sign(np.linalg.det(rotations[0]))
    sine, cosine = np.sin(np.radians(tilt)), np.cos(np.radians(tilt))
    return np.array([right, cosine * down - sine * ahead, cosine * ahead + sine * down])


def _draw_cloud(points: NDArray[Any], colours: NDArray[Any], cameras: Floats, axes: Floats) -> Image.Image:
    """Returns an orthographic projection of the points and the cameras along ``axes``.

    The image is enlarged before the cameras are drawn and reduced afterwards, which smooths their lines.
    """
    points, cameras, size = points @ axes.T, cameras @ axes.T, np.array(_SIZE)
    cloud_bounds = [np.percentile(points[::16], (0.1, 99.9), axis=0)] if len(points) else []
    visible = np.vstack([cameras.reshape(-1, 3), *cloud_bounds])[:, :2]
    low, high = visible.min(axis=0), visible.max(axis=0)
    scale, middle = 0.94 * np.min(size / np.maximum(high - low, 1e-9)), (low + high) / 2
    pixels = np.rint((points[:, :2] - middle) * scale + size / 2)
    inside = ((pixels >= 0) & (pixels < size - 1)).all(axis=1)
    offsets, distances = (pixels[inside] @ (1, size[0])).astype(np.intp), points[inside, 2]
    nearest, canvas = np.full(size.prod(), np.inf), np.full((size.prod(), 3), 244, np.uint8)
    for dot_offsets in (offsets, offsets + 1, offsets + size[0], offsets + size[0] + 1):
        np.minimum.at(nearest, dot_offsets, distances)
        is_nearest = distances <= nearest[dot_offsets]
        canvas[dot_offsets[is_nearest]] = colours[inside][is_nearest]
    image = Image.fromarray(canvas.reshape(*size[::-1], 3)).resize((2 * _SIZE[0], 2 * _SIZE[1]))
    for ends in ((cameras[..., :2] - middle) * scale + size / 2)[:, _EDGES].reshape(-1, 4):
        ImageDraw.Draw(image).line((2 * ends).tolist(), _CAMERA_COLOUR, 3)
    return image.reduce(2)
