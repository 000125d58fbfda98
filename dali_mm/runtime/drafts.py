"""Does all the work for a batch that needs no GPU, for the helper process."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.pixels import Pixels
from dali_mm.core.step import FramedStep
from dali_mm.render.dali.program import Program, program_of
from dali_mm.render.dali.trial import Trial, trials_for
from dali_mm.render.decoder import check_jpegs
from dali_mm.render.host.renderer import HostRenderer
from dali_mm.render.jobs import Job, refusals
from dali_mm.runtime.batch_maker import recipient_of
from dali_mm.runtime.engine import Writing
from dali_mm.runtime.pickling import Destination
from dali_mm.runtime.schedule import Schedule
from dali_mm.util.stage_times import StageTimes
from dali_mm.util.threads import Workers

_CPU = torch.device("cpu")


class Draft(NamedTuple):
    """A step's batch on the CPU. Its tensors can be views of pixels that are still to be written."""

    is_collated: bool
    """If not, the format computes with the pixels, which is left to their device."""
    batch: Batch | None
    pixels: Pixels
    """It is empty if only the batch needs them."""
    program: Program | None
    """Writes the pixels, unless the host kernels have."""
    trials: Sequence[Trial]


class Drafter:
    """The ``StepOutput`` of the helper's engine, for the renderer that ``render`` names."""

    def __init__(self, schedule: Schedule, render: str, spare_batches: int) -> None:
        placement = replace(schedule.placement, render=render)
        self.recipient, self.times = recipient_of(placement), StageTimes()
        self._schedule, self._device, self._threads = schedule, placement.device, placement.threads
        self._is_final = render == "host" and placement.device == _CPU
        workers = Workers(placement.threads, "worker", partial(self.times.add, "render"))
        self._renderer = HostRenderer(
            schedule.format.recipe.outputs, placement.threads, workers, spare_batches
        )

    def make(self, step: FramedStep, jobs: Sequence[Job]) -> tuple[Draft | None, Writing]:
        """Returns the step's draft, or None if a file is refused, and the work that writes its pixels."""
        with self.times.timing("render"):
            draft, writing = self._uncollated(jobs)
        format_ = self._schedule.format
        if format_.reads_pixels(draft.pixels):
            if not self._is_final:
                return draft, writing
            if refusals(writing):
                return None, writing
        with self.times.timing("collate"):
            batch = self._schedule.batch(step, draft.pixels, _CPU)
        pixels = draft.pixels if draft.program or format_.pixel_path != "renderer" else {}
        return draft._replace(is_collated=True, batch=batch, pixels=pixels), writing

    def destination(self, draft: Draft) -> Destination | None:
        """Returns where the parent is to put the draft's tensors, or None if it uses them where they are."""
        unwritten = [draft.pixels[name] for name in draft.program.tensors] if draft.program else []
        return None if self._is_final else Destination(self._device, unwritten)

    def hand_over(self, result: Draft) -> None:
        """Does nothing, since the parent hands the batch over."""

    def close(self) -> None:
        """Does nothing, since the threads end with the process."""

    def _uncollated(self, jobs: Sequence[Job]) -> tuple[Draft, Writing]:
        if self.recipient == "host":
            pixels, writing = self._renderer.render(jobs)
            return Draft(False, None, pixels, None, ()), writing
        if self._device == _CPU:
            check_jpegs(jobs, self._threads)
        program = program_of(jobs, self._schedule.format.recipe, self._device)
        return Draft(False, None, program.pixels(_CPU), program._replace(rasters={}), trials_for(jobs)), ()
