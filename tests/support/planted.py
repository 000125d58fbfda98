"""Copies of scenes with a mistake planted in their files."""

import numpy as np

from dali_mm import Recipe
from dali_mm.geometry.camera import pose_matrix
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth import read_depth
from dali_mm.sources.open import open_sources, resolve
from tests.support.batches import once
from tests.support.layouts import FLIP_YZ, put

MENDS = {
    "inverted poses": lambda size: {"pose_direction": "world_to_camera"},
    "OpenGL axes": lambda size: {"axes": "opengl"},
    "depth unit": lambda size: {"depth_scale": 5000},
    "ray length": lambda size: {"depth_kind": "ray"},
    "intrinsics of another resolution": lambda size: {"intrinsics_size": (2 * size[0], 2 * size[1])},
}


def scene_of(path, source=None):
    return open_sources(resolve(Recipe.load(once("scenes", path, source))))["data"].sample(0).geometry


def plant(frames, folder, *faults, pose=lambda matrix: matrix):
    """Returns the source's keys. Depth is in millimetres unless that is the fault."""
    poses = []
    for index, frame in enumerate(frames):
        size, coding, k = frame.depth.size, frame.depth.coding, frame.depth_camera.matrix()
        depth = read_depth(frame.depth, ViewMap.whole(size, size)) / coding.scale
        depth[depth > coding.far] = 0
        if "ray length" in faults:
            v, u = np.indices(depth.shape)
            depth *= np.linalg.norm(np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(k).T, axis=-1)
        put(
            folder / f"depth/{index}.npy",
            np.round(depth * (5000 if "depth unit" in faults else 1000)).astype(np.int32),
        )
        (folder / "rgb").mkdir(exist_ok=True)
        (folder / f"rgb/{index}.png").symlink_to(frame.colour.blob.name)
        matrix = pose(pose_matrix(frame.pose)) @ (FLIP_YZ if "OpenGL axes" in faults else np.eye(4))
        poses.append((np.linalg.inv(matrix) if "inverted poses" in faults else matrix).ravel())
    if "intrinsics of another resolution" in faults:
        k = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]]) @ k
    put(folder / "poses.txt", poses)
    put(folder / "K.txt", k)
    return {
        "layout": {"colour": "rgb/*.png", "depth": "depth/*.npy", "poses": "poses.txt", "intrinsics": "K.txt"}
    }
