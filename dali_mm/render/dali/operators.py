"""The operators that the graphs of views and of patches share, with the functions that build their inputs.

``device`` is ``"gpu"`` or ``"cpu"``, and changes only where the operators run. Named arguments (sizes,
regions, matrices) stay on the CPU, as DALI requires. Arrays that take part in arithmetic are moved to the
device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_mm.core.render import LEVELS
from dali_mm.recipe.sections import OutputOptions
from dali_mm.render.jobs import Job
from dali_mm.render.runner import Inputs, decoded

IMAGES = "images"
"""The name of the input that takes another pipeline's decoded images."""

_FILTERS = {
    "linear": int(types.INTERP_TRIANGULAR),
    "cubic": int(types.INTERP_CUBIC),
    "lanczos": int(types.INTERP_LANCZOS3),
}


Hook = Callable[[Any, str], Any]
"""A function that adds a user's operators to a graph. It takes the resized images (uint8, HWC) and "views" or
"pictures", and returns images of the same size and type."""


DEFAULT_OUTPUTS = OutputOptions()
_PIXEL_TYPES = {"float16": types.FLOAT16, "uint8": types.UINT8}
"""The DALI type of each pixel type other than float32. DALI has no bfloat16, so the graph outputs float32."""


def unchanged(images: Any, encoder: str) -> Any:
    """Returns the images as they are. This is the default ``Hook``."""
    return images


def on_device(source: Inputs, device: str) -> Inputs:
    """Returns inputs that are copied to the GPU if the graph runs there."""
    return lambda *how: source(*how).gpu() if device == "gpu" else source(*how)


def resized(source: Inputs, device: str, *, decodes: bool) -> Any:
    """Returns a node of the cropped and resized images. Without ``decodes``, they come from ``IMAGES``."""
    if decodes:
        images = decoded(source, device)
    else:
        images = fn.external_source(
            name=IMAGES, device=device, dtype=types.UINT8, ndim=3, layout="HWC", no_copy=True
        )
    start, end = source("roi_start", types.FLOAT, 1), source("roi_end", types.FLOAT, 1)
    return resize(source, images, roi_start=start, roi_end=end)


def resize(source: Inputs, pixels: Any, **region: Any) -> Any:
    """Returns a node that resizes the pixels to the input ``size``, with the input ``filter``.

    The output is uint8, because the filters overshoot and DALI does not clamp a float output.
    """
    return fn.resize(
        pixels,
        size=source("size", types.FLOAT, 1),
        interp_type=fn.cast(source("filter", types.INT32, 0), dtype=types.INTERP_TYPE),
        antialias=True,
        dtype=types.UINT8,
        **region,
    )


def turned(source: Inputs, pixels: Any) -> Any:
    return fn.rotate(pixels, angle=source("angle", types.FLOAT, 0), interp_type=types.INTERP_NN)


def angles(jobs: Sequence[Job]) -> Any:
    """Returns the input of ``turned``. The graph flips before it turns, which reverses the turn."""
    views = (job.first_view for job in jobs)
    return as_float32([(-90 if view.is_mirrored else 90) * view.turn for view in views])


def normalised(source: Inputs, pixels: Any, outputs: OutputOptions) -> Any:
    mean, std = source("mean", types.FLOAT, 1), source("std", types.FLOAT, 1)
    dtype = _PIXEL_TYPES.get(outputs.pixels, types.FLOAT)
    return fn.crop_mirror_normalize(pixels, mean=mean, std=std, dtype=dtype, output_layout="CHW")


def colour_inputs(jobs: Sequence[Job], white: float, outputs: OutputOptions) -> dict[str, Any]:
    """Returns the inputs for resizing and normalising. Coordinates are (y, x), as DALI expects.

    ``white`` is the value that a fully bright channel has when it reaches the normalisation: 1 or 255.
    """
    renders, views = [job.render for job in jobs], [job.first_view for job in jobs]
    regions = as_float32([(view.top, view.left, view.bottom, view.right) for view in views])
    mirrored = [view.is_mirrored for view in views]
    regions[mirrored] = regions[mirrored][:, [0, 3, 2, 1]]  # DALI flips if the start is past the end.
    normalisations = [LEVELS if outputs.pixels == "uint8" else render.normalisation for render in renders]
    return {
        "size": as_float32([view.size[::-1] for view in views]),
        "roi_start": as_float32(regions[:, :2]),
        "roi_end": as_float32(regions[:, 2:]),
        "filter": np.array([_FILTERS[render.filter] for render in renders], np.int32),
        "mean": as_float32([normalisation.mean for normalisation in normalisations]) * np.float32(white),
        "std": as_float32([normalisation.std for normalisation in normalisations]) * np.float32(white),
    }


def as_float32(values: Any) -> Any:
    return np.ascontiguousarray(values, np.float32)
