"""Converts the views and pictures in a batch's tensors back into images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.batch import Batch, Origin
from dali_mm.core.readback import ViewReadback, as_array
from dali_mm.core.render import VIEWS, Normalisation, Render
from dali_mm.core.sample import SampleId
from dali_mm.errors import Error
from dali_mm.geometry.camera import Floats


@dataclass(frozen=True, slots=True, eq=False)
class View:
    """One view of a batch as NumPy arrays, with 8-bit RGB colour and a 4 x 4 camera-to-world pose."""

    render: Render
    colour: NDArray[np.uint8]
    depth: NDArray[np.float32]
    mask: NDArray[np.bool_]
    points: NDArray[np.float32]
    intrinsics: Floats
    pose: Floats


def origin_of(batch: Batch) -> Origin:
    """Returns the step and the format that the batch was made from. Raises ``Error`` if it has none."""
    origin: Origin | None = getattr(batch, "_origin", None)
    if origin is None:
        raise Error(
            "this batch cannot be drawn: it must have samples, and be as a Loader gave it or as `.to()` "
            "moved it, not unpickled or rebuilt from a dict"
        )
    return origin


def label(sample: SampleId) -> str:
    """Returns a heading that names the sample's source and row."""
    return f"{sample.source}, row {sample.row}"


def scenes_of(batch: Batch) -> Iterator[tuple[SampleId, list[View]]]:
    """Yields the ID and the views of each sample in the batch that has views with depth and poses."""
    for sample, pairs in _readbacks(batch):
        if views := [_view(render, readback) for render, readback in pairs if _is_whole(readback)]:
            yield sample, views


def plain_views_of(batch: Batch) -> Iterator[tuple[SampleId, Render, NDArray[np.uint8]]]:
    """Yields the colour of each view that lacks a camera or depth."""
    for sample, pairs in _readbacks(batch):
        for render, readback in pairs:
            if not _is_whole(readback):
                yield sample, render, _colour(render, readback)


def _readbacks(batch: Batch) -> Iterator[tuple[SampleId, list[tuple[Render, ViewReadback]]]]:
    origin = origin_of(batch)
    readbacks = iter(origin.format.read_views(batch))
    for item in origin.step.shown:
        renders = [render for render in item.renders if render.output == VIEWS]
        yield item.id, list(zip(renders, readbacks, strict=False))


def _is_whole(readback: ViewReadback) -> bool:
    return all(tensor is not None for tensor in readback)


def rasters_of(batch: Batch) -> dict[Render, dict[str, NDArray[Any]]]:
    """Returns the masks, labels and normals of each view by their names."""
    origin = origin_of(batch)
    renders = [render for render in origin.step.renders if render.geometry]
    rasters: dict[Render, dict[str, NDArray[Any]]] = {render: {} for render in renders}
    for name in origin.format.recipe.outputs.rasters:
        stacked = batch[name] if name in batch else torch.stack([view[name] for view in batch["views"]], 1)
        for render, values in zip(renders, stacked.flatten(0, 1), strict=True):
            rasters[render][name] = as_array(values)
    return rasters


def scene_count(batch: Batch) -> int:
    """Returns the number of samples in the batch that have geometry."""
    return sum(item.sample.geometry is not None for item in origin_of(batch).step.shown)


def pictures_of(batch: Batch) -> Iterator[tuple[SampleId, Render, NDArray[np.uint8]]]:
    """Yields each picture and video frame in the order of the samples, rebuilt from the batch's patches."""
    origin = origin_of(batch)
    values = {}
    for output in {render.output for render in origin.step.renders if render.patches}:
        if parts := origin.format.read_pixels(batch, origin.step.sequences, output):
            values[output] = (
                parts[0].flatten() if len(parts) == 1 else torch.cat([part.flatten() for part in parts])
            )
    starts, counts = dict.fromkeys(values, 0), dict.fromkeys(values, 0)
    for item in origin.step.shown:
        for render in item.renders:
            if render.patches is None or render.output not in values:
                continue
            start = starts[render.output]
            frame = counts[render.output] % render.renders_per_patch
            stop = start + 3 * render.patches.frames * render.size.width * render.size.height
            yield item.id, render, _from_patches(values[render.output][start:stop], render, frame)
            counts[render.output] += 1
            if frame == render.renders_per_patch - 1:
                starts[render.output] = stop


def _from_patches(values: torch.Tensor, render: Render, frame: int) -> NDArray[np.uint8]:
    assert render.patches is not None
    (width, height), side, merge = render.size, render.patches.side, render.patches.merge
    blocks = (height // side // merge, width // side // merge, merge, merge)
    if render.patches.channels_last:
        values = values.reshape(*blocks, side, side, 3).movedim(-1, 4)
    patches = values.reshape(*blocks, 3, render.patches.frames, side, side)[..., frame, :, :]
    pixels = as_array(patches.permute(0, 2, 5, 1, 3, 6, 4).reshape(height, width, 3))
    return _to_uint8(pixels, render.normalisation)


def _view(render: Render, readback: ViewReadback) -> View:
    depth, mask, points, intrinsics, pose = map(as_array, readback[1:])
    colour = _colour(render, readback)
    return View(render, colour, depth, mask, points, intrinsics.astype(float), pose.astype(float))


def _colour(render: Render, readback: ViewReadback) -> NDArray[np.uint8]:
    return _to_uint8(as_array(readback.colour).transpose(1, 2, 0), render.normalisation)


def _to_uint8(pixels: NDArray[Any], normalisation: Normalisation) -> NDArray[np.uint8]:
    """Returns 8-bit pixels, undoing the normalisation unless they are 8-bit already."""
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    mean, std = np.array(normalisation.mean, np.float32), np.array(normalisation.std, np.float32)
    return np.ascontiguousarray(np.rint(255 * (pixels * std + mean)).clip(0, 255), np.uint8)
