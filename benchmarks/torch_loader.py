"""The best ``DataLoader`` that we know how to write for scenes, with OpenCV and no compiler.

Poses are parsed once, a JPEG is decoded at a reduced scale, a view is one crop and one resize, and jitter
works on bytes. A batch is built in shared memory, with colour as bytes and without points.
"""

import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torchvision.transforms.v2 import functional

from benchmarks.decoders import decoded
from benchmarks.g2vlm_loader import FAR, PATCH, draw_crop, draw_shape, draw_views

MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
GREY = np.array([0.2989, 0.587, 0.114], np.float32)


class Posed(NamedTuple):
    colour: str
    depth: str
    pose: np.ndarray
    k: np.ndarray
    """The pinhole camera, in the depth's pixels."""
    lens: tuple[np.ndarray, np.ndarray] | None = None
    """The camera with the lens, and OpenCV's terms."""


def posed(frame) -> Posed:
    pose, lens = np.reshape(frame.pose, (4, 4)).astype(np.float32), None
    if undone := frame.depth.undistortion:
        lens = (
            undone.source.matrix(),
            np.array([undone.lens.k1, undone.lens.k2, undone.lens.p1, undone.lens.p2]),
        )
    return Posed(frame.colour.blob.name, frame.depth.blob.name, pose, frame.depth_camera.matrix(), lens)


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


def worker_id() -> int:
    return getattr(torch.utils.data.get_worker_info(), "id", 0)


def shared(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    if torch.utils.data.get_worker_info() is None:
        return torch.empty(shape, dtype=dtype)
    storage = torch.UntypedStorage._new_shared(math.prod(shape) * dtype.itemsize)
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)


def read_file(path: str) -> bytes:
    return Path(path).read_bytes()


def scaled(k: np.ndarray, origin, scale) -> np.ndarray:
    k = k.copy()
    k[:2, 2], k[[0, 1], [0, 1]] = (k[:2, 2] - origin + 0.5) * scale - 0.5, k.diagonal()[:2] * scale
    return k


def resized(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    planes = torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)
    planes = functional.resize(planes, size[::-1], functional.InterpolationMode.BICUBIC)
    return np.ascontiguousarray(planes.permute(1, 2, 0).numpy())


def make_pack(
    views: Sequence[tuple],
    size: tuple[int, int],
    read: Callable[[str], bytes] = read_file,
    decodes: bool = True,
) -> dict:
    """Each view is its frame, its crop's zoom and margin, and its jitter.

    Without ``decodes``, colour is left to ``on_the_card``.
    """
    (width, height), count, cameras, files = size, len(views), [], []
    pack = {
        "packed_dino_image_tensor_list": shared((count * decodes, 3, height, width), torch.uint8),
        "packed_depths": shared((count, height, width)),
        "packed_point_masks": shared((count, height, width), torch.bool),
    }
    images, depths, masks = (tensor.numpy() for tensor in pack.values())
    for index, (frame, zoom, extra, steps) in enumerate(views):
        stored = cv2.imdecode(np.frombuffer(read(frame.depth), np.uint8), cv2.IMREAD_UNCHANGED)
        sides, centre = np.array(stored.shape[::-1]), frame.k[:2, 2].round()
        kept = size / np.max((np.array(size) + extra) / (2 * zoom * np.minimum(centre, sides - centre)))
        box = np.round([centre - kept / 2, centre + kept / 2]).astype(int)
        scale = size / (box[1] - box[0])
        cameras.append(k := scaled(frame.k, box[0], scale))

        if not decodes:
            files.append(
                (torch.frombuffer(bytearray(read(frame.colour)), dtype=torch.uint8), box / sides, steps)
            )
        else:
            colour = decoded(read(frame.colour), sides * scale)
            if frame.lens:  # The whole image is shrunk to the view's scale, and the map has the view's size.
                colour = resized(colour, np.round(sides * scale).astype(int).tolist())
                source = scaled(frame.lens[0], 0, colour.shape[1::-1] / sides)
                maps = cv2.initUndistortRectifyMap(source, frame.lens[1], None, k, size, cv2.CV_32FC1)
                image = cv2.remap(colour, *maps, cv2.INTER_CUBIC)
            else:
                (left, top), (right, bottom) = np.round(box * colour.shape[1::-1] / sides).astype(int)
                image = resized(colour[top:bottom, left:right], size)
            cv2.split(jittered(image, steps), list(images[index]))

        if frame.lens:
            stored = cv2.resize(stored, colour.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            stored = cv2.remap(stored, *maps, cv2.INTER_NEAREST)
        else:
            (left, top), (right, bottom) = box
            stored = cv2.resize(stored[top:bottom, left:right], size, interpolation=cv2.INTER_NEAREST_EXACT)
        z = np.multiply(stored, np.float32(1e-3), out=depths[index])
        z *= np.logical_and(z > 0, z < FAR, out=masks[index])
    tokens = width * height // PATCH**2
    return pack | {
        "files": files,
        "packed_extrinsics": torch.from_numpy(np.stack([view[0].pose for view in views])),
        "packed_intrinsics": torch.tensor(np.stack(cameras), dtype=torch.float32),
        "packed_dino_token_indexes": (
            torch.arange(count)[:, None] * (tokens + 2) + torch.arange(tokens)
        ).ravel(),
    }


def draw_pack(
    scenes: Sequence[Sequence[Posed]], recipe: dict, rng: random.Random, read=read_file, decodes=True
) -> dict:
    size, count, repeats = draw_shape(recipe, rng)
    common = draw_jitter(rng) if rng.random() < 0.7 else None
    views = [
        (frame, *draw_crop(rng), draw_jitter(rng) if common is None else common)
        for frame in draw_views(scenes, count, repeats, rng)
    ]
    return make_pack(views, size, read, decodes) | {"worker": worker_id()}


class Packs(torch.utils.data.IterableDataset):
    def __init__(self, scenes: list[list[Posed]], recipe: dict, decodes: bool = True):
        self.scenes, self.recipe, self.decodes = scenes, recipe, decodes

    def __iter__(self):
        cv2.setNumThreads(1)
        rng = random.Random(worker_id())
        while True:
            yield draw_pack(self.scenes, self.recipe, rng, decodes=self.decodes)


def on_the_card(pack: dict, device: str) -> dict:
    """Adds the world points on the device, and normalises the colour, after decoding any files."""
    from torchvision.io import decode_jpeg

    moved = {
        key: value.to(device, non_blocking=True) for key, value in pack.items() if torch.is_tensor(value)
    }
    images, depths = moved["packed_dino_image_tensor_list"], moved["packed_depths"]
    if pack["files"]:
        views = []
        files, boxes, jitters = zip(*pack["files"], strict=True)
        for image, box, steps in zip(decode_jpeg(list(files), device=device), boxes, jitters, strict=True):
            (left, top), (right, bottom) = np.round(np.asarray(box) * image.shape[:0:-1]).astype(int)
            view = functional.resize(
                image[:, top:bottom, left:right], depths.shape[1:], functional.InterpolationMode.BICUBIC
            )
            for name, value in steps:
                view = getattr(functional, f"adjust_{name}")(view, value)
            views.append(view)
        images = torch.stack(views)
    mean, std = (255 * torch.tensor(one, device=device)[:, None, None] for one in (MEAN, STD))
    v, u = torch.meshgrid(*(torch.arange(side, device=device) for side in depths.shape[1:]), indexing="ij")
    poses = moved["packed_extrinsics"][:, :3]
    to_world = poses[..., :3] @ torch.linalg.inv_ex(moved["packed_intrinsics"])[0]
    points = (
        torch.stack([u * depths, v * depths, depths], -1) @ to_world.mT[:, None] + poses[:, None, None, :, 3]
    )
    return moved | {"packed_dino_image_tensor_list": (images - mean) / std, "packed_world_points": points}
