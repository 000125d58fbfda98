"""Implements ``render="dali"``: all work after reading happens in DALI operators, on a GPU or on the CPU."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from nvidia.dali import backend
from nvidia.dali.plugin.pytorch import feed_ndarray, to_torch_type
from torch.utils.dlpack import from_dlpack

from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.render import VIEWS
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth import EncodedDepth, read_depth
from dali_mm.media.encoding import encode_tiff
from dali_mm.plan.view_settings import augmentations_in_use
from dali_mm.recipe.recipe import Recipe
from dali_mm.render.dali.graphs import PatchGraph, ViewGraph
from dali_mm.render.decoder import FAILURES, Decoder, check_pictures
from dali_mm.render.jobs import Job, Refusals, blank_job, by_output
from dali_mm.render.runner import Runner, limits

_Graph = ViewGraph | PatchGraph

_WARM_UP_IMAGES = 256


class OperatorRenderer:
    """A ``Renderer`` that runs DALI graphs on GPU number ``gpu``, or on the CPU if that is None."""

    name = "dali"

    def __init__(self, recipe: Recipe, threads: int, gpu: int | None) -> None:
        self._gpu, self._threads = gpu, threads
        self._device = "cpu" if gpu is None else "gpu"
        self._outputs = recipe.outputs
        colour, turns = augmentations_in_use(recipe)
        self._view_graph = ViewGraph(self._device, colour, turns, outputs=recipe.outputs, depth="short")
        self._runners: dict[_Graph, Runner] = {}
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
        pixels: dict[str, torch.Tensor] = {}
        try:
            if self._gpu is None:  # Beside a GPU, this would slow the loader to the host's pace.
                check_pictures(jobs, self._threads)
            for name, output_jobs in by_output(jobs).items():
                if name == VIEWS:
                    pixels |= self._views(output_jobs)
                else:
                    pixels[name] = self._patch_rows(output_jobs)
        except FAILURES:
            refused: Future[Refusals] = Future()
            refused.set_result(self._decoder.refusals(jobs))
            if not refused.result():
                raise
            return {}, [refused]
        return pixels, []

    def close(self) -> None:
        """Drops all pipelines, and releases the GPU memory that DALI no longer uses."""
        for runner in (*self._runners.values(), self._decoder):
            runner.close()
        if self._gpu is not None:
            backend.ReleaseUnusedMemory()

    def _views(self, jobs: Sequence[Job]) -> Pixels:
        """Returns the views' colour and geometry. Depth stays encoded only if it is so in every job."""
        graph = replace(self._view_graph, rasters=tuple(jobs[0].rasters))
        if any(job.render.view.turn for job in jobs):
            graph = replace(graph, turns=True)
        if all(isinstance(job.depth, EncodedDepth) for job in jobs):
            graph = replace(graph, depth="encoded")
        else:
            jobs = [_with_decoded_depth(job) for job in jobs]
            is_float = any(getattr(job.depth, "dtype", None) == "float32" for job in jobs)
            graph = replace(graph, depth="float" if is_float else "short")
        parts = [[output.as_tensor() for output in outputs] for outputs in self._run(graph, jobs)]
        colour, *geometry = map(self._joined, zip(*parts, strict=True))
        pixels = dict(zip(graph.names, geometry, strict=True))
        return {VIEWS: colour.to(pixel_type(self._outputs)), **pixels}

    def _patch_rows(self, jobs: Sequence[Job]) -> Any:
        """Returns the patches of one output's pictures, as a tensor with one row per patch."""
        patches = jobs[0].render.patches
        assert patches is not None
        graph = PatchGraph(
            self._device,
            patches,
            jobs[0].render.renders_per_patch,
            outputs=self._outputs,
            pads=any(job.render.canvas for job in jobs),
            resizes_twice=any(job.render.via for job in jobs),
            turns=any(job.first_view.turn for job in jobs),
        )
        parts = [
            output.as_reshaped_tensor([sum(shape[0] for shape in output.shape()), patches.values_per_patch])
            for (output,) in self._run(graph, jobs)
        ]
        return self._joined(parts).to(pixel_type(self._outputs))

    def _run(self, graph: _Graph, jobs: Sequence[Job]) -> Iterator[Sequence[Any]]:
        """Yields the graph's outputs for each batch of as many jobs as its pipeline takes."""
        if graph not in self._runners:
            self._runners[graph] = Runner(graph, self._threads, self._gpu)
            if self._gpu is not None:
                self._runners[graph].run(graph.inputs(warm_up_jobs(jobs[0])))
        max_jobs = limits(self._threads, self._gpu)["batch_size"] * jobs[0].render.renders_per_patch
        for start in range(0, len(jobs), max_jobs):
            yield self._runners[graph].run(graph.inputs(jobs[start : start + max_jobs]))

    def _joined(self, parts: Sequence[Any]) -> torch.Tensor:
        """Joins DALI tensors into a torch tensor. On the CPU, one part (the usual case) is not copied."""
        if self._gpu is not None:
            return copy_to_torch(parts, torch.device("cuda", self._gpu))
        tensors = [from_dlpack(part) for part in parts]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def warm_up_jobs(example: Job) -> list[Job]:
    """Returns a large batch of blank jobs for the first run of the graph that takes ``example``.

    The hardware decoder permanently keeps the share that it took of the first batch, so that batch is large.
    """
    side = example.render.patches.side * example.render.patches.merge if example.render.patches else 2
    batch_size = _WARM_UP_IMAGES if side <= 64 else _WARM_UP_IMAGES // 4
    count = batch_size * example.render.renders_per_patch
    blank = blank_job(Size(side, side), example.rasters)
    if isinstance(example.depth, EncodedDepth):
        tiff = np.frombuffer(encode_tiff(np.zeros((side, side), np.uint16)), np.uint8)
        blank = replace(blank, depth=EncodedDepth(tiff, ViewMap.whole(Size(side, side), Size(side, side))))
    return [blank] * count


def copy_to_torch(parts: Sequence[Any], device: torch.device) -> torch.Tensor:
    """Returns the DALI tensors concatenated into memory that torch owns.

    Freeing DALI's memory synchronises the whole device, which is forbidden during a CUDA graph capture.
    """
    lengths = [part.shape()[0] for part in parts]
    joined = torch.empty(
        sum(lengths), *parts[0].shape()[1:], dtype=to_torch_type[parts[0].dtype], device=device
    )
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    for part, target in zip(parts, joined.split(lengths), strict=True):
        feed_ndarray(part, target, stream)
    if stream is not None:
        stream.synchronize()  # The copies must finish before DALI reuses its memory.
    return joined


def _with_decoded_depth(job: Job) -> Job:
    geometry = job.render.geometry
    if not (geometry and isinstance(job.depth, EncodedDepth)):
        return job
    return replace(job, depth=read_depth(geometry.depth, geometry.view, job.depth.encoded.tobytes()))
