"""Reads a step's files on a pool of threads, and frames the step around those that are bad."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from dali_mm.core.render import Render
from dali_mm.core.step import Position, Step
from dali_mm.core.threads import FETCHERS, Thread, Workers, result_of
from dali_mm.errors import DataError
from dali_mm.graph.jobs import Job, read_jobs, reading_groups
from dali_mm.plan.bad_run import BadRun
from dali_mm.runtime.ahead import Ahead
from dali_mm.runtime.error_budget import ErrorBudget
from dali_mm.runtime.schedule import Schedule
from dali_mm.storage.files import is_remote

MAX_BAD_SAMPLES = 1000

_FILES_AHEAD = 128
"""Planning runs ahead by this many files or samples, within 2 and 32 steps."""
_Read = list[Job | tuple[Render, DataError]]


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
    """``works`` gives the steps from ``start`` on, each with its reading begun."""

    def __init__(self, schedule: Schedule, start: Position, *, leaves_depth: bool = False) -> None:
        self._items, self._recipe, self._leaves_depth = schedule.planner.items, schedule.recipe, leaves_depth
        self._planner = schedule.planner
        self._runs = {
            name: BadRun(len(source), MAX_BAD_SAMPLES, schedule.recipe)
            for name, source in schedule.sources.items()
        }
        self._budget = ErrorBudget(schedule.recipe.error_budget, schedule.sources)
        self._shares = threads = schedule.placement.threads
        self._local, self._remote = Workers(threads, "reader"), Workers(max(FETCHERS, 8 * threads), "fetcher")
        begun = (self.reframed(Work(step, step)) for step in schedule.steps(start, self._remote))
        self.works = Ahead(begun, _FILES_AHEAD, "plan", _weight)

    @property
    def threads(self) -> list[Thread]:
        return [self.works.thread, *self._local.threads, *self._remote.threads]

    def stop(self) -> None:
        """Does not wait for the threads."""
        self.works.stop()
        self._local.shutdown(wait=False)
        self._remote.shutdown(wait=False)

    def reframed(self, work: Work) -> Work:
        """Frames the step around its faults, and starts reading the files that it then lacks."""
        work.framed = self._items.frame(work.planned, work.faults)
        for skip in work.framed.skips:
            skip.raise_if(self._recipe.on_error)
        if self._recipe.fillers == "repeat" and work.framed.is_owed and not work.framed.items:
            work.framed = self._planner.with_repeated_samples(work.framed, work.faults)
        local = []
        # By item, so that a video's damage costs only the samples that use the damaged part.
        for item in work.framed.shown if work.framed.renders else ():
            for group in reading_groups([r for r in item.renders if not work.read or r not in work.read]):
                if group[0].image.moment:
                    work.reading.append(self._local.submit(self._read, [group]))
                elif is_remote(group[0].image.blob):
                    work.reading.append(self._remote.submit(self._read, [group]))
                else:
                    local.append(group)
        shares = (local[first :: self._shares] for first in range(min(len(local), self._shares)))
        work.reading += [self._local.submit(self._read, share) for share in shares]
        return work

    def settled(self, work: Work) -> Work:
        """Waits for its files, and frames it again until every Render in it has been read."""
        while True:
            found, (reading, work.reading) = len(work.faults), (work.reading, [])
            for result in (
                result for future in reading for result in result_of(future, lambda: self.threads)
            ):
                if isinstance(result, Job):
                    work.read[result.render] = result
                else:
                    work.faults[result[0]] = result[1]
            if len(work.faults) == found:
                return work
            self.reframed(work)

    def account(self, work: Work) -> None:
        """For each step once its faults are final. Raises when a source gives too little that is good."""
        delivered = {item.id.source for item in work.framed.items}
        for source in delivered:
            self._runs[source].end()
        for skip in work.framed.skips[len(work.planned.skips) :]:
            if skip.scope == "sample" and skip.source not in delivered:
                self._runs[skip.source].extend(skip)
        self._budget.spend(work.framed)

    def _read(self, groups: Sequence[Sequence[Render]]) -> _Read:
        results: _Read = []
        for group in groups:
            try:
                results += read_jobs(group, self._recipe.accept_truncated, self._leaves_depth)
            except DataError as error:
                if len(group) > 1 and not group[0].image.moment:
                    # One crop may have depth, and another none.
                    results += self._read([[render] for render in group])
                else:  # Without the traceback, which holds the file's bytes.
                    results += [(render, DataError(str(error), error.reason)) for render in group]
        return results


def _weight(work: Work) -> int:
    """Samples count too: thousands that wait would be traversed by Python's collector again and again."""
    return min(max(len(work.framed.renders), len(work.framed.items), _FILES_AHEAD // 32), _FILES_AHEAD // 2)
