"""Makes batches in a forked process, as far as they can be made without a GPU."""

import pickle
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from dali_mm.core.batch import Batch
from dali_mm.core.position import Position
from dali_mm.core.step import FramedStep
from dali_mm.plan.tally import Tally
from dali_mm.render.dali.program import ProgrammedJobs, program_of
from dali_mm.render.host.buffers import allocate_with
from dali_mm.render.host.renderer import HostRenderer
from dali_mm.render.jobs import Job, refusals
from dali_mm.runtime.batch_maker import BatchMaker, origin_of, recipient_of
from dali_mm.runtime.engine import Writing
from dali_mm.runtime.layout_forks import LayoutForks
from dali_mm.runtime.pickling import pickled
from dali_mm.runtime.schedule import Schedule
from dali_mm.runtime.shared_memory import Parcel, SharedMemory
from dali_mm.util.forks import Fork, ForkError
from dali_mm.util.prefetcher import Prefetcher
from dali_mm.util.stage_times import StageTimes
from dali_mm.util.threads import Workers, wait_for

_BATCHES_IN_TRANSIT = 4


class Helper:
    """The steps from ``start`` up to the first one that has no samples. Raises ``ForkError`` if it fails.

    The fork cannot use this process's GPU. So it gives whole batches only for the CPU. For a GPU it gives the
    pixels of the host kernels, and for DALI's operators their inputs. With ``forks_again``, forks of its own
    lay the rows out.
    """

    def __init__(
        self, schedule: Schedule, start: Position, maker: BatchMaker, prefetch: int, *, forks_again: bool
    ) -> None:
        spare = prefetch + _BATCHES_IN_TRANSIT
        try:
            self._memory = memory = SharedMemory(spare)
        except OSError as error:
            raise ForkError(error) from None
        # OpenMP hangs on the thread that forked, so that one only passes the parcels on.
        parcels = Prefetcher(_parcels(schedule, start, memory, spare, forks_again), 1, "pack")

        def next_parcel(returned: list[int]) -> Parcel | None:
            memory.release(returned)
            return next(parcels, None)

        self._fork = Fork(next_parcel)
        self._batches = Prefetcher(_batches(self._fork, memory, schedule, maker), prefetch, "render")

    def next(self) -> tuple[Tally, Batch | None] | None:
        """Returns the next step's tally and its batch, or None after the last."""
        wait_for(self._batches.wait, tuple)
        return next(self._batches, None)

    def close(self) -> None:
        """Ends the process, and frees the memory that no batch uses."""
        self._batches.stop()
        self._batches.thread.end()
        self._fork.close()
        self._memory.close()


def _batches(
    fork: Fork, memory: SharedMemory, schedule: Schedule, maker: BatchMaker
) -> Iterator[tuple[Tally, Batch | None]]:
    while parcel := fork.call(memory.returned()):
        yield _finished(schedule, maker, *memory.unpack(parcel))


def _finished(
    schedule: Schedule, maker: BatchMaker, tally: Tally, step: Any, work: Any, seconds: dict[Any, float]
) -> tuple[Tally, Batch | None]:
    for stage, spent in seconds.items():
        maker.times.add(stage, spent)
    if _makes_batches(schedule):
        batch, pixels = work
        if step is not None:  # Only our own fork has written these bytes.
            batch._origin = origin_of(schedule.format, cache(partial(pickle.loads, step)), pixels)
        return tally, batch
    if isinstance(work, dict):
        return tally, maker.collate(step, work)
    batch, writing = maker.make(step, work)
    if refusals(writing):
        raise ForkError("the decoder has refused a file")
    return tally, batch


def _makes_batches(schedule: Schedule) -> bool:
    return schedule.placement.device.type == "cpu" and schedule.placement.render == "host"


class _Unfinished:
    """The fork's ``StepOutput`` if it cannot make batches. Its result is the step's pixels, or its jobs."""

    def __init__(self, schedule: Schedule, spare: int) -> None:
        self.recipient, self.times = recipient_of(schedule.placement), StageTimes()
        self._recipe, threads = schedule.format.recipe, schedule.placement.threads
        self._device = "cpu" if schedule.placement.device.index is None else "gpu"
        workers = Workers(threads, "worker", partial(self.times.add, "render"))
        self._renderer = HostRenderer(self._recipe.outputs, threads, workers, spare)

    def make(self, step: FramedStep, jobs: Sequence[Job]) -> tuple[Any, Writing]:
        if self.recipient == "host":
            return self._renderer.render(jobs)
        programmed = ProgrammedJobs(jobs)
        programmed.program = program_of(jobs, self._recipe, self._device)
        return programmed, ()

    def hand_over(self, result: Any) -> None:
        pass

    def close(self) -> None:
        pass


def _parcels(
    schedule: Schedule, start: Position, memory: SharedMemory, spare: int, forks_again: bool
) -> Iterator[Parcel]:
    """Runs in the fork. The step of a whole batch goes as a pickle of its own, which only a preview opens."""
    if forks_again:
        schedule.planner.take_rows_from(LayoutForks(schedule).samples)
    allocate_with(memory.allocate)
    is_whole = _makes_batches(schedule)
    output: Any = (
        BatchMaker(schedule.format, schedule.placement, schedule.batch, spare)
        if is_whole
        else _Unfinished(schedule, spare)
    )
    engine, steps = schedule.engine(output, prefetch=2), partial(schedule.steps_with_samples, start)
    for step, tally, work in iter(lambda: engine.next(steps), None):
        sent: object = step
        if is_whole:
            origin = getattr(work, "_origin", None)
            sent, work = origin and np.frombuffer(pickled(step), np.uint8), (work, origin and origin.pixels)
        yield memory.pack((tally, sent, work, output.times.taken()), is_kept=is_whole)
