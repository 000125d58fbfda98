"""Reads a step's files on a pool of threads, and frames the step around those that are bad."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from dali_mm.core.render import Render
from dali_mm.core.step import Step
from dali_mm.errors import DataError
from dali_mm.graph.jobs import Job, read_jobs, reading_groups
from dali_mm.plan.bad_run import BadRun
from dali_mm.runtime.ahead import THREAD_NAME
from dali_mm.runtime.schedule import Schedule
from dali_mm.storage.files import is_remote

MAX_BAD_SAMPLES = 1000

_READS_IN_FLIGHT = 64
_Read = list[Job | tuple[Render, DataError]]


class ReadingPools:
    """Threads start when they are first needed, so local data never starts those that wait for a store."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.local = ThreadPoolExecutor(threads, f"{THREAD_NAME} reader")
        self.remote = ThreadPoolExecutor(max(_READS_IN_FLIGHT, 8 * threads), f"{THREAD_NAME} fetcher")

    def shutdown(self, wait: bool = True) -> None:
        for pool in (self.local, self.remote):
            pool.shutdown(wait, cancel_futures=True)


@dataclass(slots=True)
class Work:
    """A step on its way: as planned, as framed around the faults found so far, and its files."""

    planned: Step
    framed: Step
    reading: list[Future[_Read]] = field(default_factory=list)
    read: dict[Render, Job] = field(default_factory=dict)
    faults: dict[Render, DataError] = field(default_factory=dict)

    @property
    def jobs(self) -> list[Job]:
        return [self.read[render] for render in self.framed.renders]


class Reader:
    def __init__(self, schedule: Schedule, pools: ReadingPools, *, leaves_depth: bool = False) -> None:
        self._items, self._recipe, self._pools = schedule.planner.items, schedule.recipe, pools
        self._leaves_depth = leaves_depth
        self._runs = {
            name: BadRun(len(source), MAX_BAD_SAMPLES, schedule.recipe)
            for name, source in schedule.sources.items()
        }

    def read(self, step: Step) -> Work:
        return self.settled(self.begin(step))

    def begin(self, step: Step) -> Work:
        """Starts reading, and does not wait."""
        return self.reframed(Work(step, step))

    def reframed(self, work: Work) -> Work:
        """Frames the step around its faults, and starts reading the files that it then lacks."""
        work.framed = self._items.frame(work.planned, work.faults)
        for skip in work.framed.skips:
            skip.raise_if(self._recipe.on_error)
        local, pools = [], self._pools
        # By item, so that a video's damage costs only the samples that use the damaged part.
        for item in work.framed.items:
            for group in reading_groups([r for r in item.renders if not work.read or r not in work.read]):
                image = group[0].image
                if is_remote(image.blob) or image.moment:
                    work.reading.append(
                        (pools.local if image.moment else pools.remote).submit(self._read, [group])
                    )
                else:
                    local.append(group)
        shares = (local[first :: pools.threads] for first in range(min(len(local), pools.threads)))
        work.reading += [pools.local.submit(self._read, share) for share in shares]
        return work

    def settled(self, work: Work) -> Work:
        """Waits for its files, and frames it again until every Render in it has been read."""
        while True:
            found, (reading, work.reading) = len(work.faults), (work.reading, [])
            for result in (result for future in reading for result in future.result()):
                if isinstance(result, Job):
                    work.read[result.render] = result
                else:
                    work.faults[result[0]] = result[1]
            if len(work.faults) == found:
                return work
            self.reframed(work)

    def account(self, work: Work) -> None:
        """For each step once its faults are final. Raises when a source has stopped giving anything good."""
        delivered = {item.id.source for item in work.framed.items}
        for source in delivered:
            self._runs[source].end()
        for skip in work.framed.skips[len(work.planned.skips) :]:
            if skip.scope == "sample" and skip.source not in delivered:
                self._runs[skip.source].extend(skip)

    def _read(self, groups: Sequence[Sequence[Render]]) -> _Read:
        results: _Read = []
        for group in groups:
            try:
                results += read_jobs(group, self._recipe.accept_truncated, self._leaves_depth)
            except DataError as error:
                if len(group) > 1 and not group[0].image.moment:
                    results += self._read(
                        [[render] for render in group]
                    )  # One crop may have depth, one none.
                else:  # Without the traceback, which holds the file's bytes.
                    results += [(render, DataError(str(error), error.reason)) for render in group]
        return results
