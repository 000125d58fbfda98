"""Renders a step's pixels and collates them into a batch."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch

from dali_mm.core.batch import Batch, Origin
from dali_mm.core.format import Format
from dali_mm.core.pixels import Pixels
from dali_mm.core.step import FramedStep
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.render.checked import CheckedRenderer
from dali_mm.render.dali.program import Program
from dali_mm.render.dali.renderer import OperatorRenderer
from dali_mm.render.dali.trial import Trial
from dali_mm.render.host.renderer import HostRenderer
from dali_mm.render.jobs import Job, Recipient, Renderer, refusals
from dali_mm.runtime.engine import Writing
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.streams import BatchStream
from dali_mm.util.stage_times import StageTimes
from dali_mm.util.threads import Workers, in_turn


def open_renderer(
    recipe: ResolvedRecipe, placement: Placement, workers: Executor, spare_batches: int
) -> Renderer:
    """Returns the renderer that the placement names: the host renderer, or the one with DALI's operators."""
    host = HostRenderer(recipe.outputs, placement.threads, workers, spare_batches)
    if placement.render == "host":
        return host
    operators = OperatorRenderer(recipe, placement.threads, placement.device.index)
    return CheckedRenderer(recipe, operators, host, may_fall_back=placement.may_fall_back)


def recipient_of(placement: Placement) -> Recipient:
    """Returns what the files are read for under that placement."""
    return "graph" if placement.render == "dali" else "host"


def collate_step(format_: Format, step: FramedStep, pixels: Pixels, device: torch.device) -> Batch:
    """Returns the batch of a step that has samples, or of a filler that repeats some."""
    entries = format_.collate(step.sequences, pixels, device)
    batch = Batch(entries, [item.id for item in step.items], is_filler=not step.items)
    batch._origin = origin_of(format_, lambda: step, pixels)
    return batch


def origin_of(format_: Format, read_step: Callable[[], FramedStep], pixels: Pixels) -> Origin:
    """Returns what a batch of this step and these pixels keeps for a preview."""
    return Origin(read_step, format_, _as_html, {} if format_.pixel_path == "renderer" else pixels)


def _as_html(batch: Batch) -> str:
    from dali_mm.viz.pages import summary  # This imports matplotlib, which only notebooks need.

    return summary(batch)


class BatchMaker:
    """Makes the batches of a ``Loader`` or an ``InferenceProcessor``. It is their engine's ``StepOutput``.

    Args:
        format_: The format, which also gives the recipe.
        placement: The device, the renderer and the number of threads.
        batch_of: A function that returns a step's batch from its pixels, or None if the step gives no batch.
        spare_batches: The number of batches whose buffers are kept for reuse.
    """

    def __init__(
        self,
        format_: Format,
        placement: Placement,
        batch_of: Callable[[FramedStep, Pixels], Batch | None],
        spare_batches: int,
    ) -> None:
        self.recipient = recipient_of(placement)
        self._format, self._batch_of = format_, batch_of
        self.times = StageTimes()
        self._workers = Workers(placement.threads, "worker", partial(self.times.add, "render"))
        self._rendering = threading.Lock()
        self._stream = BatchStream(placement.device) if placement.device.type == "cuda" else None
        self._writes_in_place = self._stream is None and placement.render == "host"
        self.renderer = open_renderer(format_.recipe, placement, self._workers, spare_batches)

    def make(self, step: FramedStep, jobs: Sequence[Job]) -> tuple[Batch | None, Writing]:
        """Renders and collates a step. Returns the batch, and the work that may still be writing its pixels.

        The batch is None if the step gives none, or if the decoder has already refused a file.
        """
        with self.on_stream():
            with self._rendering, self.times.timing("render"):
                pixels, writing = self.renderer.render(jobs)
            if (not self._writes_in_place or self._format.reads_pixels(pixels)) and refusals(writing):
                return None, writing
        with nullcontext() if jobs else in_turn():
            return self.collate(step, pixels), writing

    def on_stream(self) -> AbstractContextManager[None]:
        """Returns a context for work on the batches' device, which is done when it is left."""
        return nullcontext() if self._stream is None else self._stream.current()

    def carry_out(self, program: Program, trials: Sequence[Trial], pixels: Pixels) -> None:
        """Has DALI's operators write these pixels."""
        assert isinstance(self.renderer, CheckedRenderer)
        with self._rendering, self.times.timing("render"):
            self.renderer.carry_out(program, trials, pixels)

    def collate(self, step: FramedStep, pixels: Pixels) -> Batch | None:
        """Returns the batch of a step whose pixels have been rendered."""
        with self.on_stream(), self.times.timing("collate"):
            return self._batch_of(step, pixels)

    def free_buffers(self) -> None:
        """Frees the memory that the host kernels keep for later batches."""
        if isinstance(self.renderer, HostRenderer):
            self.renderer.free_buffers()

    def hand_over(self, result: Batch) -> None:
        """Keeps torch from reusing a freed batch's memory while the consumer's stream still reads it."""
        if self._stream is not None:
            result._map(self._stream.hand_over)

    def close(self) -> None:
        """Stops the worker threads and closes the renderer."""
        self._workers.shutdown()
        self.renderer.close()
