"""Implements ``render="dali"``: all work after reading happens in DALI operators, on a GPU or on the CPU."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from nvidia.dali import backend
from nvidia.dali.plugin.pytorch import feed_ndarray, to_torch_type
from torch.utils.dlpack import from_dlpack

from dali_mm.core.pixels import Pixels
from dali_mm.geometry.camera import Size
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.render.dali.images import ImageGraph
from dali_mm.render.dali.operators import IMAGES
from dali_mm.render.dali.program import Graph, Program, Target, program_of
from dali_mm.render.dali.views import GeometryGraph
from dali_mm.render.decoder import FAILURES, Decoder, check_jpegs
from dali_mm.render.jobs import Job, Refusals, blank_job
from dali_mm.render.runner import MAX_GPU_BATCH, Runner
from dali_mm.util.limits import Limit

_LAUNCHING_THREADS = 2
"""A GPU pipeline without a decoder only launches kernels, so it needs no more threads."""

_open_on_gpu: "WeakSet[OperatorRenderer]" = WeakSet()


class OperatorRenderer:
    """A ``Renderer`` that runs DALI graphs on GPU number ``gpu``, or on the CPU if that is None."""

    name = "dali"

    def __init__(self, recipe: ResolvedRecipe, threads: int, gpu: int | None) -> None:
        self._recipe, self._gpu, self._threads = recipe, gpu, threads
        self._torch_device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self._runners: dict[Graph, Runner] = {}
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
        try:
            if self._gpu is None:  # Beside a GPU, this would slow the loader to the host's pace.
                check_jpegs(jobs, self._threads)
            program = program_of(jobs, self._recipe, self._torch_device)
            self.carry_out(program, pixels := program.pixels(self._torch_device))
            return pixels, []
        except FAILURES:
            refused: Future[Refusals] = Future()
            refused.set_result(self._decoder.refusals(jobs))
            if not refused.result():
                raise
            return {}, [refused]

    def carry_out(self, program: Program, pixels: Pixels) -> None:
        """Writes the program's results into its tensors."""
        if self._gpu is not None and program.runs and not self._runners:
            self._claim_card(self._gpu)
        images: dict[str, Any] = {}
        for graph, inputs, targets in program.runs:
            if isinstance(graph, ImageGraph | GeometryGraph):
                images.clear()
            if targets:
                self._place(self._run(graph, inputs | images), targets, pixels)
            else:
                (images[IMAGES],) = self._run(graph, inputs)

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
        graph = ImageGraph("gpu", decodes=True)
        self._run(graph, graph.inputs(warm_up_jobs()))
        backend.PreallocateDeviceMemory(int(Limit.GPU_BYTES.maximum), gpu)

    def _place(self, outputs: Sequence[Any], targets: Sequence[Target], pixels: Pixels) -> None:
        for output, (name, row, stretches, frames) in zip(outputs, targets, strict=True):
            rows, count = pixels[name].view(-1, *row), sum([stop - start for start, stop in stretches])
            if frames:
                rows, row = rows[:, :, frames], (3, 1, row[-1])
            values, taken = self._tensor(output.as_reshaped_tensor([count, *row])), 0
            for start, stop in stretches:
                rows[start:stop].copy_(values[taken : taken + stop - start])
                taken += stop - start

    def _run(self, graph: Graph, inputs: dict[str, Any]) -> Sequence[Any]:
        if graph not in self._runners:
            has_decoder = getattr(graph, "decodes", False) or getattr(graph, "depth", None) == "encoded"
            threads = self._threads if has_decoder or self._gpu is None else _LAUNCHING_THREADS
            self._runners[graph] = Runner(graph, threads, self._gpu)
        return self._runners[graph].run(inputs)

    def _tensor(self, output: Any) -> torch.Tensor:
        return from_dlpack(output) if self._gpu is None else copy_to_torch(output, self._torch_device)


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
