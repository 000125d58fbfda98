"""Carries steps out: plans and reads on one thread, renders and collates on another."""

import atexit
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.format import Format
from dali_mm.core.recipe import Recipe
from dali_mm.core.render import Render
from dali_mm.core.sample import Source
from dali_mm.core.step import Position, Step
from dali_mm.errors import DataError, Error
from dali_mm.graph.host import HostRenderer
from dali_mm.graph.jobs import Job, Renderer, UndecodableError, read_job
from dali_mm.graph.operators import OperatorRenderer
from dali_mm.plan.bad_run import BadRun
from dali_mm.plan.planner import Planner
from dali_mm.runtime.ahead import Ahead
from dali_mm.runtime.placement import Placement

MAX_BAD_SAMPLES = 1000

_THREAD_NAME = "dali-mm"

_Rendered = tuple[Step, Batch | None, Sequence[Future[None]]]


@dataclass(slots=True)
class _Work:
    """A step on its way: as planned, as framed around the faults found so far, and its files."""

    planned: Step
    framed: Step
    jobs: dict[Render, Job] = field(default_factory=dict)
    faults: dict[Render, DataError] = field(default_factory=dict)


class Engine:
    """Its threads do not refer to the loader, so a loader that is dropped can be collected and stop them."""

    def __init__(
        self,
        recipe: Recipe,
        sources: Mapping[str, Source],
        format_: Format,
        placement: Placement,
        prefetch: int,
    ) -> None:
        self._recipe, self._sources, self._format = recipe, sources, format_
        self._placement, self._prefetch = placement, prefetch
        self._planner = self.new_planner()
        self._workers = ThreadPoolExecutor(placement.threads, f"{_THREAD_NAME} worker")
        self._readers = ThreadPoolExecutor(placement.threads, f"{_THREAD_NAME} reader")
        self._stages: list[Ahead[Any]] = []
        self._process = os.getpid()
        self.renderer: Renderer
        if placement.render == "host":
            self.renderer = HostRenderer(format_.patches, placement.threads, self._workers, prefetch + 2)
        else:
            self.renderer = OperatorRenderer(
                format_.patches,
                placement.threads,
                placement.device.index,
                jitters=recipe.colour is not None,
                turns=recipe.views.turn_portraits,
            )

        _engines.add(self)

    def new_planner(self) -> Planner:
        return Planner(
            self._recipe, self._sources, self._format, self._placement.rank, self._placement.world_size
        )

    def next(self, position: Position) -> tuple[Step, Batch | None]:
        """The next step as it turned out, and its batch unless no sample is left.

        The threads start from ``position`` if they are not running.
        """
        if os.getpid() != self._process:
            raise Error("a Loader cannot be used in a forked process; create it there, or use no workers")
        if not self._stages:
            read = Ahead(map(self._read, self._planner.steps(position)), 1, f"{_THREAD_NAME} plan")
            self._stages = [read, Ahead(self._rendered(read), self._prefetch, f"{_THREAD_NAME} render")]
        step, batch, writing = next(self._stages[-1])
        _finish(writing)
        return step, batch

    def stop(self) -> None:
        stages, self._stages = self._stages, []
        for stage in stages:
            stage.stop()
        for stage in stages:
            stage.join()

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # The threads are the parent's, and destroying its pipeline here would crash.
        if threading.current_thread().name.startswith(_THREAD_NAME):
            threading.Thread(target=self.close).start()  # The collector ran on a thread that must be joined.
            return
        self.stop()
        self._readers.shutdown()
        self._workers.shutdown()
        self.renderer.close()

    def _read(self, step: Step) -> _Work:
        work = _Work(step, step)
        self._settle(work)
        return work

    def _settle(self, work: _Work) -> None:
        """Frames the step and reads its files, again and again until every Render in it has been read."""
        while True:
            work.framed = self._planner.items.frame(work.planned, work.faults)
            for skip in work.framed.skips:
                skip.raise_if(self._recipe.on_error)
            unread = [render for render in dict.fromkeys(work.framed.renders) if render not in work.jobs]
            found = len(work.faults)
            for render, result in zip(unread, self._readers.map(_try_read, unread), strict=True):
                if isinstance(result, Job):
                    work.jobs[render] = result
                else:
                    work.faults[render] = result
            if len(work.faults) == found:
                return

    def _rendered(self, works: Iterator[_Work]) -> Iterator[_Rendered]:
        runs = {
            name: BadRun(len(source), MAX_BAD_SAMPLES, self._recipe) for name, source in self._sources.items()
        }
        return (self._render(work, runs) for work in works)

    def _render(self, work: _Work, runs: Mapping[str, BadRun]) -> _Rendered:
        while True:
            jobs = [work.jobs[render] for render in work.framed.renders]
            try:
                views = [job for job in jobs if job.render.geometry]
                pixels, writing = self.renderer.render(views, [job for job in jobs if job.render.patches])
                break
            except UndecodableError as error:
                work.faults |= error.faults
            self._settle(work)
        step = work.framed
        delivered = {item.id.source for item in step.items}
        for source in delivered:
            runs[source].end()
        for skip in step.skips[len(work.planned.skips) :]:
            if skip.scope == "sample" and skip.source not in delivered:
                runs[skip.source].extend(skip)
        if not step.items:
            return step, None, ()
        if self._placement.device.type != "cpu":
            _finish(writing)  # Collating copies the pixels there.
        entries = self._format.collate(step, pixels, self._placement.device)
        if self._placement.device.type == "cuda":
            torch.cuda.current_stream(self._placement.device).synchronize()  # Any stream may read the batch.
        return step, Batch(entries, [item.id for item in step.items]), writing


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register  # After DALI's own handler, and so run before it pulls the pipelines from under the threads.
def _close_all() -> None:
    for engine in list(_engines):
        engine.close()


def _finish(writing: Sequence[Future[None]]) -> None:
    for future in writing:
        future.result()


def _try_read(render: Render) -> Job | DataError:
    try:
        return read_job(render)
    except DataError as error:
        return DataError(str(error), error.reason)  # Without the traceback, which holds the file's bytes.
