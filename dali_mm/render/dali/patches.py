"""The DALI graph that cuts pictures into patches, with the method that builds its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_mm.core.render import Canvas, Patches
from dali_mm.recipe.sections import OutputOptions
from dali_mm.recipe.views import ColourOptions
from dali_mm.render.dali.jitter import augmentation_inputs, augmented
from dali_mm.render.dali.operators import (
    DEFAULT_OUTPUTS,
    Hook,
    angles,
    as_float32,
    colour_inputs,
    normalised,
    on_device,
    resize,
    resized,
    turned,
    unchanged,
)
from dali_mm.render.jobs import Job
from dali_mm.render.runner import Inputs, prefixed


@dataclass(frozen=True, slots=True)
class PatchGraph:
    """The graph that cuts each image into [patches, 3, frames * side * side], the same in all frames."""

    device: str
    patches: Patches
    hook: Hook = unchanged
    outputs: OutputOptions = DEFAULT_OUTPUTS
    decodes: bool = False
    """Whether the graph decodes the input ``encoded`` itself."""
    places: bool = False
    """Whether the graph turns pictures upright, resizes them a second time and places them on a canvas.

    These operators leave a picture that does not need them exactly as it is.
    """
    colour: ColourOptions | None = None
    """Settings that cover the colour augmentation of all pictures."""

    def __call__(self, source: Inputs) -> list[Any]:
        """Builds the operators, and returns a list that holds the node of the patches."""
        pixels = resized(source, self.device, decodes=self.decodes)
        if self.places:
            pixels = resize(prefixed(source, "last_"), turned(source, pixels))
        pixels = self.hook(pixels, "pictures")
        if self.colour:
            pixels = fn.cast(augmented(source, pixels, self.colour, self.device) * 255.0, dtype=types.UINT8)
        if self.places:
            pixels = _on_canvas(source, pixels, self.device)
        pixels = normalised(source, pixels, self.outputs)
        blocks = fn.reshape(pixels, shape=source("blocks", types.INT32, 1), layout="")
        patch_axes = [3, 6, 0] if self.patches.channels_last else [0, 3, 6]
        ordered = fn.transpose(blocks, perm=[1, 4, 2, 5, *patch_axes])
        frame = fn.reshape(ordered, shape=[-1, 3, self.patches.side**2])
        return [fn.cat(*[frame] * self.patches.frames, axis=2) if self.patches.frames > 1 else frame]

    def inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        """Returns the arrays to feed to the graph for these jobs, by input name, apart from the images."""
        side, merge = self.patches.side, self.patches.merge
        blocks = [
            (3, height // (side * merge), merge, side, width // (side * merge), merge, side)
            for width, height in (job.render.size for job in jobs)
        ]
        inputs = colour_inputs(jobs, 255, self.outputs) | {"blocks": np.array(blocks, np.int32)}
        if self.places:
            last_sizes = as_float32([job.render.view.turned_size[::-1] for job in jobs])
            inputs |= {"angle": angles(jobs), "last_size": last_sizes, "last_filter": inputs["filter"]}
            inputs |= _canvas_inputs(jobs)
        if self.colour:
            inputs |= augmentation_inputs([job.render.adjustments for job in jobs], self.colour)
        return inputs


def _on_canvas(source: Inputs, pixels: Any, device: str) -> Any:
    """Returns a node of the uint8 images, each placed on its canvas.

    DALI pads all images of a batch with one colour. So they are padded with 0 between two exclusive ors with
    their own fill, which restore the image and turn each 0 into the fill.
    """
    fill = on_device(source, device)("fill", types.UINT8, 1)
    start, shape = source("canvas_start", types.INT32, 1), source("canvas_shape", types.INT32, 1)
    padded = fn.slice(pixels ^ fill, start=start, shape=shape, axes=[0, 1], out_of_bounds_policy="pad")
    return padded ^ fill


def _canvas_inputs(jobs: Sequence[Job]) -> dict[str, Any]:
    canvases = [job.render.canvas or Canvas(job.render.size) for job in jobs]
    return {
        "fill": np.array([canvas.fill for canvas in canvases], np.uint8),
        "canvas_start": np.array([(-canvas.top, -canvas.left) for canvas in canvases], np.int32),
        "canvas_shape": np.array([canvas.size[::-1] for canvas in canvases], np.int32),
    }
