"""``render="host"``: DALI decodes on the CPU, and kernels on threads read its outputs in place."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, wait
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.format import Pixels, ViewTensors
from dali_mm.graph.buffers import BufferPool
from dali_mm.graph.decoder import Decoder
from dali_mm.graph.jobs import Job, by_encoder
from dali_mm.graph.kernels.colour import finish_view
from dali_mm.graph.kernels.patches import write_patches
from dali_mm.graph.kernels.points import unproject
from dali_mm.graph.kernels.resample import Resampler

_JOBS_PER_THREAD = 4
"""Images decoded at a time. Few, so that they are still in the cache when the kernels read them."""


class HostRenderer:
    def __init__(self, threads: int, workers: Executor, spare_batches: int) -> None:
        self._workers, self._chunk = workers, _JOBS_PER_THREAD * threads
        self._decoder = Decoder(threads)
        self._started: list[Future[None]] = []
        self._pools: dict[str, BufferPool] = defaultdict(lambda: BufferPool(spare_batches))

    @property
    def pipeline(self) -> Any:
        return self._decoder.pipeline

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, list[Future[None]]]:
        self._started = []
        groups = by_encoder(jobs)
        views = self._views(groups.pop("views")) if "views" in groups else None
        return Pixels(views, **{name: self._patch_rows(own) for name, own in groups.items()}), self._started

    def close(self) -> None:
        self._decoder.close()
        for pool in self._pools.values():
            pool.clear()

    def _views(self, jobs: Sequence[Job]) -> ViewTensors:
        count, (width, height) = len(jobs), jobs[0].render.view.turned_size
        colour = self._pools["colour"].take((count, 3, height, width), np.float32)
        depth = self._pools["depth"].take((count, height, width), np.float32)
        mask = self._pools["mask"].take((count, height, width), np.bool_)
        points = self._pools["points"].take((count, height, width, 3), np.float32)

        def finish(index: int, planes: NDArray[np.uint8]) -> None:
            render, stored = jobs[index].render, jobs[index].depth
            # The kernels check no bounds.
            if (
                render.geometry is None
                or stored is None
                or not planes.shape[1:] == stored.shape == (height, width)
            ):
                raise ValueError(f"the views of a step must all have depth and be {width}x{height}")
            finish_view(planes, render.jitter, render.normalisation, colour[index])
            unproject(stored, render.geometry, depth[index], mask[index], points[index])

        self._each(jobs, finish)
        return ViewTensors(*map(torch.from_numpy, (colour, depth, mask, points)))

    def _patch_rows(self, jobs: Sequence[Job]) -> torch.Tensor:
        patches, together = jobs[0].render.patches, jobs[0].render.together
        assert patches is not None
        sizes = (job.render.view.size for job in jobs[::together])
        starts = [0, *accumulate(size.width * size.height // patches.side**2 for size in sizes)]
        rows = self._pools[jobs[0].render.encoder].take((starts[-1], patches.row_length), np.float32)

        def finish(index: int, planes: NDArray[np.uint8]) -> None:
            run, frame = divmod(index, together)
            own, normalisation = rows[starts[run] : starts[run + 1]], jobs[index].render.normalisation
            write_patches(planes, patches, normalisation, own, frame if together > 1 else None)

        self._each(jobs, finish)
        return torch.from_numpy(rows)

    def _each(self, jobs: Sequence[Job], finish: Callable[[int, NDArray[np.uint8]], None]) -> None:
        """Decodes a chunk of jobs while the workers resample and finish the chunk before it."""

        def work(index: int, resampler: Resampler, window: NDArray[np.uint8]) -> None:
            finish(index, resampler(window))

        for start in range(0, len(jobs), self._chunk):
            chunk = jobs[start : start + self._chunk]
            resamplers = [Resampler(j.render.image.size, j.render.view, j.render.filter) for j in chunk]
            wait(self._started[-3 * self._chunk : -2 * self._chunk])  # Decoded images must not pile up.
            with self._decoder.blame(jobs[start:]):
                windows = self._decoder.decode(
                    chunk, [r.start for r in resamplers], [r.end for r in resamplers]
                )
            for index, pair in enumerate(zip(resamplers, windows, strict=True), start):
                self._started.append(self._workers.submit(work, index, *pair))
