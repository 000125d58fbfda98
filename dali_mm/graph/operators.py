"""``render="dali"``: everything after reading happens in DALI operators, on a GPU or on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from nvidia.dali import backend
from torch.utils.dlpack import from_dlpack

from dali_mm.core.format import Pixels, ViewTensors
from dali_mm.core.render import Patches
from dali_mm.graph.decoder import Decoder
from dali_mm.graph.jobs import Job
from dali_mm.graph.operator_graphs import PictureGraph, ViewGraph
from dali_mm.graph.runner import MAX_BATCH, Runner


class OperatorRenderer:
    def __init__(
        self, patches: Patches, threads: int, gpu: int | None, *, jitters: bool, turns: bool
    ) -> None:
        device = "cpu" if gpu is None else "gpu"
        self._gpu = gpu
        self._view_graph, self._picture_graph = (
            ViewGraph(device, jitters, turns),
            PictureGraph(device, patches),
        )
        self._views = Runner(self._view_graph, threads, gpu)
        self._pictures = Runner(self._picture_graph, threads, gpu)
        # The GPU's decoders fall back on the CPU's, so a file that they all refuse is one that it refuses.
        self._decoder = Decoder(1)

    @property
    def pipeline(self) -> Any:
        return self._views.pipeline

    def render(self, views: Sequence[Job], pictures: Sequence[Job]) -> tuple[Pixels, tuple[()]]:
        row_length = self._picture_graph.patches.row_length
        with self._decoder.blame([*views, *pictures]):
            view_parts = [
                [output.as_tensor() for output in self._views.run(self._view_graph.inputs(jobs))]
                for jobs in _batches(views)
            ]
            picture_parts = []
            for jobs in _batches(pictures):
                (output,) = self._pictures.run(self._picture_graph.inputs(jobs))
                rows = sum(shape[0] for shape in output.shape())
                picture_parts.append(output.as_reshaped_tensor([rows, row_length]))
        pixels = Pixels(
            ViewTensors(*map(_joined, zip(*view_parts, strict=True))) if views else None,
            _joined(picture_parts) if pictures else None,
        )
        return pixels, ()

    def close(self) -> None:
        for runner in (self._views, self._pictures, self._decoder):
            runner.close()
        if self._gpu is not None:
            backend.ReleaseUnusedMemory()


def _batches(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    return [jobs[start : start + MAX_BATCH] for start in range(0, len(jobs), MAX_BATCH)]


def _joined(parts: Sequence[Any]) -> torch.Tensor:
    """One part, which is the rule, reaches torch without a copy and stays on its device."""
    tensors = [from_dlpack(part) for part in parts]
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
