"""Implements ``render="dali"``: all work after reading happens in DALI operators, on a GPU or on the CPU.

One pipeline decodes files, one uploads pixels that the host has decoded, and one for each kind of output
takes its images from either. No pipeline depends on what a step holds, and a step is divided into runs that
each fit ``Limit.GPU_BYTES``. So DALI needs no more of the card later than it claims at the start.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from nvidia.dali import backend
from nvidia.dali.plugin.pytorch import feed_ndarray, to_torch_type
from torch.utils.dlpack import from_dlpack

from dali_mm.core.pixels import GEOMETRY_CHANNELS, Pixels, pixel_type, shape_of_views
from dali_mm.core.render import VIEWS
from dali_mm.geometry.camera import Size
from dali_mm.media.depth import EncodedDepth
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.render.dali.images import ImageGraph
from dali_mm.render.dali.operators import IMAGES
from dali_mm.render.dali.patches import PatchGraph
from dali_mm.render.dali.views import ColourGraph, DepthInput, GeometryGraph
from dali_mm.render.decoder import FAILURES, Decoder, check_jpegs
from dali_mm.render.jobs import Job, Refusals, blank_job, by_output
from dali_mm.render.runner import MAX_GPU_BATCH, Runner
from dali_mm.util.limits import Limit

_Graph = ImageGraph | ColourGraph | GeometryGraph | PatchGraph

_VIEW_BYTES, _PATCH_BYTES, _GEOMETRY_BYTES = 96, 48, 64
"""The bytes that each graph's intermediate results take for one output pixel."""
_LAUNCHING_THREADS = 2
"""A GPU pipeline without a decoder only launches kernels, so it needs no more threads."""

_open_on_gpu: "WeakSet[OperatorRenderer]" = WeakSet()


class _Colours:
    """The colour of a step's views while it is being rendered."""

    def __init__(self, jobs: Sequence[Job], empty: Callable[..., torch.Tensor], dtype: torch.dtype) -> None:
        sizes = [job.render.size for job in jobs]
        self.jobs, self.left = jobs, set(range(len(jobs)))
        self.starts = [0, *accumulate(map(math.prod, sizes))]
        self.tensor = empty(shape_of_views(sizes, (3,)), dtype)
        self.of_image = {id(job.data): index for index, job in enumerate(jobs)}


class OperatorRenderer:
    """A ``Renderer`` that runs DALI graphs on GPU number ``gpu``, or on the CPU if that is None."""

    name = "dali"

    def __init__(self, recipe: ResolvedRecipe, threads: int, gpu: int | None) -> None:
        self._gpu, self._threads = gpu, threads
        self._device = "cpu" if gpu is None else "gpu"
        self._torch_device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._outputs, self._max_bytes = recipe.outputs, Limit.GPU_BYTES.maximum
        colour, self._picture_colour = recipe.augmentations.colour, recipe.augmentations.picture_colour
        self._colour_graph = ColourGraph(self._device, colour, turns=True, outputs=recipe.outputs)
        self._runners: dict[_Graph, Runner] = {}
        # The GPU decoders fall back on the CPU decoder, so that decoder can find the files that they refuse.
        self._decoder = Decoder()

    @property
    def pipeline(self) -> Any:
        """Returns the CPU decoder's pipeline. A graph would claim GPU memory that may never be used."""
        return self._decoder.pipeline

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, list[Future[Refusals]]]:
        """Returns the finished tensors and no futures.

        If the decoder refuses a file, it returns no tensors and one finished future that holds the refusals.
        """
        pixels: dict[str, torch.Tensor] = {}
        try:
            if self._gpu is None:  # Beside a GPU, this would slow the loader to the host's pace.
                check_jpegs(jobs, self._threads)
            elif jobs and not self._runners:
                self._claim_card(self._gpu)
            outputs = by_output(jobs)
            colours = _Colours(outputs.pop(VIEWS, []), self._empty, pixel_type(self._outputs))
            for name, output_jobs in outputs.items():
                pixels[name] = self._patches(output_jobs, colours)
            if colours.jobs:
                pixels |= self._views(colours)
        except FAILURES:
            refused: Future[Refusals] = Future()
            refused.set_result(self._decoder.refusals(jobs))
            if not refused.result():
                raise
            return {}, [refused]
        return pixels, []

    def close(self) -> None:
        """Drops all pipelines. The last renderer on a GPU also releases the pool that they all share."""
        for runner in (*self._runners.values(), self._decoder):
            runner.close()
        if self in _open_on_gpu:
            _open_on_gpu.discard(self)
            if not _open_on_gpu:
                backend.ReleaseUnusedMemory()

    def _claim_card(self, gpu: int) -> None:
        """Builds the decoder and fills DALI's pool, which cannot take memory back from torch's later."""
        _open_on_gpu.add(self)
        # The hardware decoder permanently keeps the share that it took of its first batch.
        self._run(ImageGraph(self._device, decodes=True), warm_up_jobs())
        backend.PreallocateDeviceMemory(int(self._max_bytes), gpu)

    def _views(self, colours: _Colours) -> dict[str, torch.Tensor]:
        """Returns the views' colour, geometry and rasters."""
        jobs, left = colours.jobs, sorted(colours.left)
        for indexes, images in self._images(
            [jobs[index] for index in left], lambda job: _colour_bytes(job, _VIEW_BYTES)
        ):
            self._colour(colours, [left[index] for index in indexes], images)
        pixels = {VIEWS: colours.tensor}
        if self._outputs.geometry and (posed := [job for job in jobs if job.render.geometry]):
            pixels |= self._geometry(posed)
        for name in jobs[0].rasters:  # They are decoded and sampled on the host.
            rasters = torch.from_numpy(np.stack([job.rasters[name] for job in jobs]))
            pixels[name] = rasters.to(self._torch_device)
        return pixels

    def _colour(self, colours: _Colours, indexes: Sequence[int], images: Any) -> None:
        """Renders some views, given the image of each."""
        jobs, graph = [colours.jobs[index] for index in indexes], self._colour_graph
        if any(job.render.image.jitter for job in jobs):
            graph = replace(graph, colour=self._picture_colour)
        (output,) = self._run(graph, jobs, {IMAGES: images})
        self._place_views(output, indexes, colours.starts, colours.tensor)
        colours.left.difference_update(indexes)

    def _geometry(self, jobs: Sequence[Job]) -> dict[str, torch.Tensor]:
        sizes, names = [job.render.size for job in jobs], self._outputs.geometry
        starts = [0, *accumulate(map(math.prod, sizes))]
        pixels = {
            name: self._empty(
                shape_of_views(sizes, (), GEOMETRY_CHANNELS[name]),
                torch.bool if name == "mask" else torch.float32,
            )
            for name in names
        }
        graph = GeometryGraph(self._device, self._outputs, depth_input(jobs))
        jobs = jobs if graph.depth == "encoded" else [job.with_decoded_depth() for job in jobs]
        for size in dict.fromkeys(sizes):
            own = [index for index, other in enumerate(sizes) if other == size]
            for indexes in self._runs(own, lambda index: _geometry_bytes(jobs[index])):
                outputs = self._run(graph, [jobs[index] for index in indexes])
                for name, output in zip(names, outputs, strict=True):
                    self._place_views(output, indexes, starts, pixels[name])
        return pixels

    def _place_views(
        self, output: Any, indexes: Sequence[int], starts: Sequence[int], target: torch.Tensor
    ) -> None:
        """Copies a run's views into ``target``, where view n begins after ``starts[n]`` pixels."""
        rows = target.view(starts[-1], -1)
        count = sum(starts[index + 1] - starts[index] for index in indexes)
        _place(self._tensor(output.as_reshaped_tensor([count, rows.shape[1]])), indexes, starts, rows)

    def _patches(self, jobs: Sequence[Job], colours: _Colours) -> torch.Tensor:
        """Returns one output's patches, a row for each. Views of the same images are rendered on the way."""
        patches, group = jobs[0].render.patches, jobs[0].render.renders_per_patch
        assert patches is not None
        graph = PatchGraph(
            self._device,
            replace(patches, frames=1),
            outputs=self._outputs,
            places=True,
            colour=self._picture_colour,
        )
        area, pixel_bytes = patches.side**2, _PATCH_BYTES + _VIEW_BYTES * bool(graph.colour)
        starts = [0, *accumulate(math.prod(job.render.size) // area for job in jobs[::group])]
        rows = self._empty((starts[-1], 3, patches.frames, area), pixel_type(self._outputs))

        def bytes_of(job: Job) -> float:
            view = colours.of_image.get(id(job.data))
            of_view = 0 if view is None else _colour_bytes(colours.jobs[view], _VIEW_BYTES)
            return _colour_bytes(job, pixel_bytes) + of_view

        # A picture fills all frames of its patches, and a video's frames take turns.
        for frame, target in enumerate(rows.split(patches.frames // group, dim=2)):
            own = jobs[frame::group]
            for indexes, images in self._images(own, bytes_of):
                run_jobs = [own[index] for index in indexes]
                (output,) = self._run(graph, run_jobs, {IMAGES: images})
                count = sum(starts[index + 1] - starts[index] for index in indexes)
                _place(self._tensor(output.as_reshaped_tensor([count, 3, 1, area])), indexes, starts, target)
                if all(id(job.data) in colours.of_image for job in run_jobs):
                    self._colour(colours, [colours.of_image[id(job.data)] for job in run_jobs], images)
        return rows.flatten(1)

    def _images(
        self, jobs: Sequence[Job], bytes_of: Callable[[Job], float]
    ) -> Iterator[tuple[list[int], Any]]:
        """Yields the indexes of the jobs of each run, with their decoded images on the device."""
        for decodes in (True, False):
            own = [index for index, job in enumerate(jobs) if job.is_decoded != decodes]
            for indexes in self._runs(own, lambda index: bytes_of(jobs[index])):
                yield (
                    indexes,
                    self._run(ImageGraph(self._device, decodes), [jobs[index] for index in indexes])[0],
                )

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

    def _run(self, graph: _Graph, jobs: Sequence[Job], more: dict[str, Any] | None = None) -> Sequence[Any]:
        if graph not in self._runners:
            has_decoder = getattr(graph, "decodes", False) or getattr(graph, "depth", None) == "encoded"
            threads = self._threads if has_decoder or self._gpu is None else _LAUNCHING_THREADS
            self._runners[graph] = Runner(graph, threads, self._gpu)
        return self._runners[graph].run(graph.inputs(jobs) | (more or {}))

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self._torch_device)

    def _tensor(self, output: Any) -> torch.Tensor:
        return from_dlpack(output) if self._gpu is None else copy_to_torch(output, self._torch_device)


def depth_input(jobs: Sequence[Job]) -> DepthInput:
    """Returns how the depth of a step's views is fed. It stays encoded only if it is so in every job."""
    depths = [job.depth for job in jobs if job.depth is not None]
    if depths and all(isinstance(depth, EncodedDepth) for depth in depths):
        return "encoded"
    return "float" if any(getattr(job.depth, "dtype", None) == "float32" for job in jobs) else "short"


def warm_up_jobs() -> list[Job]:
    """Returns the largest batch of files that a decoder takes, all of them small and blank."""
    blank = blank_job(Size(2, 2))
    return [replace(blank, data=blank.data.copy()) for _ in range(MAX_GPU_BATCH)]


def copy_to_torch(tensor: Any, device: torch.device) -> torch.Tensor:
    """Returns a DALI tensor's values in memory that torch owns.

    Freeing DALI's memory synchronises the whole device, which is forbidden during a CUDA graph capture.
    """
    copy = torch.empty(tensor.shape(), dtype=to_torch_type[tensor.dtype], device=device)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    feed_ndarray(tensor, copy, stream)
    if stream is not None:
        stream.synchronize()  # The copy must finish before DALI reuses its memory.
    return copy


def _place(values: torch.Tensor, indexes: Sequence[int], starts: Sequence[int], target: torch.Tensor) -> None:
    """Copies a run's values to their jobs' rows of ``target``, where job n begins at ``starts[n]``."""
    taken = 0
    for _, neighbours in groupby(enumerate(indexes), lambda pair: pair[1] - pair[0]):
        own = [index for _, index in neighbours]
        rows = target[starts[own[0]] : starts[own[-1] + 1]]
        rows.copy_(values[taken : taken + len(rows)])
        taken += len(rows)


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
