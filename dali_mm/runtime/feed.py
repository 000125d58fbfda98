"""Feeds steps to a plain DALI pipeline, which renders them itself when its iterator asks for them."""

import copy
import time
from collections.abc import Sequence
from functools import partial

from dali_mm.core.position import Position
from dali_mm.core.step import FramedStep
from dali_mm.plan.tally import Tally
from dali_mm.render.jobs import Job, Recipient
from dali_mm.runtime.engine import Writing
from dali_mm.runtime.schedule import Schedule
from dali_mm.util.stage_times import StageTimes

STEPS_KEPT = 64
"""The pipeline's outputs can be packed into a batch for this many steps after they were fed."""
_BLANKS_AFTER_FAILURE = 4


class _UnrenderedJobs:
    """The engine's output for a plain pipeline: a step's files, ready to be fed into the graph."""

    recipient: Recipient = "fixed graph"

    def __init__(self, times: StageTimes) -> None:
        self.times = times

    def make(self, step: FramedStep, jobs: Sequence[Job]) -> tuple[Sequence[Job] | None, Writing]:
        return (jobs if step.gives_batch else None), ()

    def hand_over(self, result: Sequence[Job]) -> None:
        pass

    def close(self) -> None:
        pass


class Feed:
    """Supplies the files of each step to a plain pipeline's callback.

    The callback runs on the training thread, so an engine reads the files ahead and the callback only takes
    them.
    """

    def __init__(self, schedule: Schedule, start: Position, times: StageTimes) -> None:
        self.fed: dict[int, list[tuple[FramedStep, Tally]] | BaseException] = {}
        """What was fed under each step number that passes through the graph.

        A value is an error, or a list of steps with their tallies. The last step was fed, and any before it
        gave no batch.
        """
        self.wait_seconds = 0.0
        self.engine = schedule.engine(_UnrenderedJobs(times), prefetch=1)
        self._schedule, self._start, self._number = schedule, start, 0
        self._failure: tuple[int, Exception] | None = None

    def take(self, iteration: int) -> tuple[int, Sequence[Job]]:
        """Returns the next step's number and jobs. ``iteration`` is 0 again after the iterator was reset."""
        if iteration == 0 and self._number:
            self.engine.stop()
            self._start, self._failure = self._schedule.start, None
        self._number += 1
        self.fed.pop(self._number - STEPS_KEPT, None)
        if self._failure is None:
            try:
                return self._number, self._next_jobs()
            except StopIteration:
                raise
            except Exception as error:  # noqa: BLE001
                # Raising the error now would lose the batches that DALI has already prefetched.
                self._failure = self._number, error
        # Blank steps carry the error to ``RecipePipeline.pack``, which raises it. If the caller does not pack
        # them, the error is raised here a few steps later.
        failed_at, failure = self._failure
        self.fed[self._number] = failure
        if self._number - failed_at >= _BLANKS_AFTER_FAILURE:
            raise copy.copy(failure)
        return self._number, []

    def _next_jobs(self) -> Sequence[Job]:
        """Returns the jobs of the next step that gives a batch, and records the steps up to it in ``fed``."""
        started, steps = time.perf_counter(), []
        try:
            while True:
                step, tally, jobs = self.engine.next(partial(self._schedule.steps, self._start))
                steps.append((step, tally))
                if jobs is not None:
                    self.fed[self._number] = steps
                    return jobs
        finally:
            self.wait_seconds += time.perf_counter() - started
