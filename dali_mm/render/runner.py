"""Builds a DALI pipeline and drives it by hand, one batch at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nvidia.dali import Pipeline, fn, types

from dali_mm.render.private_api import HandDrivenPipeline, keep_alive_in_forked_children

Inputs = Callable[[str, Any, int], Any]
"""Gives a graph an input, by its name, type and number of axes."""
Graph = Callable[[Inputs], Sequence[Any]]

MAX_BATCH = 8192


def prefixed(source: Inputs, prefix: str) -> Inputs:
    """Lets one part of a graph occur twice."""
    return lambda name, dtype, ndim: source(prefix + name, dtype, ndim)


def _fed_by_name(name: str, dtype: Any, ndim: int) -> Any:
    """It stays on the CPU and is not copied, so its arrays must outlive the run."""
    return fn.external_source(name=name, dtype=dtype, ndim=ndim, layout="", no_copy=True)


def decoded(source: Inputs, device: str, *, window: bool = False) -> Any:
    """The input ``encoded`` as RGB; with ``window``, only its pixels from the input ``start`` to ``end``.

    The host has already dealt with EXIF, by the rule that it planned with.
    """
    encoded = source("encoded", types.UINT8, 1)
    options = {
        "device": "mixed" if device == "gpu" else "cpu",
        "output_type": types.RGB,
        "adjust_orientation": False,
        "jpeg_fancy_upsampling": True,  # As libjpeg-turbo does; the GPU's default is up to 55 levels away.
    }
    if not window:
        return fn.decoders.image(encoded, **options)
    start, end = source("start", types.INT32, 1), source("end", types.INT32, 1)
    return fn.decoders.image_slice(encoded, start=start, end=end, axes=[0, 1], **options)


def define(graph: Graph, threads: int, device_id: int | None) -> Pipeline:
    pipeline = HandDrivenPipeline(
        batch_size=MAX_BATCH, num_threads=threads, device_id=device_id, prefetch_queue_depth=1
    )
    with pipeline:
        pipeline.set_outputs(*graph(_fed_by_name))
    pipeline.enable_api_check(False)
    return pipeline


class Runner:
    """The pipeline is built at its first use, so one that a recipe never needs starts no thread."""

    def __init__(self, graph: Graph, threads: int, device_id: int | None = None) -> None:
        self._definition = graph, threads, device_id
        self._pipeline: Pipeline | None = None

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            self._pipeline = define(*self._definition)
            self._pipeline.build()
            keep_alive_in_forked_children(self._pipeline)
        return self._pipeline

    def run(self, inputs: Mapping[str, Any]) -> Sequence[Any]:
        """Outputs stay valid for as long as they are held. A failure costs only its own batch."""
        pipeline = self.pipeline
        for name, values in inputs.items():
            pipeline.feed(name, values)
        pipeline.schedule_run()
        outputs: Sequence[Any] = pipeline.share_outputs()
        pipeline.release_outputs()
        return outputs

    def close(self) -> None:
        self._pipeline = None
