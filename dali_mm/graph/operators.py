"""``render="dali"``: everything after reading happens in DALI operators, on a GPU or on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from nvidia.dali import backend
from torch.utils.dlpack import from_dlpack

from dali_mm.core.format import Pixels, ViewTensors
from dali_mm.core.recipe import Recipe
from dali_mm.core.render import Patches
from dali_mm.graph.decoder import Decoder
from dali_mm.graph.jobs import Job, by_encoder
from dali_mm.graph.operator_graphs import PatchGraph, ViewGraph
from dali_mm.graph.runner import MAX_BATCH, Runner


class OperatorRenderer:
    def __init__(self, recipe: Recipe, patches: Patches, threads: int, gpu: int | None) -> None:
        device = "cpu" if gpu is None else "gpu"
        self._gpu, self._patches = gpu, patches
        self._graphs: dict[str, ViewGraph | PatchGraph] = {
            "views": ViewGraph(device, recipe.colour, recipe.views.turn_portraits),
            "pictures": PatchGraph(device, patches),
            "clips": PatchGraph(device, patches, patches.frames),
        }
        self._runners = {name: Runner(graph, threads, gpu) for name, graph in self._graphs.items()}
        # The GPU's decoders fall back on the CPU's, so a file that they all refuse is one that it refuses.
        self._decoder = Decoder(1)

    @property
    def pipeline(self) -> Any:
        return self._runners["views"].pipeline

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, tuple[()]]:
        views, pictures, clips = by_encoder(jobs)
        with self._decoder.blame(jobs):
            parts = [[output.as_tensor() for output in outputs] for outputs in self._run("views", views)]
            pixels = Pixels(
                ViewTensors(*map(_joined, zip(*parts, strict=True))) if views else None,
                self._patch_rows("pictures", pictures),
                self._patch_rows("clips", clips),
            )
        return pixels, ()

    def close(self) -> None:
        for runner in (*self._runners.values(), self._decoder):
            runner.close()
        if self._gpu is not None:
            backend.ReleaseUnusedMemory()

    def _run(self, name: str, jobs: Sequence[Job]) -> Iterator[Sequence[Any]]:
        most = MAX_BATCH - MAX_BATCH % self._patches.frames
        for start in range(0, len(jobs), most):
            yield self._runners[name].run(self._graphs[name].inputs(jobs[start : start + most]))

    def _patch_rows(self, name: str, jobs: Sequence[Job]) -> torch.Tensor | None:
        parts = [
            output.as_reshaped_tensor([sum(shape[0] for shape in output.shape()), self._patches.row_length])
            for (output,) in self._run(name, jobs)
        ]
        return _joined(parts) if parts else None


def _joined(parts: Sequence[Any]) -> torch.Tensor:
    """One part, which is the rule, reaches torch without a copy and stays on its device."""
    tensors = [from_dlpack(part) for part in parts]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
