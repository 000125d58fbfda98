"""The baseline: a PyTorch ``DataLoader`` that does to each frame what G2VLM's loader does.

Per frame: (1) decode the JPEG with Pillow, (2) Lanczos-resize it to the depth's size, (3) decode the PNG,
(4) parse the pose and the intrinsics, (5) crop and resize as Pi3 does, (6) unproject in NumPy, (7) convert,
check and mask depth, (8) make a normalised copy and (9) cut it into patches to count them. Per pack:
(10) stack and cast, (11) jitter with torchvision on floats, (12) normalise.

It departs from the original only in its own favour: it draws only view counts that fit, and closes a pack
before decoding a scene that would overflow it, so every frame that it decodes is counted.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import transforms

PATCH = 14
TASK_TOKENS = 25
FAR = 80.0

NORMALISE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
JITTER = transforms.Compose(
    [
        transforms.RandomApply([transforms.ColorJitter(0.5, 0.5, 0.5, 0.1)], p=0.9),
        transforms.RandomGrayscale(p=0.05),
    ]
)


@dataclass(frozen=True)
class FrameFiles:
    colour: str
    depth: str
    pose: str
    intrinsics: str | np.ndarray
    """A file, or the matrix itself for a scene that has none."""


def frame_files(frame) -> FrameFiles:
    """The files behind one of dali-mm's frames, so that both loaders read the same ones."""
    depth = Path(frame.depth.blob.name)
    folder, stem = depth.parent, depth.name.split(".")[0]
    poses = (folder.parent / "pose" / f"{stem}.txt", folder / f"{stem}.txt", folder / f"{stem}.pose.txt")
    cameras = (
        folder.parent / "intrinsic" / "intrinsic_depth.txt",
        folder / "depth_intrinsic.txt",
        folder / "camera-intrinsics.txt",
        folder.parent / "camera-intrinsics.txt",
    )
    camera = next((str(path) for path in cameras if path.exists()), frame.camera.matrix())
    return FrameFiles(frame.colour.blob.name, str(depth), str(next(p for p in poses if p.exists())), camera)


def crop(image, depth, k, origin, size):
    (left, top), (width, height) = map(int, origin), map(int, size)
    k = k.copy()
    k[:2, 2] -= (left, top)
    return (
        image.crop((left, top, left + width, top + height)),
        depth[top : top + height, left : left + width],
        k,
    )


def crop_and_resize(image, depth, k, target, zoom, extra):
    size, centre = np.array(image.size), np.round(k[:2, 2])
    half = np.minimum(centre, size - centre)
    image, depth, k = crop(image, depth, k, centre - half, 2 * half)
    kept = np.floor(2 * half * zoom)
    image, depth, k = crop(image, depth, k, (2 * half - kept) // 2, kept)
    scale = max((np.array(target) + extra) / kept) + 1e-8
    resized = np.floor(kept * scale).astype(int)
    image = image.resize(tuple(resized), Image.Resampling.LANCZOS if scale < 1 else Image.Resampling.BICUBIC)
    depth = cv2.resize(depth, tuple(resized), interpolation=cv2.INTER_NEAREST)
    k[:2, 2] = (k[:2, 2] + 0.5) * scale - (kept * scale - resized) / 2 - 0.5
    k[[0, 1], [0, 1]] *= scale
    return crop(image, depth, k, np.round((resized - target) / 2), target)


def unproject(depth, k, pose):
    u, v = np.meshgrid(np.arange(depth.shape[1]), np.arange(depth.shape[0]))
    x, y = (u - k[0, 2]) * depth / k[0, 0], (v - k[1, 2]) * depth / k[1, 1]
    in_camera = np.stack((x, y, depth), axis=-1).astype(np.float32)
    return np.einsum("ik,vuk->vui", pose[:3, :3], in_camera) + pose[:3, 3]


def load_view(files: FrameFiles, target: tuple[int, int], zoom: float, extra: int) -> dict:
    image = Image.open(files.colour).convert("RGB")
    stored = Image.open(files.depth)
    image = image.resize(stored.size, Image.Resampling.LANCZOS)
    depth = np.array(stored) / 1000.0
    pose = np.loadtxt(files.pose).astype(np.float32)
    k = np.loadtxt(files.intrinsics) if isinstance(files.intrinsics, str) else files.intrinsics
    image, depth, k = crop_and_resize(image, depth, k[:3, :3].astype(np.float32), target, zoom, extra)
    if not (np.isfinite(pose).all() and np.isfinite(depth).all()):
        raise ValueError(f"{files.pose}: not finite")
    points = unproject(depth, k, pose)
    mask = (depth > 0) & (depth < FAR) & np.isfinite(points).all(axis=-1)
    depth = depth.copy()
    depth[~mask] = 0
    patches = (
        NORMALISE(transforms.functional.to_tensor(image)).unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH)
    )
    tokens = len(patches.permute(1, 2, 3, 4, 0).reshape(-1, 3 * PATCH**2))
    arrays = {"image": np.array(image), "depth": depth, "points": points, "mask": mask, "pose": pose, "k": k}
    return arrays | {"tokens": tokens}


def jitter_each(images):
    return torch.stack([JITTER(image) for image in images])


def collate(views: list[dict], jitter: Callable) -> dict:
    def stack(key, dtype):
        return torch.from_numpy(np.stack([view[key] for view in views]).astype(dtype))

    indexes = []
    for number, view in enumerate(views):
        indexes.extend(range(len(indexes) + 2 * number + 1, len(indexes) + 2 * number + 1 + view["tokens"]))
    images = stack("image", np.float32).permute(0, 3, 1, 2).contiguous() / 255
    images = jitter(images)
    return {
        "packed_dino_image_tensor_list": NORMALISE(images),
        "packed_depths": stack("depth", np.float32),
        "packed_world_points": stack("points", np.float32),
        "packed_point_masks": stack("mask", bool),
        "packed_extrinsics": stack("pose", np.float32),
        "packed_intrinsics": stack("k", np.float32),
        "packed_dino_token_indexes": torch.tensor(indexes),
    }


def draw_shape(recipe: dict, rng: random.Random) -> tuple[tuple[int, int], int, int]:
    """The views' size, the views of a scene, and the scenes of a pack."""
    views, budget = recipe["views"], recipe["packing"]["max_tokens"]
    width, (fewest, most) = views["size"], views["count"]
    height = PATCH * (math.floor(width * round(rng.uniform(*views["aspect"]), 2)) // PATCH)
    view_tokens = width * height // PATCH**2 + 2
    count = rng.randint(fewest, min(most, (budget - TASK_TOKENS) // view_tokens))
    return (width, height), count, budget // (TASK_TOKENS + count * view_tokens)


def draw_views(scenes: list[list], count: int, repeats: int, rng: random.Random) -> Iterator:
    for frames in rng.choices(scenes, k=repeats):
        first = rng.randrange(max(1, len(frames) - 60 * count))
        yield from rng.choices(frames[first : first + 60 * count + 1], k=count)


def draw_crop(rng: random.Random) -> tuple[float, int]:
    return 0.9 + 0.1 * rng.betavariate(0.5, 0.5), rng.randrange(16)


class Packs(torch.utils.data.IterableDataset):
    def __init__(self, scenes: list[list[FrameFiles]], recipe: dict):
        self.scenes, self.recipe = scenes, recipe

    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        cv2.setNumThreads(1)
        torch.manual_seed(worker)
        rng = random.Random(worker)
        while True:
            size, count, repeats = draw_shape(self.recipe, rng)
            chosen = draw_views(self.scenes, count, repeats, rng)
            views = [load_view(files, size, *draw_crop(rng)) for files in chosen]
            yield collate(views, JITTER if rng.random() < 0.7 else jitter_each) | {"worker": worker}
