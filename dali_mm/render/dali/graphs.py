"""The operator graphs of views and of patches, each beside the function that fills its inputs.

``device`` is ``"gpu"`` or ``"cpu"`` and changes nothing but where the operators run. Named arguments (sizes,
regions, matrices) stay on the CPU, as DALI demands; arrays that take part in arithmetic are moved.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from nvidia.dali import fn, types

from dali_mm.core.render import LEVELS, Adjust, Patches, blur_window
from dali_mm.geometry.camera import ray_tables
from dali_mm.geometry.view_map import nearest_of
from dali_mm.media.depth import EncodedDepth
from dali_mm.recipe.sections import ColourOptions, OutputOptions
from dali_mm.render.dali.jitter import jitter_inputs, jittered
from dali_mm.render.jobs import Job
from dali_mm.render.runner import Inputs, decoded, prefixed

_FILTERS = {
    "linear": int(types.INTERP_TRIANGULAR),
    "cubic": int(types.INTERP_CUBIC),
    "lanczos": int(types.INTERP_LANCZOS3),
}


Hook = Callable[[Any, str], Any]
"""From resized images (uint8, HWC) and the name of their encoder to images of the same size and type."""


_ALL_IN_FLOATS = OutputOptions()
_PIXEL_TYPES = {"float16": types.FLOAT16, "uint8": types.UINT8}
"""DALI has no bfloat16, so that leaves the graph as float32."""


def unchanged(images: Any, encoder: str) -> Any:
    return images


@dataclass(frozen=True, slots=True)
class ViewGraph:
    """Gives colour, then those of depth, mask and points that are wanted. Unused operators are left out."""

    device: str
    colour: ColourOptions | None
    turns: bool
    hook: Hook = unchanged
    outputs: OutputOptions = _ALL_IN_FLOATS
    depth: Literal["short", "float", "encoded"] = "float"
    """An input has one type. 16-bit depth crosses to the device in half the bytes, or in its files."""

    def __call__(self, source: Inputs) -> list[Any]:
        pixels = _resized(source, self.device)
        if self.turns:
            pixels = fn.rotate(pixels, angle=source("angle", types.FLOAT, 0), interp_type=types.INTERP_NN)
        pixels = self.hook(pixels, "views")
        if self.colour is not None:
            pixels = self._augmented(source, pixels, self.colour)
        return [
            _normalised(source, pixels, self.outputs),
            *(self._geometry(source) if self.outputs.geometry else ()),
        ]

    def _moved(self, source: Inputs, name: str, dtype: Any, ndim: int) -> Any:
        node = source(name, dtype, ndim)
        return node.gpu() if self.device == "gpu" else node

    def _augmented(self, source: Inputs, pixels: Any, colour: ColourOptions) -> Any:
        """From bytes to floats in [0, 1], in the order that ``Jitter`` describes."""
        if colour.blur and not colour.jpeg:
            pixels = _blurred(source, pixels)
        pixels = pixels * (1 / 255)
        if colour.gamma != (1, 1):
            pixels = pixels ** self._moved(source, "gamma", types.FLOAT, 0)
        pixels = jittered(source, pixels, self.device)
        if colour.jpeg:
            # No quality leaves a view unchanged, so all views are compressed and a factor of 0 or 1 chooses.
            levels = fn.cast(pixels * 255.0, dtype=types.UINT8)
            compressed = fn.jpeg_compression_distortion(levels, quality=source("quality", types.INT32, 0))
            chosen = self._moved(source, "is_compressed", types.FLOAT, 0)
            pixels = pixels * (1.0 - chosen) + compressed * (chosen / 255.0)
            if colour.blur:
                pixels = _blurred(source, pixels)
        return pixels

    def _geometry(self, source: Inputs) -> list[Any]:
        moved = partial(self._moved, source)
        if self.depth == "encoded":
            stored = _gathered(source, self.device)
        else:
            stored = moved("depth", types.FLOAT if self.depth == "float" else types.UINT16, 2)
        metres, made = stored / moved("depth_scale", types.FLOAT, 0), {}
        if self.outputs.geometry != ("points",):
            made["mask"] = (metres > 0.0) & (metres < moved("far", types.FLOAT, 0))
            made["depth"] = metres * made["mask"]
        if "points" in self.outputs.geometry:
            rays = moved("ray_rows", types.FLOAT, 3) + moved("ray_columns", types.FLOAT, 3)
            made["points"] = rays * fn.expand_dims(metres, axes=2) + moved("origin", types.FLOAT, 1)
        return [made[name] for name in self.outputs.geometry]

    def _geometry_inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        """Only those that an output depends on, since DALI removes the others and then refuses them."""
        geometries, depths = (
            [job.render.geometry for job in jobs if job.render.geometry],
            [job.depth for job in jobs],
        )
        inputs = {"depth_scale": _singles([one.coding.scale for one in geometries])}
        if self.depth == "encoded":
            files = [depth for depth in depths if isinstance(depth, EncodedDepth)]
            inputs["depth"] = [one.encoded for one in files]
            taken = nearest_of([one.view for one in files])
            inputs["depth_rows"], inputs["depth_columns"] = (one.astype(np.int32) for one in taken)
        else:
            inputs["depth"] = [*map(_singles, depths)] if self.depth == "float" else depths
        if self.outputs.geometry != ("points",):
            inputs["far"] = _singles([one.coding.far for one in geometries])
        if "points" in self.outputs.geometry:
            rows, columns, origins = ray_tables(
                [one.camera for one in geometries], [one.pose for one in geometries]
            )
            inputs |= {"ray_rows": _singles(rows[:, :, None]), "ray_columns": _singles(columns[:, None])}
            inputs["origin"] = _singles(origins)
        return inputs

    def inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        inputs = _colour_inputs(jobs, 1 if self.colour else 255, self.outputs)
        inputs |= self._geometry_inputs(jobs) if self.outputs.geometry else {}
        if self.turns:
            inputs["angle"] = _singles([90 * job.render.view.turn for job in jobs])
        if self.colour is not None:
            jitters = [job.render.jitter for job in jobs]
            inputs |= jitter_inputs(jitters)
            if self.colour.blur:
                # A window of 1 does nothing.
                sigmas = [dict(jitter).get(Adjust.BLUR, 0) for jitter in jitters]
                inputs["window"] = np.array([blur_window(sigma) for sigma in sigmas], np.int32)
                inputs["sigma"] = _singles([sigma or 1 for sigma in sigmas])
            if self.colour.gamma != (1, 1):
                inputs["gamma"] = _singles([dict(jitter).get(Adjust.GAMMA, 1) for jitter in jitters])
            if self.colour.jpeg:
                qualities = [dict(jitter).get(Adjust.JPEG) for jitter in jitters]
                inputs["quality"] = np.array([quality or 100 for quality in qualities], np.int32)
                inputs["is_compressed"] = _singles([quality is not None for quality in qualities])
        return inputs


@dataclass(frozen=True, slots=True)
class PatchGraph:
    """Gives patches, as [patches, 3, frames * side * side], of each run of ``together`` images.

    That is one picture, which fills all frames, or as many frames of a clip as a patch has.
    """

    device: str
    patches: Patches
    together: int = 1
    hook: Hook = unchanged
    outputs: OutputOptions = _ALL_IN_FLOATS

    def __call__(self, source: Inputs) -> list[Any]:
        frames = [self._frame(prefixed(source, f"{frame}.")) for frame in range(self.together)]
        return [fn.cat(*frames * (self.patches.frames // self.together), axis=2)]

    def inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        side, merge = self.patches.side, self.patches.merge
        sizes = [job.render.view.size for job in jobs[:: self.together]]
        blocks = [(3, h // (side * merge), merge, side, w // (side * merge), merge, side) for w, h in sizes]
        inputs: dict[str, Any] = {}
        for frame in range(self.together):
            own = _colour_inputs(jobs[frame :: self.together], 255, self.outputs) | {
                "blocks": np.array(blocks, np.int32)
            }
            inputs |= {f"{frame}.{name}": values for name, values in own.items()}
        return inputs

    def _frame(self, source: Inputs) -> Any:
        pixels = _normalised(source, self.hook(_resized(source, self.device), "pictures"), self.outputs)
        blocks = fn.reshape(pixels, shape=source("blocks", types.INT32, 1), layout="")
        inside = [3, 6, 0] if self.patches.channels_last else [0, 3, 6]
        ordered = fn.transpose(blocks, perm=[1, 4, 2, 5, *inside])
        return fn.reshape(ordered, shape=[-1, 3, self.patches.side**2])


def _resized(source: Inputs, device: str) -> Any:
    """To uint8, since the filters overshoot and a float output is not clamped."""
    return fn.resize(
        decoded(source, device),
        size=source("size", types.FLOAT, 1),
        roi_start=source("roi_start", types.FLOAT, 1),
        roi_end=source("roi_end", types.FLOAT, 1),
        interp_type=fn.cast(source("filter", types.INT32, 0), dtype=types.INTERP_TYPE),
        antialias=True,
        dtype=types.UINT8,
    )


def _blurred(source: Inputs, pixels: Any) -> Any:
    sigma, window = source("sigma", types.FLOAT, 0), source("window", types.INT32, 0)
    return fn.gaussian_blur(pixels, sigma=sigma, window_size=window)


def _gathered(source: Inputs, device: str) -> Any:
    """Decodes depth and takes its rows and columns by index, since DALI's nearest neighbour is not exact."""
    options = {"device": "mixed" if device == "gpu" else "cpu", "adjust_orientation": False}
    stored = fn.decoders.image(
        source("depth", types.UINT8, 1), output_type=types.GRAY, dtype=types.UINT16, **options
    )
    stored = fn.reshape(fn.squeeze(stored, axes=[2]), layout="")
    for name in ("depth_rows", "depth_columns"):
        stored = fn.transpose(
            fn.sequence_rearrange(stored, new_order=source(name, types.INT32, 1)), perm=[1, 0]
        )
    return stored


def _normalised(source: Inputs, pixels: Any, outputs: OutputOptions) -> Any:
    mean, std = source("mean", types.FLOAT, 1), source("std", types.FLOAT, 1)
    dtype = _PIXEL_TYPES.get(outputs.pixels, types.FLOAT)
    return fn.crop_mirror_normalize(pixels, mean=mean, std=std, dtype=dtype, output_layout="CHW")


def _colour_inputs(jobs: Sequence[Job], white: float, outputs: OutputOptions) -> dict[str, Any]:
    """``white`` is the value of a full channel where it is normalised. DALI's pairs are (y, x)."""
    renders = [job.render for job in jobs]
    regions = _singles([(r.view.top, r.view.left, r.view.bottom, r.view.right) for r in renders])
    mirrored = [render.view.is_mirrored for render in renders]
    regions[mirrored] = regions[mirrored][:, [0, 3, 2, 1]]  # A start beyond the end flips.
    normalisations = [LEVELS if outputs.pixels == "uint8" else r.normalisation for r in renders]
    return {
        "encoded": [job.encoded for job in jobs],
        "size": _singles([r.view.size[::-1] for r in renders]),
        "roi_start": _singles(regions[:, :2]),
        "roi_end": _singles(regions[:, 2:]),
        "filter": np.array([_FILTERS[r.filter] for r in renders], np.int32),
        "mean": _singles([one.mean for one in normalisations]) * np.float32(white),
        "std": _singles([one.std for one in normalisations]) * np.float32(white),
    }


def _singles(values: Any) -> Any:
    return np.ascontiguousarray(values, np.float32)
