"""Reads the views and pictures of any format's batch back into images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.batch import Batch, Origin
from dali_mm.core.render import Normalisation, Render
from dali_mm.core.sample import SampleId
from dali_mm.errors import Error
from dali_mm.geometry.camera import Floats

_G2VLM = ("dino_image_tensor_list", "depths", "point_masks", "world_points", "intrinsics", "extrinsics")
_VGGT = ("images", "depths", "point_masks", "world_points", "intrinsics", "extrinsics")
_PI3 = ("img", "depthmap", "valid_mask", "pts3d", "camera_intrinsics", "camera_pose")
_TOKENS = {"pictures": "img", "second_views": "cond_img", "clips": "video"}


@dataclass(frozen=True, slots=True, eq=False)
class View:
    render: Render
    colour: NDArray[np.uint8]
    depth: NDArray[np.float32]
    mask: NDArray[np.bool_]
    points: NDArray[np.float32]
    k: Floats
    pose: Floats


def origin_of(batch: Batch) -> Origin:
    if getattr(batch, "_origin", None) is None:
        raise Error("only a batch with samples, as a Loader gave it or as `.to()` moved it, can be drawn")
    assert batch._origin is not None
    return batch._origin


def label(sample: SampleId) -> str:
    return f"{sample.source}, row {sample.row}"


def array(tensor: torch.Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()


def scenes_of(batch: Batch) -> Iterator[tuple[SampleId, list[View]]]:
    items, tensors = origin_of(batch).step.items, _view_tensors(batch)
    for item in items:
        renders = [render for render in item.renders if render.geometry]
        if pairs := list(zip(renders, tensors, strict=False)):
            yield item.id, [_view(render, *map(array, own)) for render, own in pairs]


def scene_count(batch: Batch) -> int:
    return sum(item.sample.geometry is not None for item in origin_of(batch).step.items)


def pictures_of(batch: Batch) -> Iterator[tuple[SampleId, Render, NDArray[np.uint8]]]:
    """In the order of the samples; a video's frames too."""
    step = origin_of(batch).step
    values = {name: _values(batch, name) for name in {r.encoder for r in step.renders if r.patches}}
    starts, seen = dict.fromkeys(values, 0), dict.fromkeys(values, 0)
    for item in step.items:
        for render in item.renders:
            if (patches := render.patches) is None:
                continue
            (width, height), side, merge = render.view.size, patches.side, patches.merge
            start, frame = starts[render.encoder], seen[render.encoder] % render.together
            end = start + 3 * patches.frames * width * height
            blocks = (height // side // merge, width // side // merge, merge, merge)
            own = values[render.encoder][start:end]
            if patches.channels_last:
                own = own.reshape(*blocks, side, side, 3).movedim(-1, 4)
            own = own.reshape(*blocks, 3, patches.frames, side, side)[..., frame, :, :]
            pixels = array(own.permute(0, 2, 5, 1, 3, 6, 4).reshape(height, width, 3))
            yield item.id, render, _levels(pixels, render.normalisation)
            seen[render.encoder] += 1
            starts[render.encoder] = end if frame == render.together - 1 else start


def _view_tensors(batch: Batch) -> Iterator[tuple[torch.Tensor, ...]]:
    """Nothing, if the recipe omits any of them."""
    if all(f"packed_{key}" in batch for key in _G2VLM):
        yield from zip(*(batch[f"packed_{key}"] for key in _G2VLM), strict=True)
    elif all(key in batch for key in _VGGT):
        yield from zip(*(batch[key].flatten(0, 1) for key in _VGGT), strict=True)
    elif all(key in batch.get("views", [{}])[0] for key in _PI3):
        yield from (
            tuple(view[key][s] for key in _PI3) for s in range(len(batch.samples)) for view in batch.views
        )


def _view(render: Render, colour: Any, depth: Any, mask: Any, points: Any, k: Any, pose: Any) -> View:
    if len(pose) == 3:  # VGGT's are world-to-camera.
        pose = np.linalg.inv(np.vstack([pose, (0, 0, 0, 1)]))
    levels = _levels(colour.transpose(1, 2, 0), render.normalisation)
    return View(render, levels, depth, mask, points, k.astype(float), pose.astype(float))


def _values(batch: Batch, encoder: str) -> torch.Tensor:
    """An encoder's pixels end to end, without the blanks that some formats put among them."""
    origin, parts = origin_of(batch), []
    if origin.format == "g2vlm":
        parts = [batch.packed_vit_images]
    elif origin.format == "transformers" and encoder == "clips":
        parts = [batch.pixel_values_videos]
    elif origin.format == "transformers":
        parts = [
            part for part in batch.pixel_values.split(batch.image_grid_thw.prod(1).tolist()) if part.any()
        ]
    elif origin.format == "tokens":
        pairs = zip(batch[_TOKENS[encoder]], origin.step.items, strict=True)
        parts = [part for part, item in pairs if any(render.encoder == encoder for render in item.renders)]
    else:
        parts = [part for row in batch.images for part in row]
        if "model_patch_positions" in batch:
            places = (one for row in batch.model_patch_positions for one in row)
            parts = [part[own[:, 0] >= 0] for part, own in zip(parts, places, strict=True)]
    return parts[0].flatten() if len(parts) == 1 else torch.cat([part.flatten() for part in parts])


def _levels(pixels: NDArray[Any], normalisation: Normalisation) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    levels = 255 * (
        pixels * np.array(normalisation.std, np.float32) + np.array(normalisation.mean, np.float32)
    )
    return np.ascontiguousarray(np.rint(levels).clip(0, 255), np.uint8)
