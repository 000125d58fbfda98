"""The DALI graphs that render views, each with the method that builds its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from nvidia.dali import fn, types

from dali_mm.geometry.camera import ray_tables
from dali_mm.geometry.view_map import nearest_of
from dali_mm.media.depth import EncodedDepth
from dali_mm.recipe.rasters import raster_kind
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
    resized,
    turned,
    unchanged,
)
from dali_mm.render.jobs import Job
from dali_mm.render.runner import Inputs

DepthInput = Literal["short", "float", "encoded"]
"""How depth is fed: as uint16, as float32, or as undecoded files.

A DALI input has a single type, so each form needs its own graph. Copying uint16 to the device takes half the
bytes of float32.
"""
_RASTER_TYPES = {"mask": (types.BOOL, 2), "labels": (types.INT32, 2), "normals": (types.FLOAT, 3)}
"""The DALI type and the number of axes of each kind of raster."""


@dataclass(frozen=True, slots=True)
class ColourGraph:
    """The graph that renders the colour of views. Operators that the options do not need are left out."""

    device: str
    colour: ColourOptions | None
    turns: bool
    hook: Hook = unchanged
    outputs: OutputOptions = DEFAULT_OUTPUTS
    decodes: bool = False
    """Whether the graph decodes the input ``encoded`` itself."""

    def __call__(self, source: Inputs) -> list[Any]:
        """Builds the operators, and returns a list that holds the node of the colour."""
        pixels = resized(source, self.device, decodes=self.decodes)
        if self.turns:
            pixels = turned(source, pixels)
        pixels = self.hook(pixels, "views")
        if self.colour is not None:
            pixels = augmented(source, pixels, self.colour, self.device)
        return [normalised(source, pixels, self.outputs)]

    def inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        """Returns the arrays to feed to the graph for these jobs, by input name, apart from the images."""
        inputs = colour_inputs(jobs, 1 if self.colour else 255, self.outputs)
        if self.turns:
            inputs["angle"] = angles(jobs)
        if self.colour is not None:
            inputs |= augmentation_inputs([job.render.adjustments for job in jobs], self.colour)
        return inputs


@dataclass(frozen=True, slots=True)
class GeometryGraph:
    """The graph that renders the depth, mask and points that ``outputs`` asks for."""

    device: str
    outputs: OutputOptions = DEFAULT_OUTPUTS
    depth: DepthInput = "float"

    def __call__(self, source: Inputs) -> list[Any]:
        """Returns a node for each name in ``outputs.geometry``. Depth and points are in metres."""
        moved = on_device(source, self.device)
        if self.depth == "encoded":
            stored = _decoded_depth(source, self.device)
        else:
            stored = moved("depth", types.FLOAT if self.depth == "float" else types.UINT16, 2)
        metres = stored / moved("depth_scale", types.FLOAT, 0)
        nodes = {}
        if self.outputs.geometry != ("points",):
            nodes["mask"] = (metres > 0.0) & (metres < moved("far", types.FLOAT, 0))
            nodes["depth"] = metres * nodes["mask"]
        if "points" in self.outputs.geometry:
            rays = moved("ray_rows", types.FLOAT, 3) + moved("ray_columns", types.FLOAT, 3)
            nodes["points"] = rays * fn.expand_dims(metres, axes=2) + moved("origin", types.FLOAT, 1)
        return [nodes[name] for name in self.outputs.geometry]

    def inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        """Returns the inputs that some output depends on.

        DALI removes unused inputs from the graph, and then refuses data that is fed to them.
        """
        geometries = [job.render.geometry for job in jobs if job.render.geometry]
        depths = [job.depth for job in jobs]
        inputs = {"depth_scale": as_float32([geometry.coding.scale for geometry in geometries])}
        if self.depth == "encoded":
            files = [depth for depth in depths if isinstance(depth, EncodedDepth)]
            inputs["depth"] = [file.encoded for file in files]
            nearest = nearest_of([file.view for file in files])
            inputs["depth_rows"], inputs["depth_columns"] = (indexes.astype(np.int32) for indexes in nearest)
        else:
            inputs["depth"] = [*map(as_float32, depths)] if self.depth == "float" else depths
        if self.outputs.geometry != ("points",):
            inputs["far"] = as_float32([geometry.coding.far for geometry in geometries])
        if "points" in self.outputs.geometry:
            rows, columns, origins = ray_tables(
                [geometry.camera for geometry in geometries], [geometry.pose for geometry in geometries]
            )
            inputs |= {
                "ray_rows": as_float32(rows[:, :, None]),
                "ray_columns": as_float32(columns[:, None]),
            }
            inputs["origin"] = as_float32(origins)
        return inputs


@dataclass(frozen=True, slots=True)
class ViewGraph:
    """The colour, the geometry and the rasters of views in one graph, for a plain pipeline."""

    colour: ColourGraph
    rasters: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the graph's outputs after the first, which is the colour."""
        return (*self.colour.outputs.geometry, *self.rasters)

    def __call__(self, source: Inputs) -> list[Any]:
        """Builds the operators, and returns the colour node followed by a node for each of ``names``."""
        nodes = [node for graph in self._graphs for node in graph(source)]
        # Like most depth, rasters are decoded and sampled on the host.
        moved = on_device(source, self.colour.device)
        return nodes + [moved(name, *_RASTER_TYPES[raster_kind(name)]) for name in self.rasters]

    def inputs(self, jobs: Sequence[Job]) -> dict[str, Any]:
        """Returns the arrays to feed to the graph for these jobs, by input name, apart from the images."""
        inputs = {name: values for graph in self._graphs for name, values in graph.inputs(jobs).items()}
        return inputs | {name: [job.rasters[name] for job in jobs] for name in self.rasters}

    @property
    def _graphs(self) -> list[ColourGraph | GeometryGraph]:
        colour = self.colour
        return [colour, GeometryGraph(colour.device, colour.outputs)] if colour.outputs.geometry else [colour]


def _decoded_depth(source: Inputs, device: str) -> Any:
    """Returns a node that decodes depth files and samples each view from them.

    Rows and columns are selected by index, because DALI's nearest-neighbour resize is not exact.
    """
    options: dict[str, Any] = {"device": "cpu", "adjust_orientation": False}
    if device == "gpu":  # This decoder never sees a JPEG, so it needs none of the memory for those.
        options |= {
            "device": "mixed",
            "hw_decoder_load": 0,
            "device_memory_padding": 0,
            "host_memory_padding": 0,
        }
    stored = fn.decoders.image(
        source("depth", types.UINT8, 1), output_type=types.GRAY, dtype=types.UINT16, **options
    )
    stored = fn.reshape(fn.squeeze(stored, axes=[2]), layout="")
    for name in ("depth_rows", "depth_columns"):
        stored = fn.transpose(
            fn.sequence_rearrange(stored, new_order=source(name, types.INT32, 1)), perm=[1, 0]
        )
    return stored
