"""Views and pictures in one pipeline that feeds itself, which a stock DALI iterator can drive.

All inputs of a pipeline have one batch size, and the iterator wants one shape in each output. So the shorter
kind is padded with blank images, which are cut off again when the step is packed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from dali_mm.core.pixels import Pixels
from dali_mm.core.render import VIEWS, Render
from dali_mm.geometry.camera import Size
from dali_mm.render.dali.graphs import PatchGraph, ViewGraph
from dali_mm.render.jobs import Job, blank_job, by_output
from dali_mm.render.runner import MAX_BATCH, prefixed


class SelfFedPipeline(Pipeline):
    """``next_step`` gives the number and the jobs of each step. It is called on the iterator's thread."""

    def __init__(
        self,
        views: ViewGraph | None,
        pictures: PatchGraph | None,
        next_step: Callable[[int], tuple[int, Sequence[Job]]],
        **arguments: Any,
    ) -> None:
        super().__init__(batch_size=MAX_BATCH, **arguments)
        self._graphs = {"views.": views, "pictures.": pictures}
        feed = _Feed(self._graphs, next_step)
        self._view_outputs = ("colour", *views.outputs.geometry) if views else ()
        self.output_map = ["step", *self._view_outputs, *["patches"] * bool(pictures)]
        with self:
            outputs = [feed.source("step", types.INT64, 0)]
            for prefix, graph in self._graphs.items():
                outputs += graph(prefixed(feed.source, prefix)) if graph else []
            self.set_outputs(*outputs)

    def _pixels(
        self, outputs: Mapping[str, torch.Tensor], renders: Sequence[Render], dtype: torch.dtype
    ) -> Pixels:
        """Cuts the blanks off the pipeline's outputs, and gives the rest the names that a renderer gives."""
        pixels = {}
        if views := sum(render.output == VIEWS for render in renders):
            pixels = {name: outputs[name][:views] for name in self._view_outputs}
            pixels[VIEWS] = pixels.pop("colour").to(dtype)
        start = 0
        for name in dict.fromkeys(render.output for render in renders if render.output != VIEWS):
            named = [render for render in renders if render.output == name]
            patches = outputs["patches"][start : start + len(named)].to(dtype)
            if (group := named[0].together) > 1:
                # A video's frames went through as still pictures, so each keeps one frame of its patches.
                stills = patches[..., : patches.shape[-1] // group]
                patches = torch.cat([stills[frame::group] for frame in range(group)], dim=-1)
            pixels[name] = patches.flatten(0, 1).flatten(1)
            start += len(named)
        return pixels


class _Feed:
    """Apart from the pipeline, so that its callbacks do not keep that alive."""

    def __init__(
        self, graphs: Mapping[str, Any], next_step: Callable[[int], tuple[int, Sequence[Job]]]
    ) -> None:
        self._graphs, self._next_step = graphs, next_step
        self._inputs: dict[str, Any] = {}

    def source(self, name: str, dtype: Any, ndim: int) -> Any:
        return fn.external_source(lambda iteration: self._take(name, iteration), dtype=dtype, ndim=ndim)

    def _take(self, name: str, iteration: int) -> Any:
        if name not in self._inputs:  # Each is taken once, so this is the first call of a step.
            self._inputs = self._step_inputs(*self._next_step(iteration))
        return self._inputs.pop(name)

    def _step_inputs(self, number: int, jobs: Sequence[Job]) -> dict[str, Any]:
        jobs_by_output = by_output(jobs)
        views = jobs_by_output.pop(VIEWS, [])
        pictures = [job for named_jobs in jobs_by_output.values() for job in named_jobs]
        count = max(1, len(views), len(pictures))
        inputs = {"step": np.full(count, number, np.int64)}
        for (prefix, graph), own in zip(self._graphs.items(), (views, pictures), strict=True):
            if graph is not None:
                side = graph.patches.side * graph.patches.merge if isinstance(graph, PatchGraph) else 1
                blank = blank_job(own[0].render.view.turned_size if own else Size(side, side))
                padded = own + [blank] * (count - len(own))
                inputs |= {prefix + name: values for name, values in graph.inputs(padded).items()}
        return inputs
