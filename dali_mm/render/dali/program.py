"""Works out which graphs render a step, what they are fed and where their results go, without any device.

One graph decodes files, one uploads pixels that the host has decoded, and one for each kind of output takes
its images from either. No graph depends on what a step holds, and a step is divided into runs that each fit
``Limit.GPU_BYTES``. So DALI needs no more of the card later than it claims at the start.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.pixels import GEOMETRY_CHANNELS, Pixels, pixel_type, shape_of_views
from dali_mm.core.render import VIEWS
from dali_mm.media.depth import EncodedDepth
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.render.dali.images import ImageGraph
from dali_mm.render.dali.patches import PatchGraph
from dali_mm.render.dali.views import ColourGraph, DepthInput, GeometryGraph
from dali_mm.render.jobs import Job, by_output
from dali_mm.render.runner import MAX_GPU_BATCH
from dali_mm.util.limits import Limit

Graph = ImageGraph | ColourGraph | GeometryGraph | PatchGraph

_VIEW_BYTES, _PATCH_BYTES, _GEOMETRY_BYTES = 96, 48, 64
"""The bytes that each graph's intermediate results take for one output pixel."""


class Target(NamedTuple):
    """Where one output of a run is copied to."""

    name: str
    row: tuple[int, ...]
    """The shape of a row of that tensor. A row is a pixel of a view, or a patch as [3, frames, area]."""
    stretches: list[tuple[int, int]]
    """The output fills the rows from each start up to its stop."""
    frames: slice | None = None
    """The frames of the patches, each of which gets the whole output."""


class Run(NamedTuple):
    """One run of a graph. That of an ``ImageGraph`` has no targets, and gives the next runs their images."""

    graph: Graph
    inputs: dict[str, Any]
    targets: Sequence[Target] = ()


class Program(NamedTuple):
    """All that is left to do for a step's pixels."""

    tensors: dict[str, tuple[tuple[int, ...], torch.dtype]]
    """The shape and the type of each tensor that the runs fill."""
    runs: list[Run]
    rasters: dict[str, NDArray[Any]]
    """They are decoded and sampled on the host."""

    def pixels(self, device: torch.device) -> Pixels:
        """Returns the step's tensors, of which only the rasters hold their values."""
        pixels = {name: torch.from_numpy(array).to(device) for name, array in self.rasters.items()}
        for name, (shape, dtype) in self.tensors.items():
            pixels[name] = torch.empty(shape, dtype=dtype, device=device)
        return pixels


def program_of(jobs: Sequence[Job], recipe: ResolvedRecipe, device: torch.device) -> Program:
    """Returns the program that renders the jobs on that device."""
    outputs = by_output(jobs)
    writer = _Writer(recipe, "cpu" if device.type == "cpu" else "gpu", outputs.pop(VIEWS, []))
    for name, own in outputs.items():
        writer.add_patches(name, own)
    writer.add_views()
    return writer.program


class _Writer:
    """Adds the runs of a step to its program. ``views`` are the jobs of its views."""

    def __init__(self, recipe: ResolvedRecipe, device: str, views: Sequence[Job]) -> None:
        self.program = Program({}, [], {})
        self._device, self._outputs, self._augmentations = device, recipe.outputs, recipe.augmentations
        self._max_bytes = Limit.GPU_BYTES.maximum
        self._views, self._views_left = views, set(range(len(views)))
        self._view_starts = _starts(math.prod(job.render.size) for job in views)
        self._view_of_image = {id(job.data): index for index, job in enumerate(views)}

    def add_patches(self, name: str, jobs: Sequence[Job]) -> None:
        """Adds one output's patches, a row for each. Views of the same images are rendered on the way."""
        patches, group = jobs[0].render.patches, jobs[0].render.renders_per_patch
        assert patches is not None
        colour = self._augmentations.picture_colour
        graph = PatchGraph(
            self._device, replace(patches, frames=1), outputs=self._outputs, places=True, colour=colour
        )
        area, pixel_bytes = patches.side**2, _PATCH_BYTES + _VIEW_BYTES * bool(colour)
        starts, row = (
            _starts(math.prod(job.render.size) // area for job in jobs[::group]),
            (3, patches.frames, area),
        )
        self.program.tensors[name] = (starts[-1], math.prod(row)), pixel_type(self._outputs)

        def bytes_of(job: Job) -> float:
            view = self._view_of_image.get(id(job.data))
            of_view = 0 if view is None else _colour_bytes(self._views[view], _VIEW_BYTES)
            return _colour_bytes(job, pixel_bytes) + of_view

        for frame in range(group):  # A picture fills all frames of its patches, and a video's take turns.
            own, frames = jobs[frame::group], slice(None) if group == 1 else slice(frame, frame + 1)
            for indexes in self._with_images(own, bytes_of):
                run_jobs = [own[index] for index in indexes]
                self._add(graph, run_jobs, Target(name, row, _stretches(indexes, starts), frames))
                if all(id(job.data) in self._view_of_image for job in run_jobs):
                    self._add_colour([self._view_of_image[id(job.data)] for job in run_jobs])

    def add_views(self) -> None:
        """Adds the colour of the views that are left, and the geometry and the rasters of all."""
        jobs, left = self._views, sorted(self._views_left)
        if not jobs:
            return
        shape = shape_of_views([job.render.size for job in jobs], (3,))
        self.program.tensors[VIEWS] = shape, pixel_type(self._outputs)
        for indexes in self._with_images(
            [jobs[index] for index in left], lambda job: _colour_bytes(job, _VIEW_BYTES)
        ):
            self._add_colour([left[index] for index in indexes])
        if self._outputs.geometry and (posed := [job for job in jobs if job.render.geometry]):
            self._add_geometry(posed)
        for name in jobs[0].rasters:
            self.program.rasters[name] = np.stack([job.rasters[name] for job in jobs])

    def _add_colour(self, indexes: Sequence[int]) -> None:
        jobs, kinds = [self._views[index] for index in indexes], self._augmentations
        colour = kinds.picture_colour if any(job.render.image.jitter for job in jobs) else kinds.colour
        graph = ColourGraph(self._device, colour, turns=True, outputs=self._outputs)
        self._add(graph, jobs, Target(VIEWS, (3,), _stretches(indexes, self._view_starts)))
        self._views_left.difference_update(indexes)

    def _add_geometry(self, jobs: Sequence[Job]) -> None:
        sizes, names = [job.render.size for job in jobs], self._outputs.geometry
        starts = _starts(map(math.prod, sizes))
        for name in names:
            dtype = torch.bool if name == "mask" else torch.float32
            self.program.tensors[name] = shape_of_views(sizes, (), GEOMETRY_CHANNELS[name]), dtype
        graph = GeometryGraph(self._device, self._outputs, depth_input(jobs))
        jobs = jobs if graph.depth == "encoded" else [job.with_decoded_depth() for job in jobs]
        for size in dict.fromkeys(sizes):
            own = [index for index, other in enumerate(sizes) if other == size]
            for indexes in self._runs(own, lambda index: _geometry_bytes(jobs[index])):
                stretches = _stretches(indexes, starts)
                targets = (Target(name, (math.prod(GEOMETRY_CHANNELS[name]),), stretches) for name in names)
                self._add(graph, [jobs[index] for index in indexes], *targets)

    def _with_images(self, jobs: Sequence[Job], bytes_of: Callable[[Job], float]) -> Iterator[list[int]]:
        """Yields the indexes of the jobs of each run, after adding the run that gives their images."""
        for decodes in (True, False):
            own = [index for index, job in enumerate(jobs) if job.is_decoded != decodes]
            for indexes in self._runs(own, lambda index: bytes_of(jobs[index])):
                self._add(ImageGraph(self._device, decodes), [jobs[index] for index in indexes])
                yield indexes

    def _add(self, graph: Graph, jobs: Sequence[Job], *targets: Target) -> None:
        self.program.runs.append(Run(graph, graph.inputs(jobs), targets))

    def _runs(self, indexes: Sequence[int], bytes_of: Callable[[int], float]) -> Iterator[list[int]]:
        """Divides jobs into runs that fit DALI's share of the card. A job that does not fit runs alone."""
        run: list[int] = []
        total = 0.0
        for index in indexes:
            needed = bytes_of(index)
            if run and (total + needed > self._max_bytes or len(run) == MAX_GPU_BATCH):
                yield run
                run, total = [], 0
            run.append(index)
            total += needed
        if run:
            yield run


def depth_input(jobs: Sequence[Job]) -> DepthInput:
    """Returns how the depth of a step's views is fed. It stays encoded only if it is so in every job."""
    depths = [job.depth for job in jobs if job.depth is not None]
    if depths and all(isinstance(depth, EncodedDepth) for depth in depths):
        return "encoded"
    return "float" if any(getattr(job.depth, "dtype", None) == "float32" for job in jobs) else "short"


def _starts(counts: Iterable[int]) -> list[int]:
    return [0, *accumulate(counts)]


def _stretches(indexes: Sequence[int], starts: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the rows of these jobs, where job n begins at ``starts[n]``. Neighbours share a stretch."""
    stretches: list[tuple[int, int]] = []
    for index in indexes:
        follows = stretches and stretches[-1][1] == starts[index]
        stretches.append((stretches.pop()[0] if follows else starts[index], starts[index + 1]))
    return stretches


def _colour_bytes(job: Job, pixel_bytes: int) -> float:
    """Estimates the memory for a job: its image twice, the floats inside two resizes, and its output."""
    sizes = job.source_size, job.render.first_view.size, job.render.size
    source, first, last = map(math.prod, sizes)
    return (
        6 * source
        + 12 * (math.sqrt(source * first) + math.sqrt(first * last))
        + 6 * first
        + pixel_bytes * last
    )


def _geometry_bytes(job: Job) -> float:
    depth = job.render.geometry and job.render.geometry.depth
    decoded = 6 * math.prod(depth.size) if depth and isinstance(job.depth, EncodedDepth) else 0
    return decoded + _GEOMETRY_BYTES * math.prod(job.render.size)
