"""``render="host"``: a worker has DALI decode a few images, and runs the kernels on them in place."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.render import LEVELS, VIEWS, Normalisation, Render
from dali_mm.recipe.sections import OutputOptions
from dali_mm.render.decoder import FAILURES, Decoder
from dali_mm.render.host.buffers import BufferPool
from dali_mm.render.host.colour import finish_view
from dali_mm.render.host.patches import write_patches
from dali_mm.render.host.points import unproject
from dali_mm.render.host.resample import Resampler
from dali_mm.render.host.simd import CARRIERS
from dali_mm.render.jobs import Job, Refusals, by_output

_CHANNELS = {"depth": (), "mask": (), "points": (3,)}
_PIXELS_AT_ONCE = 5_500_000
"""In one call to DALI. Fewer would mean more calls; more would leave the cache, and come as fresh pages."""


class _Output(NamedTuple):
    job: Job
    write: Callable[[NDArray[np.uint8]], None]
    """Takes the resized planes."""


class HostRenderer:
    def __init__(self, outputs: OutputOptions, threads: int, workers: Executor, spare_batches: int) -> None:
        self._outputs, self._threads, self._workers = outputs, threads, workers
        self._first, self._own = Decoder(), threading.local()
        self._decoders = [self._first]
        self._pools: dict[str, BufferPool] = defaultdict(lambda: BufferPool(spare_batches))

    @property
    def pipeline(self) -> Any:
        return self._first.pipeline

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, list[Future[Refusals]]]:
        pixels: dict[str, torch.Tensor] = {}
        by_image: dict[int, list[_Output]] = defaultdict(list)
        for name, named_jobs in by_output(jobs).items():
            tensors, outputs = self._views(named_jobs) if name == VIEWS else self._patch_rows(named_jobs)
            pixels |= tensors
            for output in outputs:
                by_image[id(output.job.encoded)].append(output)
        chunks = self._chunks(list(by_image.values()))
        return pixels, [self._workers.submit(self._work, chunk) for chunk in chunks]

    def close(self) -> None:
        for decoder in self._decoders:
            decoder.close()
        for pool in self._pools.values():
            pool.clear()

    def _views(self, jobs: Sequence[Job]) -> tuple[Pixels, list[_Output]]:
        count, (width, height) = len(jobs), jobs[0].render.view.turned_size
        colour = self._pools[VIEWS].take((count, 3, height, width), CARRIERS[self._outputs.pixels])
        geometry = {
            name: self._pools[name].take(
                (count, height, width, *_CHANNELS[name]), bool if name == "mask" else np.float32
            )
            for name in self._outputs.geometry
        }

        def write(index: int, planes: NDArray[np.uint8]) -> None:
            render, stored = jobs[index].render, jobs[index].depth
            # The kernels check no bounds.
            if not (
                render.geometry
                and isinstance(stored, np.ndarray)
                and planes.shape[1:] == stored.shape == (height, width)
            ):
                raise ValueError(f"the views of a step must all have depth and be {width}x{height}")
            finish_view(planes, render.jitter, self._normalisation(render), colour[index])
            if geometry:
                unproject(stored, render.geometry, **{name: array[index] for name, array in geometry.items()})

        tensors = {name: torch.from_numpy(array) for name, array in geometry.items()}
        outputs = [_Output(job, partial(write, index)) for index, job in enumerate(jobs)]
        return {VIEWS: self._tensor(colour), **tensors}, outputs

    def _patch_rows(self, jobs: Sequence[Job]) -> tuple[Pixels, list[_Output]]:
        patches, together = jobs[0].render.patches, jobs[0].render.together
        assert patches is not None
        sizes = (job.render.view.size for job in jobs[::together])
        starts = [0, *accumulate(size.width * size.height // patches.side**2 for size in sizes)]
        shape = starts[-1], patches.row_length
        rows = self._pools[jobs[0].render.output].take(shape, CARRIERS[self._outputs.pixels])

        def write(index: int, planes: NDArray[np.uint8]) -> None:
            run, frame = divmod(index, together)
            own, normalisation = rows[starts[run] : starts[run + 1]], self._normalisation(jobs[index].render)
            write_patches(planes, patches, normalisation, own, frame if together > 1 else None)

        outputs = [_Output(job, partial(write, index)) for index, job in enumerate(jobs)]
        return {jobs[0].render.output: self._tensor(rows)}, outputs

    def _normalisation(self, render: Render) -> Normalisation:
        return LEVELS if self._outputs.pixels == "uint8" else render.normalisation

    def _tensor(self, pixels: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(pixels).view(pixel_type(self._outputs))

    def _chunks(self, images: Sequence[list[_Output]]) -> Iterator[list[list[_Output]]]:
        """Small enough for one step to occupy all workers."""
        chunk: list[list[_Output]] = []
        most, pixels = -(-len(images) // self._threads), 0
        for outputs in images:
            width, height = outputs[0].job.render.image.size
            if chunk and (len(chunk) == most or pixels + width * height > _PIXELS_AT_ONCE):
                yield chunk
                chunk, pixels = [], 0
            chunk.append(outputs)
            pixels += width * height
        yield from [chunk] * bool(chunk)

    def _work(self, images: Sequence[Sequence[_Output]]) -> Refusals:
        """Decodes each image once, and of it only the window that its outputs read."""
        if not hasattr(self._own, "decoder"):
            self._own.decoder = Decoder()
            self._decoders.append(self._own.decoder)
        renders = [[output.job.render for output in outputs] for outputs in images]
        resamplers = [[Resampler(r.image.size, r.view, r.filter) for r in own] for own in renders]
        starts = [tuple(map(min, zip(*(one.start for one in own), strict=True))) for own in resamplers]
        ends = [tuple(map(max, zip(*(one.end for one in own), strict=True))) for own in resamplers]
        try:
            windows = self._own.decoder.decode([outputs[0].job for outputs in images], starts, ends)
        except FAILURES:
            refused: Refusals = self._own.decoder.refusals([one.job for outputs in images for one in outputs])
            if not refused:
                raise
            return refused
        for outputs, own, window, start in zip(images, resamplers, windows, starts, strict=True):
            for output, resampler in zip(outputs, own, strict=True):
                output.write(resampler(window, *start))
        return {}
