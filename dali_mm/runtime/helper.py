"""Makes batches in a forked process, as far as they can be made without a GPU."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.batch import Batch
from dali_mm.core.position import Position
from dali_mm.plan.tally import Tally
from dali_mm.render.host.buffers import allocate_with
from dali_mm.runtime.batch_maker import BatchMaker, origin_of
from dali_mm.runtime.drafts import Draft, Drafter
from dali_mm.runtime.layout_ahead import MAX_FORKS, LayoutAhead, read_singly
from dali_mm.runtime.schedule import Schedule
from dali_mm.runtime.shared_memory import Parcel, SharedMemory
from dali_mm.runtime.step_pickles import StepPickles
from dali_mm.util.forks import Fork, ForkError
from dali_mm.util.prefetcher import Prefetcher
from dali_mm.util.threads import wait_for

Bytes = NDArray[np.uint8]

_BATCHES_IN_TRANSIT = 4


class Helper:
    """The steps from ``start`` up to the first one that has no samples. Raises ``ForkError`` if it fails.

    The fork cannot use this process's GPU, so it sends a ``Draft`` of each batch. With ``forks_again``, forks
    of its own lay the rows out.
    """

    def __init__(
        self, schedule: Schedule, start: Position, maker: BatchMaker, prefetch: int, *, forks_again: bool
    ) -> None:
        spare = prefetch + _BATCHES_IN_TRANSIT
        try:
            self._memory = memory = SharedMemory(spare)
        except OSError as error:
            raise ForkError(error) from None
        drafter = partial(Drafter, schedule, maker.renderer.name, spare)
        # OpenMP hangs on the thread that forked, so that one only passes the parcels on.
        parcels = Prefetcher(_parcels(schedule, start, memory, drafter, forks_again), 1, "pack")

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
        yield _finished(schedule, maker, *_received(maker, memory, parcel))


def _received(maker: BatchMaker, memory: SharedMemory, parcel: Parcel) -> tuple[Tally, Draft, Bytes]:
    """Unpacks a parcel onto the device, and writes the pixels that it leaves to DALI's operators."""
    try:
        with maker.on_stream():
            tally, draft, step, seconds = memory.unpack(parcel)
            if draft.program:
                maker.carry_out(draft.program, draft.trials, draft.pixels)
    except Exception as error:  # The threads find the refused file, or fall back on the host kernels.
        raise ForkError(error) from error
    for stage, spent in seconds.items():
        maker.times.add(stage, spent)
    return tally, draft, step


def _finished(
    schedule: Schedule, maker: BatchMaker, tally: Tally, draft: Draft, step: Bytes
) -> tuple[Tally, Batch | None]:
    read_step = partial(_step_pickles(schedule, draft).loads, step.data)
    if not draft.is_collated:
        return tally, maker.collate(read_step(), draft.pixels)
    if draft.batch is not None and len(step):
        draft.batch._origin = origin_of(schedule.format, cache(read_step), draft.pixels)
    return tally, draft.batch


def _step_pickles(schedule: Schedule, draft: Draft) -> StepPickles:
    sources = read_singly(schedule.laid_out_ahead) if draft.is_collated else {}
    steady = {name: source for name, source in sources.items() if source.can_be_cached}
    return StepPickles(steady, schedule.planner.items)


def _parcels(
    schedule: Schedule,
    start: Position,
    memory: SharedMemory,
    drafter: Callable[[], Drafter],
    forks_again: bool,
) -> Iterator[Parcel]:
    """Runs in the fork. Each step goes as a pickle of its own, which is opened only if it is needed."""
    if forks_again:  # The engine has no threads yet, whose locks the forks would copy.
        forks = min(schedule.placement.threads, MAX_FORKS)
        ahead = LayoutAhead(schedule.laid_out_ahead, schedule.planner.items, forks)
        schedule.planner.take_rows_from(lambda: ahead)
    allocate_with(memory.allocate)
    output = drafter()
    engine, steps = schedule.engine(output, prefetch=2), partial(schedule.steps_with_samples, start)
    for step, tally, draft in iter(lambda: engine.next(steps), None):
        assert draft is not None
        is_needed = step.shown or not draft.is_collated
        data = np.frombuffer(_step_pickles(schedule, draft).dumps(step) if is_needed else b"", np.uint8)
        yield memory.pack((tally, draft, data, output.times.taken()), output.destination(draft))
