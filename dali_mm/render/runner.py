"""Builds a DALI pipeline and runs it without an iterator, one batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nvidia.dali import Pipeline, fn, types

from dali_mm.render.codecs import building
from dali_mm.render.private_api import HandDrivenPipeline, keep_alive_in_forked_children

Inputs = Callable[[str, Any, int], Any]
"""A function that returns an input node for a graph, given its name, type and number of axes."""
Graph = Callable[[Inputs], Sequence[Any]]
"""A function that builds DALI operators on its inputs and returns the output nodes."""

MAX_BATCH = 8192
"""The largest number of samples in one run of a pipeline."""
MAX_GPU_BATCH = 256
"""On a GPU, the hardware decoder reserves memory for the largest batch."""


def prefixed(source: Inputs, prefix: str) -> Inputs:
    """Returns inputs whose names start with ``prefix``, so that a graph can repeat a subgraph."""
    return lambda name, dtype, ndim: source(prefix + name, dtype, ndim)


def _fed_by_name(name: str, dtype: Any, ndim: int) -> Any:
    """Returns an external source on the CPU. It does not copy, so its arrays must outlive the run."""
    return fn.external_source(name=name, dtype=dtype, ndim=ndim, layout="", no_copy=True)


def decoded(source: Inputs, device: str) -> Any:
    """Returns a node that decodes the input ``encoded`` to RGB.

    The decoder ignores EXIF orientation, because the host has already handled it by the same rule that
    planning used.
    """
    encoded = source("encoded", types.UINT8, 1)
    options = {
        "device": "mixed" if device == "gpu" else "cpu",
        "output_type": types.RGB,
        "adjust_orientation": False,
        # This matches libjpeg-turbo. The GPU's default differs from that by up to 55 levels.
        "jpeg_fancy_upsampling": True,
    }
    return fn.decoders.image(encoded, **options)


def define(graph: Graph, threads: int, device_id: int | None) -> Pipeline:
    """Returns an unbuilt pipeline of the graph, whose inputs are fed by name."""
    batch_size = MAX_BATCH if device_id is None else MAX_GPU_BATCH
    pipeline = HandDrivenPipeline(batch_size, threads, device_id, prefetch_queue_depth=1)
    with pipeline:
        pipeline.set_outputs(*graph(_fed_by_name))
    pipeline.enable_api_check(False)
    return pipeline


class Runner:
    """Runs a graph on one batch at a time.

    The pipeline is built at its first use, so a pipeline that the recipe never needs starts no threads.
    """

    def __init__(self, graph: Graph, threads: int, device_id: int | None = None) -> None:
        self._definition = graph, threads, device_id
        self._pipeline: Pipeline | None = None

    @property
    def pipeline(self) -> Pipeline:
        """Returns the DALI pipeline, and builds it on the first call."""
        if self._pipeline is None:
            pipeline = define(*self._definition)
            with building(for_gpu=self._definition[2] is not None):
                pipeline.build()
            keep_alive_in_forked_children(pipeline)
            self._pipeline = pipeline
        return self._pipeline

    def run(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        """Feeds one batch of inputs by name, and returns the pipeline's outputs.

        The outputs stay valid for as long as they are referenced. A batch that fails does not affect later
        batches.
        """
        pipeline = self.pipeline
        for name, values in inputs.items():
            pipeline.feed(name, values)
        pipeline.schedule_run()
        outputs: Sequence[Any] = pipeline.share_outputs()
        pipeline.release_outputs()
        return outputs

    def close(self) -> None:
        """Drops the pipeline, which frees its threads and memory."""
        self._pipeline = None
