"""Renders views and pictures in one pipeline that fetches its own inputs, for use with a stock DALI iterator.

All inputs of a pipeline have the same batch size, and the iterator needs a single shape in each output. So
views or pictures, whichever are fewer, are padded with blank images, which are removed when the step is
packed.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types

from dali_mm.core.pixels import Pixels
from dali_mm.core.render import VIEWS, Render
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.geometry.turns import turn_size
from dali_mm.media.colour import as_ppm
from dali_mm.media.header import load_as_stored, open_image
from dali_mm.render.codecs import building
from dali_mm.render.dali.patches import PatchGraph
from dali_mm.render.dali.views import ViewGraph
from dali_mm.render.jobs import Job, blank_job, by_output
from dali_mm.render.runner import MAX_BATCH, prefixed

_MAX_GPU_IMAGES = 2048
"""A step is one batch here, so a GPU's usual largest batch would be too small."""
FIRST_BATCH = {"cpu": 1, "gpu": 64}
"""The first batch is padded to this size, because the hardware decoder keeps the share that it took of it."""


class SelfFedPipeline(Pipeline):
    """A DALI pipeline that gets its inputs from a callback.

    ``next_step`` takes DALI's iteration count and returns the number and the jobs of the next step. It is
    called on the iterator's thread.
    """

    def __init__(
        self,
        views: ViewGraph | None,
        pictures: PatchGraph | None,
        next_step: Callable[[int], tuple[int, Sequence[Job]]],
        *,
        num_threads: int,
        device_id: int | None,
        seed: int,
    ) -> None:
        self._is_on_gpu = device_id is not None
        max_batch = _MAX_GPU_IMAGES if self._is_on_gpu else MAX_BATCH
        self._was_built = False
        super().__init__(max_batch, num_threads, device_id, seed=seed)
        self._graphs = {"views.": views, "pictures.": pictures}
        feed = _Feed(self._graphs, next_step, FIRST_BATCH["gpu" if self._is_on_gpu else "cpu"], max_batch)
        self._view_outputs = ("colour", *views.names) if views else ()
        self.output_map = ["step", *self._view_outputs]
        if pictures:
            self.output_map.append("patches")
        with self:
            outputs = [feed.source("step", types.INT64, 0)]
            for prefix, graph in self._graphs.items():
                if graph:
                    outputs += graph(prefixed(feed.source, prefix))
            self.set_outputs(*outputs)

    def build(self) -> None:
        """Builds the pipeline. One for the CPU does not load the GPU's decoders."""
        if not self._was_built:  # DALI calls this again before each run.
            with building(self._is_on_gpu):
                super().build()
            self._was_built = True

    def _pixels(
        self, outputs: Mapping[str, torch.Tensor], renders: Sequence[Render], dtype: torch.dtype
    ) -> Pixels:
        """Returns the pipeline's outputs without the blank padding, under the names that a renderer uses."""
        pixels = {}
        if view_count := sum(render.output == VIEWS for render in renders):
            pixels = {name: outputs[name][:view_count] for name in self._view_outputs}
            pixels[VIEWS] = pixels.pop("colour").to(dtype)
        start = 0
        for name in dict.fromkeys(render.output for render in renders if render.output != VIEWS):
            output_renders = [render for render in renders if render.output == name]
            patches = outputs["patches"][start : start + len(output_renders)].to(dtype)
            if (renders_per_patch := output_renders[0].renders_per_patch) > 1:
                # A video's frames were rendered as still pictures, which fill all frames of their patches.
                # One frame is kept of each, and consecutive video frames are joined.
                stills = patches[..., : patches.shape[-1] // renders_per_patch]
                patches = torch.cat(
                    [stills[frame::renders_per_patch] for frame in range(renders_per_patch)], dim=-1
                )
            pixels[name] = patches.flatten(0, 1).flatten(1)
            start += len(output_renders)
        return pixels


class _Feed:
    """Supplies a pipeline's inputs. It is separate so that its callbacks do not keep the pipeline alive."""

    def __init__(
        self,
        graphs: Mapping[str, Any],
        next_step: Callable[[int], tuple[int, Sequence[Job]]],
        first_batch: int,
        max_batch: int,
    ) -> None:
        self._min_batch, self._max_batch = first_batch, max_batch
        self._graphs, self._next_step = graphs, next_step
        self._inputs: dict[str, Any] = {}

    def source(self, name: str, dtype: Any, ndim: int) -> Any:
        """Returns an external source that yields the input ``name`` of each step."""
        return fn.external_source(lambda iteration: self._take(name, iteration), dtype=dtype, ndim=ndim)

    def _take(self, name: str, iteration: int) -> Any:
        if name not in self._inputs:  # Each input is taken once per step, so a new step has begun.
            self._inputs = self._step_inputs(*self._next_step(iteration))
        return self._inputs.pop(name)

    def _step_inputs(self, step_number: int, jobs: Sequence[Job]) -> dict[str, Any]:
        """Returns all inputs of a step by name, padded with blank jobs to the same batch size."""
        jobs_by_output = by_output(jobs)
        views = jobs_by_output.pop(VIEWS, [])
        if views and not self._graphs["views."].colour.turns:
            views = [_with_turned_source(job) if job.render.view.turn else job for job in views]
        pictures = [job for output_jobs in jobs_by_output.values() for job in output_jobs]
        batch_size, self._min_batch = max(self._min_batch, len(views), len(pictures)), 1
        if batch_size > self._max_batch:
            raise RecipeError(
                f"packing: a step has {batch_size} images, but this pipeline takes {self._max_batch}; "
                "lower max_tokens, or use a Loader"
            )
        inputs = {"step": np.full(batch_size, step_number, np.int64)}
        for (prefix, graph), graph_jobs in zip(self._graphs.items(), (views, pictures), strict=True):
            if graph is not None:
                side = graph.patches.side * graph.patches.merge if isinstance(graph, PatchGraph) else 1
                rasters = graph.rasters if isinstance(graph, ViewGraph) else ()
                blank = blank_job(graph_jobs[0].render.size if graph_jobs else Size(side, side), rasters)
                padded = graph_jobs + [blank] * (batch_size - len(graph_jobs))
                own = graph.inputs(padded) | {"encoded": [*map(_as_file, padded)]}
                inputs |= {prefix + name: values for name, values in own.items()}
        return inputs


def _as_file(job: Job) -> NDArray[np.uint8]:
    """Returns the job's image for the graph's decoder, which takes decoded pixels as a PPM."""
    return (
        np.frombuffer(as_ppm(job.source_size, job.data.tobytes()), np.uint8) if job.is_decoded else job.data
    )


def _with_turned_source(job: Job) -> Job:
    """Returns a job that gives the same view without a turn, because its image has been turned on the host.

    The graph is built before any scene is read, so it has no operator for frames that lie on their side.
    """
    render = job.render
    with open_image(render.image.blob.name, io.BytesIO(_as_file(job).tobytes())) as image:
        pixels = np.rot90(np.asarray(load_as_stored(image).convert("RGB")), render.view.turn)
    size = turn_size(render.image.size, render.view.turn)
    view = render.view.of_turned_source(render.image.size)
    return replace(
        job,
        render=replace(render, image=replace(render.image, size=size), view=view),
        data=pixels,
    )
