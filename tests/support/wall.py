"""A scene that shows a tilted, patterned wall through a lens, with a raster of each kind.

OpenCV gives each pixel's ray. The ``wall`` layout reads ``wall.json``, so that one scene can have a lens,
turns and rasters together.
"""

import json

import cv2
import numpy as np
from PIL import Image

from dali_mm.core.depth import DepthCoding
from dali_mm.core.scene import Covisibility, SceneFacts
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.lens import Lens
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, RasterFile, build_listing
from tests.support.files import intrinsics, pose

SIZE = Size(160, 120)
K = intrinsics(SIZE, 0.6, (3, -2))
NORMAL = np.array([0.36, -0.48, -2.4]) / np.linalg.norm([0.36, -0.48, -2.4])
"""The wall's normal in the frame of the stored camera, which is 2 metres from the wall."""
SKY_MILLIMETRES = 60_000
LENSES = {
    "barrel": (False, {"k1": -0.25, "k2": 0.06, "p1": 0.004, "p2": -0.003}),
    "pincushion": (False, {"k1": 0.2, "k2": 0.0, "p1": -0.005, "p2": 0.002}),
    "fisheye": (True, {"k1": -0.03, "k2": 0.01, "k3": -0.004, "k4": 0.001}),
    "none": (False, {"k1": 0.0, "k2": 0.0, "p1": 0.0, "p2": 0.0}),
}
RASTERS = ["sky_mask", "odd_mask", "labels", "normals"]


def pattern(rays):
    """The colour [..., 3] that is seen along rays [..., 3]. One pixel changes it by up to 7 levels."""
    x, y = rays[..., 0] / rays[..., 2], rays[..., 1] / rays[..., 2]
    return 128 + 100 * np.sin(np.stack([7 * x, 7 * y, 4 * (x + y)], -1))


def rays_of_pixels(lens):
    is_fisheye, terms = LENSES[lens]
    pixels, terms = np.indices(SIZE[::-1])[::-1].reshape(2, -1).T[:, None] * 1.0, np.array([*terms.values()])
    if is_fisheye:
        rays = cv2.fisheye.undistortPoints(pixels, K, terms)
    else:
        undistort = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # OpenCV 5 merged the two.
        rays = undistort(pixels, K, terms, R=None, P=None, criteria=(cv2.TERM_CRITERIA_COUNT, 40, 0))
    return np.dstack([rays.reshape(*SIZE[::-1], 2), np.ones(SIZE[::-1])])


def write_wall(folder, lens="none", turns=(0, 0, 0), *, is_ray=False, suffix="png"):
    """The labels repeat the depth in millimetres, and ``odd_mask`` says whether that number is odd."""
    folder.mkdir(parents=True)
    rays = rays_of_pixels(lens)
    depth = -2000 / (rays @ NORMAL) * (np.linalg.norm(rays, axis=-1) if is_ray else 1)
    depth = np.where(rays[..., 1] < -0.3, SKY_MILLIMETRES, depth.round()).astype(np.uint16)
    Image.fromarray(pattern(rays).round().astype(np.uint8)).save(folder / f"colour.{suffix}")
    Image.fromarray(depth).save(folder / "depth.png")
    Image.fromarray(depth % 2 == 1).save(folder / "odd.png")
    np.save(folder / "labels.npy", depth.astype(np.int64))
    normals = np.broadcast_to((NORMAL + 1) / 2 * 65535, rays.shape).round().astype(np.uint16)
    cv2.imwrite(str(folder / "normals.png"), normals[..., ::-1])
    (folder / "wall.json").write_text(
        json.dumps({"lens": lens, "turns": turns, "colour": f"colour.{suffix}"})
    )
    return folder


def _list_frames(folder):
    settings = json.loads((folder.path / "wall.json").read_text())
    is_fisheye, terms = LENSES[settings["lens"]]
    lens, camera = (
        Lens.from_terms(terms, "", "fisheye" if is_fisheye else "pinhole"),
        Camera.from_matrix(K, SIZE),
    )
    rasters = (
        RasterFile("odd", "odd.png", "mask"),
        RasterFile("labels", "labels.npy", "labels"),
        RasterFile("normals", "normals.png", "normals"),
    )
    entries = [
        Entry(settings["colour"], "depth.png", pose(number), camera, rasters=rasters, turn=turn, lens=lens)
        for number, turn in enumerate(settings["turns"])
    ]
    return build_listing(enumerate(entries), lambda entry: entry)


def _covisibility(folder, listing):
    """Only neighbouring frames see each other."""
    frames = np.arange(len(listing.numbers))
    return Covisibility(np.array([1, 0.5, 0])[abs(frames - frames[:, None]).clip(max=2)], frames)


LAYOUT = Layout(
    dataset="wall",
    fits=lambda folder: (folder.path / "wall.json").exists(),
    list_frames=_list_frames,
    coding=DepthCoding(sky=SKY_MILLIMETRES / 1000),
    facts=SceneFacts(is_metric=True, is_synthetic=True, is_ordered=False),
    covisibility=_covisibility,
)


def wall_recipe(path, source=None, **settings):
    return {
        "epochs": 2,
        "format": "views",
        "colour": None,
        "views": {"size": 84, "count": 3, "aspect": 0.7},
        "outputs": {"rasters": RASTERS},
        "sources": [{"name": "data", "kind": "scenes", "path": path, **(source or {})}],
    } | settings


def views_of(batches):
    """Yields each view's arrays by name. ``to_stored`` rotates its camera frame into the stored camera's."""
    for batch in batches:
        for index in np.ndindex(batch["ids"].shape):
            view = {
                key: value[index].numpy() for key, value in batch.items() if getattr(value, "ndim", 0) >= 2
            }
            view["to_stored"] = pose(int(view["ids"]))[:3, :3].T @ view["extrinsics"][:, :3].T
            pixels = np.dstack([*np.indices(view["depths"].shape)[::-1], np.ones(view["depths"].shape)])
            view["stored_rays"] = pixels @ np.linalg.inv(view["intrinsics"]).T @ view["to_stored"].T
            yield view
