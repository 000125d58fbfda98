"""Implements ``render="host"``: a worker decodes each image, and runs the kernels on it at once."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.pixels import GEOMETRY_CHANNELS, Pixels, pixel_type, shape_of_views
from dali_mm.core.render import LEVELS, VIEWS, Normalisation, Render
from dali_mm.geometry.camera import Size
from dali_mm.recipe.sections import OutputOptions
from dali_mm.render.decoder import FAILURES
from dali_mm.render.host.buffers import BufferPool
from dali_mm.render.host.colour import finish_view, jittered_levels
from dali_mm.render.host.decoding import HostDecoder
from dali_mm.render.host.patches import on_canvas, write_patches
from dali_mm.render.host.points import unproject
from dali_mm.render.host.resample import resized
from dali_mm.render.host.simd import CARRIERS
from dali_mm.render.jobs import Job, Refusals, by_output
from dali_mm.util.threads import in_turn

_MAX_PIXELS_PER_TASK = 5_500_000
"""The most source pixels in one task of a worker, unless a single image has more."""
_MANY_IMAGES = 12
"""A task with so many has small images, for which a lone worker takes turns with planning."""


class _Output(NamedTuple):
    """A job, and the function that writes its result."""

    job: Job
    write: Callable[[NDArray[np.uint8]], None]
    """Writes the job's part of the output tensors, given its resized planes [3, H, W]."""


class HostRenderer:
    """A ``Renderer`` that writes pixels into pooled CPU memory on the threads of ``workers``."""

    name = "host"

    def __init__(self, outputs: OutputOptions, threads: int, workers: Executor, spare_batches: int) -> None:
        self._outputs, self._threads, self._workers = outputs, threads, workers
        self._first_decoder = HostDecoder()
        self._thread_local = threading.local()
        self._decoders = [self._first_decoder]
        self._pools: dict[str, BufferPool] = defaultdict(lambda: BufferPool(spare_batches))

    @property
    def pipeline(self) -> Any:
        """Returns the pipeline of a CPU decoder that no worker uses."""
        return self._first_decoder.pipeline

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, list[Future[Refusals]]]:
        """Allocates the output tensors, and returns them with the futures of the workers that fill them."""
        pixels: dict[str, torch.Tensor] = {}
        by_image: dict[int, list[_Output]] = defaultdict(list)
        for name, output_jobs in by_output(jobs).items():
            tensors, outputs = self._views(output_jobs) if name == VIEWS else self._patch_rows(output_jobs)
            pixels |= tensors
            for output in outputs:
                by_image[id(output.job.data)].append(output)
        chunks = self._chunks(list(by_image.values()))
        return pixels, [self._workers.submit(self._render_in_turn, chunk) for chunk in chunks]

    def close(self) -> None:
        """Drops the decoders' pipelines and frees the idle buffers."""
        for decoder in self._decoders:
            decoder.close()
        self.free_buffers()

    def free_buffers(self) -> None:
        """Frees the idle buffers, and the others when their batches are dropped."""
        while self._pools:
            self._pools.popitem()[1].clear()

    def _views(self, jobs: Sequence[Job]) -> tuple[Pixels, list[_Output]]:
        """Returns the views' unfilled tensors, and an ``_Output`` that fills them for each job."""
        sizes, posed = [job.render.size for job in jobs], [job for job in jobs if job.render.geometry]
        posed_sizes = [job.render.size for job in posed]
        colour = self._pools[VIEWS].take(shape_of_views(sizes, (3,)), CARRIERS[self._outputs.pixels])
        geometry = {
            name: self._pools[name].take(
                shape_of_views(posed_sizes, (), GEOMETRY_CHANNELS[name]),
                bool if name == "mask" else np.float32,
            )
            for name in (self._outputs.geometry if posed else ())
        }
        rasters = {
            name: self._pools[name].take((len(jobs), *example.shape), example.dtype)
            for name, example in jobs[0].rasters.items()
        }
        colours, maps = (
            _each_view(colour, sizes),
            {name: _each_view(geometry[name], posed_sizes) for name in geometry},
        )

        def write(index: int, posed_index: int, planes: NDArray[np.uint8]) -> None:
            job = jobs[index]
            render, stored = job.render, job.with_decoded_depth().depth
            # The kernels do not check bounds, so the shapes are checked here.
            if {planes.shape[1:], getattr(stored, "shape", planes.shape[1:])} != {sizes[index][::-1]}:
                raise ValueError(f"the colour and the depth of a view must be {sizes[index]}")
            finish_view(
                planes, render.adjustments, self._normalisation(render), colours[index].reshape(planes.shape)
            )
            if maps and render.geometry:
                assert isinstance(stored, np.ndarray)
                unproject(
                    stored, render.geometry, **{name: views[posed_index] for name, views in maps.items()}
                )
            for name, array in rasters.items():
                array[index] = job.rasters[name]

        tensors = {name: torch.from_numpy(array) for name, array in (geometry | rasters).items()}
        posed_indexes = [0, *accumulate(job.render.geometry is not None for job in jobs)]
        outputs = [
            _Output(job, partial(write, index, posed_indexes[index])) for index, job in enumerate(jobs)
        ]
        return {VIEWS: self._tensor(colour), **tensors}, outputs

    def _patch_rows(self, jobs: Sequence[Job]) -> tuple[Pixels, list[_Output]]:
        """Returns one output's unfilled tensor of patches, and an ``_Output`` that fills it for each job."""
        patches, renders_per_patch = jobs[0].render.patches, jobs[0].render.renders_per_patch
        assert patches is not None
        sizes = (job.render.size for job in jobs[::renders_per_patch])
        starts = [0, *accumulate(size.width * size.height // patches.side**2 for size in sizes)]
        shape = starts[-1], patches.values_per_patch
        rows = self._pools[jobs[0].render.output].take(shape, CARRIERS[self._outputs.pixels])

        def write(index: int, planes: NDArray[np.uint8]) -> None:
            group, frame = divmod(index, renders_per_patch)
            group_rows = rows[starts[group] : starts[group + 1]]
            render = jobs[index].render
            normalisation = self._normalisation(render)
            if render.via:
                planes = resized(planes, render.view.size, render.filter)
            if jitter := render.adjustments:
                planes = jittered_levels(planes, jitter)
            if render.canvas:
                planes = on_canvas(planes, render.canvas)
            write_patches(
                planes, patches, normalisation, group_rows, frame if renders_per_patch > 1 else None
            )

        outputs = [_Output(job, partial(write, index)) for index, job in enumerate(jobs)]
        return {jobs[0].render.output: self._tensor(rows)}, outputs

    def _normalisation(self, render: Render) -> Normalisation:
        """Returns the Render's normalisation, except that uint8 pixels always range from 0 to 255."""
        return LEVELS if self._outputs.pixels == "uint8" else render.normalisation

    def _tensor(self, pixels: NDArray[Any]) -> torch.Tensor:
        """Returns the array as a tensor of the recipe's pixel type, without a copy."""
        return torch.from_numpy(pixels).view(pixel_type(self._outputs))

    def _chunks(self, images: Sequence[list[_Output]]) -> Iterator[list[list[_Output]]]:
        """Splits a step's images into chunks that are small enough to occupy all workers."""
        chunk: list[list[_Output]] = []
        max_images = -(-len(images) // self._threads)  # The division rounds up.
        pixel_count = 0
        for outputs in images:
            width, height = outputs[0].job.source_size
            if chunk and (len(chunk) == max_images or pixel_count + width * height > _MAX_PIXELS_PER_TASK):
                yield chunk
                chunk, pixel_count = [], 0
            chunk.append(outputs)
            pixel_count += width * height
        if chunk:
            yield chunk

    def _render_in_turn(self, images: Sequence[Sequence[_Output]]) -> Refusals:
        with in_turn() if self._threads == 1 and len(images) >= _MANY_IMAGES else nullcontext():
            return self._render_chunk(images)

    def _render_chunk(self, images: Sequence[Sequence[_Output]]) -> Refusals:
        """Writes the outputs of these images, and returns the refusals of those that do not decode."""
        if not hasattr(self._thread_local, "decoder"):
            self._thread_local.decoder = HostDecoder()
            self._decoders.append(self._thread_local.decoder)
        decoder, refused = self._thread_local.decoder, Refusals()
        for outputs in images:
            jobs = [output.job for output in outputs]
            try:
                views = decoder.first_views(jobs)
            except FAILURES:
                if not (own := decoder.refusals(jobs)):
                    raise
                refused |= own
                continue
            for output, planes in zip(outputs, views, strict=True):
                output.write(planes)
        return refused


def _each_view(array: NDArray[Any], sizes: Sequence[Size]) -> list[NDArray[Any]]:
    """Returns the flat part of the array that belongs to each view."""
    starts, flat = [0, *accumulate(map(math.prod, sizes))], array.ravel()
    channels = len(flat) // starts[-1]
    return [flat[channels * start : channels * stop] for start, stop in pairwise(starts)]
