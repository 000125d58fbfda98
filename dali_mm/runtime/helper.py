"""Plans, reads and renders steps in a forked process, and collates them in this one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.batch import Batch
from dali_mm.core.media import Clip
from dali_mm.core.position import Position
from dali_mm.core.scene import Scene
from dali_mm.core.step import FramedStep
from dali_mm.render.host.renderer import HostRenderer
from dali_mm.render.jobs import Job, refusals
from dali_mm.runtime.batch_maker import BatchMaker, recipient_of
from dali_mm.runtime.engine import Writing
from dali_mm.runtime.schedule import Schedule
from dali_mm.runtime.shared_memory import Parcel, SharedMemory
from dali_mm.util.forks import Fork, ForkError
from dali_mm.util.prefetcher import Prefetcher
from dali_mm.util.stage_times import StageTimes
from dali_mm.util.threads import Workers, wait_for

_BATCHES_IN_TRANSIT = 4


class Helper:
    """The steps from ``start`` up to the first one that has no samples. Raises ``ForkError`` if it fails.

    DALI's operators run in this process, since the fork cannot use its GPU. The fork then only reads.
    """

    def __init__(self, schedule: Schedule, start: Position, maker: BatchMaker, prefetch: int) -> None:
        spare = prefetch + _BATCHES_IN_TRANSIT
        try:
            self._memory = memory = SharedMemory(spare)
        except OSError as error:
            raise ForkError(error) from None
        parcels = _parcels(schedule, start, memory, spare)

        def next_parcel(returned: list[int]) -> Parcel | None:
            memory.release(returned)
            return next(parcels, None)

        self._fork = Fork(next_parcel)
        self._batches = Prefetcher(_batches(self._fork, memory, maker), prefetch, "render")

    def next(self) -> tuple[FramedStep, Batch | None] | None:
        """Returns the next step and its batch, or None after the last."""
        wait_for(self._batches.wait, tuple)
        return next(self._batches, None)

    def close(self) -> None:
        """Ends the process, and frees the memory that no batch uses."""
        self._batches.stop()
        self._batches.thread.end()
        self._fork.close()
        self._memory.close()


def _batches(
    fork: Fork, memory: SharedMemory, maker: BatchMaker
) -> Iterator[tuple[FramedStep, Batch | None]]:
    while parcel := fork.call(memory.returned()):
        yield _finished(maker, *memory.unpack(parcel))


def _finished(
    maker: BatchMaker, step: FramedStep, work: Any, seconds: dict[Any, float]
) -> tuple[FramedStep, Batch | None]:
    for stage, spent in seconds.items():
        maker.times.add(stage, spent)
    if isinstance(work, dict):
        return step, maker.collate(step, work)
    batch, writing = maker.make(step, work)
    if refusals(writing):
        raise ForkError("the decoder has refused a file")
    return step, batch


class _Unfinished:
    """The fork's ``StepOutput``. Its result is the step's pixels, or else the jobs for DALI's operators."""

    def __init__(self, schedule: Schedule, memory: SharedMemory, spare: int) -> None:
        self.recipient, self.times = recipient_of(schedule.placement), StageTimes()
        threads = schedule.placement.threads
        workers = Workers(threads, "worker", partial(self.times.add, "render"))
        self._renderer = HostRenderer(
            schedule.format.recipe.outputs, threads, workers, spare, memory.allocate
        )

    def make(self, step: FramedStep, jobs: Sequence[Job]) -> tuple[Any, Writing]:
        return self._renderer.render(jobs) if self.recipient == "host" else (jobs, ())

    def hand_over(self, result: Any) -> None:
        pass

    def close(self) -> None:
        pass


def _parcels(schedule: Schedule, start: Position, memory: SharedMemory, spare: int) -> Iterator[Parcel]:
    """Runs in the fork."""
    output = _Unfinished(schedule, memory, spare)
    engine, steps = schedule.engine(output, prefetch=2), partial(schedule.steps_with_samples, start)
    for step, work in iter(lambda: engine.next(steps), None):
        yield memory.pack((step, work, output.times.taken()), _reduced)


def _reduced(value: Any) -> Any:
    """Pickles a step without the functions and the frames of scenes, which only planning needs."""
    kind: Any = type(value)
    if kind is torch.Tensor:
        return _tensor, (value.view(torch.uint8).numpy(), value.dtype)
    if kind is Scene:
        value = replace(value, frames=(), covisibility=None)
    elif kind is Clip:
        value = replace(value, frame=None)
    return (kind, arguments_of(value)) if (arguments_of := _arguments_of(kind)) else NotImplemented


def _tensor(values: NDArray[np.uint8], dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(values).view(dtype)


@cache
def _arguments_of(kind: type) -> Callable[[Any], tuple[Any, ...]] | None:
    """Returns what gives the fields of a dataclass. Its own way of pickling is three times as slow."""
    if (
        is_dataclass(kind)
        and len(fields(kind)) > 1
        and all(one.init and not one.kw_only for one in fields(kind))
    ):
        return attrgetter(*(one.name for one in fields(kind)))
    return None
