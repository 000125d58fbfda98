"""Reads a step's files on a pool of threads, and frames the step around those that are bad."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

from dali_mm.core.render import Render
from dali_mm.core.step import Step
from dali_mm.errors import DataError
from dali_mm.graph.jobs import Job, read_jobs, reading_groups
from dali_mm.plan.bad_run import BadRun
from dali_mm.runtime.schedule import Schedule

MAX_BAD_SAMPLES = 1000


@dataclass(slots=True)
class Work:
    """A step on its way: as planned, as framed around the faults found so far, and its files."""

    planned: Step
    framed: Step
    read: dict[Render, Job] = field(default_factory=dict)
    faults: dict[Render, DataError] = field(default_factory=dict)

    @property
    def jobs(self) -> list[Job]:
        return [self.read[render] for render in self.framed.renders]


class Reader:
    def __init__(self, schedule: Schedule, pool: Executor) -> None:
        self._items, self._on_error, self._pool = schedule.planner.items, schedule.recipe.on_error, pool
        self._try_read = partial(_try_read, schedule.recipe.accept_truncated)
        self._runs = {
            name: BadRun(len(source), MAX_BAD_SAMPLES, schedule.recipe)
            for name, source in schedule.sources.items()
        }

    def read(self, step: Step) -> Work:
        work = Work(step, step)
        self.settle(work)
        return work

    def settle(self, work: Work) -> None:
        """Frames the step and reads its files, again and again until every Render in it has been read."""
        while True:
            work.framed = self._items.frame(work.planned, work.faults)
            for skip in work.framed.skips:
                skip.raise_if(self._on_error)
            # By item, so that a video's damage costs only the samples that use the damaged part.
            unread = (
                [r for r in dict.fromkeys(item.renders) if r not in work.read] for item in work.framed.items
            )
            groups = [group for renders in unread for group in reading_groups(renders)]
            found = len(work.faults)
            for group, result in zip(groups, self._pool.map(self._try_read, groups), strict=True):
                if isinstance(result, DataError):
                    work.faults |= dict.fromkeys(group, result)
                else:
                    work.read.update(zip(group, result, strict=True))
            if len(work.faults) == found:
                return

    def account(self, work: Work) -> None:
        """For each step once its faults are final. Raises when a source has stopped giving anything good."""
        delivered = {item.id.source for item in work.framed.items}
        for source in delivered:
            self._runs[source].end()
        for skip in work.framed.skips[len(work.planned.skips) :]:
            if skip.scope == "sample" and skip.source not in delivered:
                self._runs[skip.source].extend(skip)


def _try_read(accept_truncated: bool, group: Sequence[Render]) -> list[Job] | DataError:
    try:
        return read_jobs(group, accept_truncated)
    except DataError as error:
        return DataError(str(error), error.reason)  # Without the traceback, which holds the file's bytes.
