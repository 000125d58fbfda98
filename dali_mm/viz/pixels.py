"""Turns the views and pictures that a format reads back from its batch into images."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.batch import Batch, Origin
from dali_mm.core.readback import ViewReadback, as_array
from dali_mm.core.render import Normalisation, Render
from dali_mm.core.sample import SampleId
from dali_mm.errors import Error
from dali_mm.geometry.camera import Floats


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
    origin: Origin | None = getattr(batch, "_origin", None)
    if origin is None:
        raise Error("only a batch with samples, as a Loader gave it or as `.to()` moved it, can be drawn")
    return origin


def label(sample: SampleId) -> str:
    return f"{sample.source}, row {sample.row}"


def scenes_of(batch: Batch) -> Iterator[tuple[SampleId, list[View]]]:
    origin = origin_of(batch)
    readbacks = iter(origin.format.read_views(batch))
    for item in origin.step.shown:
        renders = [render for render in item.renders if render.geometry]
        if views := list(map(_view, renders, islice(readbacks, len(renders)))):
            yield item.id, views


def scene_count(batch: Batch) -> int:
    return sum(item.sample.geometry is not None for item in origin_of(batch).step.shown)


def pictures_of(batch: Batch) -> Iterator[tuple[SampleId, Render, NDArray[np.uint8]]]:
    """Gives each picture and video frame in the order of the samples, rebuilt from the batch's patches."""
    origin = origin_of(batch)
    values = {}
    for output in {render.output for render in origin.step.renders if render.patches}:
        if parts := origin.format.read_pixels(batch, origin.step.sequences, output):
            values[output] = (
                parts[0].flatten() if len(parts) == 1 else torch.cat([p.flatten() for p in parts])
            )
    starts, counts = dict.fromkeys(values, 0), dict.fromkeys(values, 0)
    for item in origin.step.shown:
        for render in item.renders:
            if render.patches is None or render.output not in values:
                continue
            start, frame = starts[render.output], counts[render.output] % render.together
            stop = start + 3 * render.patches.frames * render.view.size.width * render.view.size.height
            yield item.id, render, _from_patches(values[render.output][start:stop], render, frame)
            counts[render.output] += 1
            if frame == render.together - 1:
                starts[render.output] = stop


def _from_patches(values: torch.Tensor, render: Render, frame: int) -> NDArray[np.uint8]:
    assert render.patches is not None
    (width, height), side, merge = render.view.size, render.patches.side, render.patches.merge
    blocks = (height // side // merge, width // side // merge, merge, merge)
    if render.patches.channels_last:
        values = values.reshape(*blocks, side, side, 3).movedim(-1, 4)
    patches = values.reshape(*blocks, 3, render.patches.frames, side, side)[..., frame, :, :]
    pixels = as_array(patches.permute(0, 2, 5, 1, 3, 6, 4).reshape(height, width, 3))
    return _levels(pixels, render.normalisation)


def _view(render: Render, readback: ViewReadback) -> View:
    colour, depth, mask, points, k, pose = map(as_array, readback)
    levels = _levels(colour.transpose(1, 2, 0), render.normalisation)
    return View(render, levels, depth, mask, points, k.astype(float), pose.astype(float))


def _levels(pixels: NDArray[Any], normalisation: Normalisation) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    mean, std = np.array(normalisation.mean, np.float32), np.array(normalisation.std, np.float32)
    return np.ascontiguousarray(np.rint(255 * (pixels * std + mean)).clip(0, 255), np.uint8)
