"""``render="dali"``: everything after reading happens in DALI operators, on a GPU or on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from nvidia.dali import backend
from torch.utils.dlpack import from_dlpack

from dali_mm.core.format import Pixels, ViewTensors
from dali_mm.core.recipe import Recipe
from dali_mm.graph.decoder import Decoder
from dali_mm.graph.jobs import Job, by_encoder
from dali_mm.graph.operator_graphs import PatchGraph, ViewGraph
from dali_mm.graph.runner import MAX_BATCH, Runner


class OperatorRenderer:
    def __init__(self, recipe: Recipe, threads: int, gpu: int | None) -> None:
        self._gpu, self._threads, self._device = gpu, threads, "cpu" if gpu is None else "gpu"
        self._view_graph = ViewGraph(
            self._device, recipe.colour, recipe.views.turn_portraits, float_depth=False
        )
        self._runners: dict[ViewGraph | PatchGraph, Runner] = {}
        # The GPU's decoders fall back on the CPU's, so a file that they all refuse is one that it refuses.
        self._decoder = Decoder(1)

    @property
    def pipeline(self) -> Any:
        return self._runner(self._view_graph).pipeline

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, tuple[()]]:
        groups, views = by_encoder(jobs), None
        with self._decoder.blame(jobs):
            if own := groups.pop("views", None):
                is_float = any(job.depth is not None and job.depth.dtype.kind == "f" for job in own)
                graph = replace(self._view_graph, float_depth=is_float)
                parts = [[one.as_tensor() for one in outputs] for outputs in self._run(graph, own)]
                views = ViewTensors(*map(_joined, zip(*parts, strict=True)))
            return Pixels(views, **{name: self._patch_rows(own) for name, own in groups.items()}), ()

    def close(self) -> None:
        for runner in (*self._runners.values(), self._decoder):
            runner.close()
        if self._gpu is not None:
            backend.ReleaseUnusedMemory()

    def _runner(self, graph: ViewGraph | PatchGraph) -> Runner:
        if graph not in self._runners:
            self._runners[graph] = Runner(graph, self._threads, self._gpu)
        return self._runners[graph]

    def _run(self, graph: ViewGraph | PatchGraph, jobs: Sequence[Job]) -> Iterator[Sequence[Any]]:
        most = MAX_BATCH - MAX_BATCH % jobs[0].render.together
        for start in range(0, len(jobs), most):
            yield self._runner(graph).run(graph.inputs(jobs[start : start + most]))

    def _patch_rows(self, jobs: Sequence[Job]) -> torch.Tensor:
        patches = jobs[0].render.patches
        assert patches is not None
        parts = [
            output.as_reshaped_tensor([sum(shape[0] for shape in output.shape()), patches.row_length])
            for (output,) in self._run(PatchGraph(self._device, patches, jobs[0].render.together), jobs)
        ]
        return _joined(parts)


def _joined(parts: Sequence[Any]) -> torch.Tensor:
    """One part, which is the rule, reaches torch without a copy and stays on its device."""
    tensors = [from_dlpack(part) for part in parts]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
