"""Views and pictures in one pipeline that feeds itself, which a stock DALI iterator can drive.

All inputs of a pipeline have one batch size, and the iterator wants one shape in each output. So the shorter
kind is padded with blank images, which are cut off again when the step is packed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types

from dali_mm.core.pixels import Pixels, ViewTensors
from dali_mm.core.render import Render
from dali_mm.geometry.camera import Size
from dali_mm.graph.jobs import Job, blank_job, by_encoder
from dali_mm.graph.operator_graphs import PatchGraph, ViewGraph
from dali_mm.graph.runner import MAX_BATCH, prefixed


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
        outputs = {
            name: one.to(dtype) if name in ("colour", "patches") else one for name, one in outputs.items()
        }
        encoders: list[str] = [render.encoder for render in renders]
        views, pictures, frames = map(encoders.count, ("views", "pictures", "clips"))
        pixels = Pixels(
            ViewTensors(**{name: outputs[name][:views] for name in self._view_outputs}) if views else None
        )
        if pictures:
            pixels = replace(pixels, pictures=outputs["patches"][:pictures].flatten(0, 1).flatten(1))
        if frames and isinstance(graph := self._graphs["pictures."], PatchGraph):
            # A clip's frames went through as still pictures. Each keeps one frame of its patches.
            group, area = graph.patches.frames, graph.patches.side**2
            stills = outputs["patches"][pictures : pictures + frames, ..., :area]
            joined = torch.cat([stills[frame::group] for frame in range(group)], dim=-1)
            pixels = replace(pixels, clips=joined.flatten(0, 1).flatten(1))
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
        views, pictures, frames = (by_encoder(jobs).get(name, []) for name in ("views", "pictures", "clips"))
        count = max(1, len(views), len(pictures) + len(frames))
        inputs = {"step": np.full(count, number, np.int64)}
        for (prefix, graph), own in zip(self._graphs.items(), (views, pictures + frames), strict=True):
            if graph is not None:
                side = graph.patches.side * graph.patches.merge if isinstance(graph, PatchGraph) else 1
                blank = blank_job(own[0].render.view.turned_size if own else Size(side, side))
                padded = own + [blank] * (count - len(own))
                inputs |= {prefix + name: values for name, values in graph.inputs(padded).items()}
        return inputs
