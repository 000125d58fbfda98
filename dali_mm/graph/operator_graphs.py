"""The operator graphs of views and of pictures, each beside the function that fills its inputs.

``device`` is ``"gpu"`` or ``"cpu"`` and changes nothing but where the operators run. Named arguments (sizes,
regions, matrices) stay on the CPU, as DALI demands; arrays that take part in arithmetic are moved.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_mm.core.render import Patches
from dali_mm.geometry.camera import ray_tables
from dali_mm.graph.jitter_graph import jitter_inputs, jittered
from dali_mm.graph.jobs import Job
from dali_mm.graph.runner import decoded, source

_FILTERS = {"cubic": int(types.INTERP_CUBIC), "lanczos": int(types.INTERP_LANCZOS3)}


@dataclass(frozen=True, slots=True)
class ViewGraph:
    """Gives colour, depth, mask and points. Operators that a recipe has no use for are left out."""

    device: str
    jitters: bool
    turns: bool

    def __call__(self) -> list[Any]:
        pixels = _resized(self.device)
        if self.turns:
            pixels = fn.rotate(pixels, angle=source("angle", types.FLOAT, 0), interp_type=types.INTERP_NN)
        if self.jitters:
            pixels = jittered(pixels * (1 / 255), self.device)
        return [_normalised(pixels), *self._geometry()]

    def _geometry(self) -> list[Any]:
        def moved(name: str, dtype: Any, ndim: int) -> Any:
            node = source(name, dtype, ndim)
            return node.gpu() if self.device == "gpu" else node

        metres = moved("depth", types.UINT16, 2) / moved("depth_scale", types.FLOAT, 0)
        mask = (metres > 0.0) & (metres < moved("far", types.FLOAT, 0))
        rays = moved("ray_rows", types.FLOAT, 3) + moved("ray_columns", types.FLOAT, 3)
        points = rays * fn.expand_dims(metres, axes=2) + moved("origin", types.FLOAT, 1)
        return [metres * mask, mask, points]

    def inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        geometries = [job.render.geometry for job in jobs if job.render.geometry]
        rows, columns, origins = zip(*(ray_tables(one.camera, one.pose) for one in geometries), strict=True)
        inputs = _colour_inputs(jobs, white=1 if self.jitters else 255) | {
            "depth": [job.depth for job in jobs],
            "depth_scale": _singles([one.depth.coding.scale for one in geometries]),
            "far": _singles([one.depth.coding.far for one in geometries]),
            "ray_rows": _singles(rows)[:, :, None, :],
            "ray_columns": _singles(columns)[:, None, :, :],
            "origin": _singles(origins),
        }
        if self.turns:
            inputs["angle"] = _singles([90 * job.render.view.turn for job in jobs])
        if self.jitters:
            inputs |= jitter_inputs([job.render.jitter for job in jobs])
        return inputs


@dataclass(frozen=True, slots=True)
class PictureGraph:
    """Gives each picture's patches, as [patches, 3, frames * side * side]."""

    device: str
    patches: Patches

    def __call__(self) -> list[Any]:
        blocks = fn.reshape(
            _normalised(_resized(self.device)), shape=source("blocks", types.INT32, 1), layout=""
        )
        ordered = fn.transpose(blocks, perm=[1, 4, 2, 5, 0, 3, 6])
        rows = fn.reshape(ordered, shape=[-1, 3, self.patches.side**2])
        return [fn.cat(*[rows] * self.patches.frames, axis=2)]

    def inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        side, merge = self.patches.side, self.patches.merge
        sizes = [job.render.view.size for job in jobs]
        blocks = [(3, h // (side * merge), merge, side, w // (side * merge), merge, side) for w, h in sizes]
        return _colour_inputs(jobs, white=255) | {"blocks": np.array(blocks, np.int32)}


def _resized(device: str) -> Any:
    """To uint8, since the filters overshoot and a float output is not clamped."""
    return fn.resize(
        decoded(device),
        size=source("size", types.FLOAT, 1),
        roi_start=source("roi_start", types.FLOAT, 1),
        roi_end=source("roi_end", types.FLOAT, 1),
        interp_type=fn.cast(source("filter", types.INT32, 0), dtype=types.INTERP_TYPE),
        antialias=True,
        dtype=types.UINT8,
    )


def _normalised(pixels: Any) -> Any:
    mean, std = source("mean", types.FLOAT, 1), source("std", types.FLOAT, 1)
    return fn.crop_mirror_normalize(pixels, mean=mean, std=std, dtype=types.FLOAT, output_layout="CHW")


def _colour_inputs(jobs: Sequence[Job], white: float) -> dict[str, Any]:
    """``white`` is the value of a full channel where it is normalised. DALI's pairs are (y, x)."""
    renders = [job.render for job in jobs]
    regions = _singles([(r.view.top, r.view.left, r.view.bottom, r.view.right) for r in renders])
    # DALI hangs on a region that is not finite, and crashes on one that misses the image.
    if not (np.isfinite(regions).all() and all(r.view.part_inside(r.image.size) for r in renders)):
        raise ValueError(f"a view's region does not meet its image: {regions}")
    return {
        "encoded": [job.encoded for job in jobs],
        "size": _singles([r.view.size[::-1] for r in renders]),
        "roi_start": _singles(regions[:, :2]),
        "roi_end": _singles(regions[:, 2:]),
        "filter": np.array([_FILTERS[r.filter] for r in renders], np.int32),
        "mean": _singles([r.normalisation.mean for r in renders]) * np.float32(white),
        "std": _singles([r.normalisation.std for r in renders]) * np.float32(white),
    }


def _singles(values: Any) -> Any:
    return np.ascontiguousarray(values, np.float32)
