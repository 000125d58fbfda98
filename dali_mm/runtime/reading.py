"""Reads each step's files on thread pools, and frames the step again if some of the files are bad."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from dali_mm.core.render import Render
from dali_mm.core.step import FramedStep, PlannedStep
from dali_mm.errors import DataError
from dali_mm.plan.views.step import Framer
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.render.job_files import read_jobs, reading_groups
from dali_mm.render.jobs import Job, Recipient
from dali_mm.runtime.compiling import compile_ahead
from dali_mm.storage.files import is_remote
from dali_mm.util.prefetcher import Prefetcher
from dali_mm.util.stage_times import StageTimes
from dali_mm.util.threads import FETCHERS, Thread, Workers, in_turn, result_of

StepSource = Callable[[Workers], Iterator[PlannedStep]]
"""A function that returns an iterator of planned steps, given threads on which it may read rows ahead."""

_FILES_AHEAD = 128
"""Planning runs ahead by this many files or samples, but by no fewer than 2 steps and no more than 32."""
_BYTES_AHEAD = 1 << 29
"""It also stops once the steps ahead would take this many bytes if all their images were decoded."""
_ReadResults = list[tuple[Render, Job | DataError]]


@dataclass(slots=True)
class StepFiles:
    """A step, framed to avoid the faults that are known so far, and the progress of reading its files."""

    step: FramedStep
    reading: list[Future[_ReadResults]] = field(default_factory=list)
    read: dict[Render, Job] = field(default_factory=dict)
    faults: dict[Render, DataError] = field(default_factory=dict)

    @property
    def jobs(self) -> list[Job]:
        """The job of each of the step's renders, in order. All files must have been read."""
        return [self.read[render] for render in self.step.renders]


class Reader:
    """Plans and frames steps ahead on one thread, and reads their files on thread pools.

    The iterator ``steps`` yields each step once the reading of its files has begun. ``idle`` is what an
    earlier Reader's ``end`` returned.
    """

    def __init__(
        self,
        planned_steps: StepSource,
        framer: Framer,
        threads: int,
        *,
        recipe: ResolvedRecipe,
        recipient: Recipient,
        times: StageTimes,
        idle: Workers | None = None,
    ) -> None:
        self._framer, self._thread_count = framer, threads
        self._recipe, self._recipient = recipe, recipient
        self._may_compile = recipient == "host"
        self._compiling: Thread | None = None
        self._local = idle or Workers(threads, "reader", partial(times.add, "read"))
        self._remote = Workers(max(FETCHERS, 8 * threads), "fetcher", partial(times.add, "read"))
        begun = times.timed("plan", map(self._begin, _each_in_turn(planned_steps(self._remote))))
        self.steps = Prefetcher(begun, _FILES_AHEAD, "plan", _prefetch_weight)

    @property
    def threads(self) -> list[Thread]:
        """The planning thread and all reading threads."""
        return [self.steps.thread, *self._local.threads, *self._remote.threads]

    def end(self, *callers: Thread) -> Workers | None:
        """Ends the threads, and waits for them and for ``callers``, which have been told to stop.

        Local readers that have nothing to do are returned instead. New threads would have to map the memory
        for decoding again, which for video costs a tenth of a short epoch.
        """
        self.steps.stop()
        self._remote.shutdown(wait=False)
        if not self._local.is_idle:
            self._local.shutdown(wait=False)
        for thread in (*callers, self.steps.thread, *self._remote.threads):
            thread.end()
        if self._compiling:
            self._compiling.stopping.set()
            self._compiling.end()
        if self._local.is_idle:
            return self._local
        self._local.shutdown()
        return None

    def finish(self, files: StepFiles) -> None:
        """Waits for the step's files, and frames it again until every file that it needs has been read."""
        while True:
            known_faults = len(files.faults)
            reading, files.reading = files.reading, []
            for future in reading:
                for render, result in result_of(future, lambda: self.threads):
                    if isinstance(result, Job):
                        files.read[render] = result
                    else:
                        files.faults[render] = result
            if len(files.faults) == known_faults:
                return
            self.frame_again(files)

    def frame_again(self, files: StepFiles) -> None:
        """Frames the step again to avoid its faults, and starts reading the files that it now lacks."""
        files.step = self._framer.frame(files.step.planned, files.faults)
        self._start_reading(files)

    def _begin(self, planned: PlannedStep) -> StepFiles:
        files = StepFiles(self._framer.frame(planned, {}))
        self._start_reading(files)
        return files

    def _start_reading(self, files: StepFiles) -> None:
        if not files.step.renders:
            return
        if self._may_compile:
            self._may_compile = False
            self._compiling = compile_ahead(self._recipe.outputs, files.step.renders[0])
        local_groups = []
        # Each sample's files are grouped separately, so that damage in a video loses only the samples that
        # use the damaged part.
        for item in files.step.shown:
            unread = [render for render in item.renders if not files.read or render not in files.read]
            for group in reading_groups(unread):
                if group[0].image.timestamp:
                    files.reading.append(self._local.submit(self._read, [group]))
                elif is_remote(group[0].image.blob):
                    files.reading.append(self._remote.submit(self._read, [group]))
                else:
                    local_groups.append(group)
        for first in range(min(len(local_groups), self._thread_count)):
            files.reading.append(self._local.submit(self._read, local_groups[first :: self._thread_count]))

    def _read(self, groups: Sequence[Sequence[Render]]) -> _ReadResults:
        """Returns each render with its job, or with its error if it cannot be read."""
        results: _ReadResults = []
        for group in groups:
            try:
                results += zip(
                    group, read_jobs(group, self._recipe.accept_truncated, self._recipient), strict=True
                )
            except DataError as error:
                if len(group) > 1 and (group[-1].geometry or not group[0].image.timestamp):
                    # One crop of a frame may have valid depth while another has none.
                    results += self._read([[render] for render in group])
                else:  # The error is copied because its traceback would keep the file's bytes in memory.
                    results += [(render, DataError(str(error), error.reason)) for render in group]
        return results


def _each_in_turn(steps: Iterator[PlannedStep]) -> Iterator[PlannedStep]:
    while True:
        with in_turn():
            step = next(steps, None)
        if step is None:
            return
        yield step


def _prefetch_weight(files: StepFiles) -> int:
    """Returns how much a step counts towards ``_FILES_AHEAD``.

    Samples count as well as files, because Python's garbage collector would repeatedly traverse thousands of
    prefetched samples.
    """
    size = max(len(files.step.renders), len(files.step.items))
    by_count = min(max(size, _FILES_AHEAD // 32), _FILES_AHEAD // 2)
    # Unlike the size of a file, the size of its pixels is known before it is read.
    pixels = sum([math.prod(render.image.whole.size) for render in files.step.renders])
    return max(by_count, 3 * pixels * _FILES_AHEAD // _BYTES_AHEAD)
