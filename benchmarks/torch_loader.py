"""The best ``DataLoader`` that we know how to write for scenes, with OpenCV and no compiler.

Poses are parsed once, a view is one crop and one resize, jitter works on bytes, and a batch is built in
shared memory, so that it is not copied on its way out of the worker.
"""

import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from g2vlm_loader import FAR, PATCH, draw_crop, draw_shape, draw_views

MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
GREY = np.array([0.2989, 0.587, 0.114], np.float32)
LEVELS = np.arange(256, dtype=np.float32)
NORMALISED = (LEVELS / 255 - MEAN[:, None]) / STD[:, None]


class Posed(NamedTuple):
    colour: str
    depth: str
    pose: np.ndarray
    k: np.ndarray


def posed(frame) -> Posed:
    pose = np.reshape(frame.pose, (4, 4)).astype(np.float32)
    return Posed(frame.colour.blob.name, frame.depth.blob.name, pose, frame.camera.matrix())


def draw_jitter(rng: random.Random) -> list[tuple[str, float]]:
    steps = [(name, rng.uniform(0.5, 1.5)) for name in ("brightness", "contrast", "saturation")]
    steps = rng.sample([*steps, ("hue", rng.uniform(-0.1, 0.1))], 4) if rng.random() < 0.9 else []
    return steps + [("saturation", 0.0)] * (rng.random() < 0.05)


def jittered(image: np.ndarray, steps: Sequence[tuple[str, float]]) -> np.ndarray:
    for name, value in steps:
        if name == "hue":
            table = np.repeat(np.arange(256, dtype=np.uint8)[:, None, None], 3, axis=2)
            table[..., 0] += np.uint8(round(value * 256) % 256)
            hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL), table)
            image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)
        elif name == "saturation":
            image = cv2.transform(image, value * np.eye(3, dtype=np.float32) + (1 - value) * GREY)
        else:
            offset = (1 - value) * float(GREY @ cv2.mean(image)[:3]) if name == "contrast" else 0
            image = cv2.addWeighted(image, value, image, 0, offset)
    return image


def shared(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)


def read_file(path: str) -> bytes:
    return Path(path).read_bytes()


def make_pack(
    views: Sequence[tuple], size: tuple[int, int], read: Callable[[str], bytes] = read_file
) -> dict:
    """Each view is its frame, its crop's zoom and margin, and its jitter."""
    (width, height), count = size, len(views)
    pack = {
        "packed_dino_image_tensor_list": shared((count, 3, height, width)),
        "packed_depths": shared((count, height, width)),
        "packed_world_points": shared((count, height, width, 3)),
        "packed_point_masks": shared((count, height, width), torch.bool),
    }
    images, depths, points, masks = (tensor.numpy() for tensor in pack.values())
    u, v, cameras = *np.meshgrid(np.arange(width, dtype="f"), np.arange(height, dtype="f")), []
    for index, (frame, zoom, extra, steps) in enumerate(views):
        colour = cv2.imdecode(np.frombuffer(read(frame.colour), np.uint8), cv2.IMREAD_COLOR_RGB)
        stored = cv2.imdecode(np.frombuffer(read(frame.depth), np.uint8), cv2.IMREAD_UNCHANGED)
        sides, centre, k = np.array(stored.shape[::-1]), frame.k[:2, 2].round(), frame.k.copy()
        kept = size / np.max((np.array(size) + extra) / (2 * zoom * np.minimum(centre, sides - centre)))
        box = np.round([centre - kept / 2, centre + kept / 2]).astype(int)
        scale = size / (box[1] - box[0])
        k[:2, 2], k[[0, 1], [0, 1]] = (k[:2, 2] - box[0] + 0.5) * scale - 0.5, k.diagonal()[:2] * scale
        cameras.append(k)

        (left, top), (right, bottom) = np.round(box * colour.shape[1::-1] / sides).astype(int)
        how = cv2.INTER_AREA if right - left > width else cv2.INTER_CUBIC
        image = jittered(cv2.resize(colour[top:bottom, left:right], size, interpolation=how), steps)
        for channel, plane in enumerate(cv2.split(image)):
            cv2.LUT(plane, NORMALISED[channel], dst=images[index, channel])

        (left, top), (right, bottom) = box
        stored = cv2.resize(stored[top:bottom, left:right], size, interpolation=cv2.INTER_NEAREST_EXACT)
        z = np.multiply(stored, np.float32(1e-3), out=depths[index])
        to_world = np.c_[frame.pose[:3, :3] @ np.linalg.inv(k), frame.pose[:3, 3]]
        cv2.transform(cv2.merge([u * z, v * z, z]), to_world, dst=points[index])
        z *= np.logical_and(z > 0, z < FAR, out=masks[index])
    tokens = width * height // PATCH**2
    return pack | {
        "packed_extrinsics": torch.from_numpy(np.stack([view[0].pose for view in views])),
        "packed_intrinsics": torch.tensor(np.stack(cameras), dtype=torch.float32),
        "packed_dino_token_indexes": (
            torch.arange(count)[:, None] * (tokens + 2) + torch.arange(tokens)
        ).ravel(),
    }


def draw_pack(scenes: Sequence[Sequence[Posed]], recipe: dict, rng: random.Random, read=read_file) -> dict:
    size, count, repeats = draw_shape(recipe, rng)
    common = draw_jitter(rng) if rng.random() < 0.7 else None
    views = [
        (frame, *draw_crop(rng), draw_jitter(rng) if common is None else common)
        for frame in draw_views(scenes, count, repeats, rng)
    ]
    return make_pack(views, size, read) | {"worker": torch.utils.data.get_worker_info().id}


class Packs(torch.utils.data.IterableDataset):
    def __init__(self, scenes: list[list[Posed]], recipe: dict):
        self.scenes, self.recipe = scenes, recipe

    def __iter__(self):
        cv2.setNumThreads(1)
        rng = random.Random(torch.utils.data.get_worker_info().id)
        while True:
            yield draw_pack(self.scenes, self.recipe, rng)


def data_loader(scenes: list[list[Posed]], recipe: dict, workers: int) -> torch.utils.data.DataLoader:
    return torch.utils.data.DataLoader(
        Packs(scenes, recipe), batch_size=None, num_workers=workers, persistent_workers=True, in_order=False
    )
