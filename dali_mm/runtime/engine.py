"""Runs planned steps on background threads, for ``Loader``, ``build_pipeline`` and ``InferenceProcessor``."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from dali_mm.core.step import FramedStep, PlannedStep
from dali_mm.errors import Error
from dali_mm.plan.error_budget import ErrorBudget
from dali_mm.plan.tally import Tally, tally_of
from dali_mm.plan.views.step import Framer
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.render.host.buffers import keep_freed_pages
from dali_mm.render.jobs import Job, Recipient, Refusals, refusals
from dali_mm.runtime.reading import Reader, StepFiles, StepSource
from dali_mm.util.prefetcher import Prefetcher
from dali_mm.util.stage_times import StageTimes
from dali_mm.util.threads import Workers, own_thread, wait_for

_Result = TypeVar("_Result")

Writing = Sequence[Future[Refusals]]
"""Work that is still writing a result's pixels. Each future tells which files the decoder refused."""


class StepOutput(Protocol[_Result]):
    """Makes the result of a step, such as a batch, from the step and the contents of its files."""

    recipient: Recipient
    """What renders the jobs that ``make`` gets."""
    times: StageTimes

    def make(self, step: FramedStep, jobs: Sequence[Job]) -> tuple[_Result | None, Writing]:
        """Returns the step's result, and the work that may still be writing its pixels.

        The result is None if the step gives none, or if the decoder has already refused a file.
        """

    def hand_over(self, result: _Result) -> None:
        """Prepares the result for the consumer. It runs on the consumer's thread, just before delivery."""

    def close(self) -> None:
        """Releases the output's threads and memory."""


class _Made(NamedTuple):
    """A step and its result, whose pixels may still be being written."""

    files: StepFiles
    tally: Tally
    result: Any
    writing: Writing


class Engine(Generic[_Result]):
    """Prefetches the results of steps. One thread plans steps and starts their reads, and another renders.

    The threads hold no reference to the engine's owner, so an owner that is dropped can be garbage-collected,
    which closes the engine.
    """

    def __init__(
        self,
        recipe: ResolvedRecipe,
        framer: Framer,
        rows_by_source: Mapping[str, int],
        output: StepOutput[_Result],
        *,
        threads: int,
        prefetch: int,
        world_size: int,
        on_close: Callable[[], None],
    ) -> None:
        self.on_close = [on_close]
        self._recipe, self._world_size = recipe, world_size
        self._framer = framer
        self._rows_by_source = rows_by_source
        self._output = output
        self._threads, self._prefetch, self._process = threads, prefetch, os.getpid()
        self._running: tuple[Reader, Prefetcher[_Made]] | None = None
        self._error_budget: ErrorBudget | None = None
        self._idle_readers: Workers | None = None
        _engines.add(self)
        keep_freed_pages()

    def next(self, steps: StepSource) -> tuple[FramedStep, Tally, _Result | None]:
        """Returns the next step, without the samples that failed, and its tally and result.

        If the engine is not running, it starts on ``steps``. Otherwise it continues with the steps it has.
        Raises ``StopIteration`` after the last step.
        """
        if os.getpid() != self._process:
            raise Error(
                "a Loader cannot be used in a forked process; create the Loader in that process, or use no "
                "worker processes"
            )
        if self._running is None:
            self._start(steps)
        assert self._running is not None
        reader, results = self._running
        wait_for(results.wait, lambda: reader.threads)
        files, tally, result, _ = self._finish(reader, next(results))
        self.deliver(tally, result)
        return files.step, tally, result

    def run(self, planned: PlannedStep) -> tuple[FramedStep, _Result | None]:
        """Is like ``next`` for one given step, on an engine that prefetches nothing and has no budget."""
        if self._running is None:
            self._start(lambda fetchers: iter(()))
        assert self._running is not None
        reader, files = self._running[0], StepFiles(self._framer.frame(planned, {}))
        reader.frame_again(files)
        files, _, result, _ = self._finish(reader, self._make(reader, files))
        if result is not None:
            self._output.hand_over(result)
        return files.step, result

    def _finish(self, reader: Reader, made: _Made) -> _Made:
        """Waits for the pixels, and makes the step again without any file that the decoder refuses."""
        while refused := refusals(made.writing):
            made.files.faults |= refused
            reader.frame_again(made.files)
            made = self._make(reader, made.files)
        return made

    def deliver(self, tally: Tally, result: _Result | None) -> None:
        """Charges the step's faults to the error budget, and prepares its result for the consumer."""
        self._error_budget = self._error_budget or ErrorBudget(
            self._recipe, self._rows_by_source, self._world_size
        )
        self._error_budget.add_step(tally)
        if result is not None:
            self._output.hand_over(result)

    def plan_with(self, framer: Framer, rows_by_source: Mapping[str, int]) -> None:
        """Replaces the framer and the sources' sizes, from the next start on."""
        self._framer, self._rows_by_source = framer, rows_by_source

    def stop(self) -> None:
        """Drops what was prefetched, and waits for the threads. The next call of ``next`` starts anew."""
        self.pause()
        self._error_budget = None

    def pause(self) -> None:
        """Is like ``stop``, but the error budget remembers the steps so far."""
        if self._running is not None:
            reader, results = self._running
            self._running = None
            results.stop()
            self._idle_readers = reader.end(results.thread)

    def close(self) -> None:
        """Stops the threads and closes the output. It does nothing in a forked process."""
        if os.getpid() != self._process:
            return  # The threads belong to the parent process, and destroying its pipelines would crash.
        if own_thread():
            # The garbage collector has run on one of the threads that closing must wait for.
            threading.Thread(target=self.close).start()
            return
        self.stop()
        if self._idle_readers:
            self._idle_readers.shutdown()
            self._idle_readers = None
        while self.on_close:
            self.on_close.pop()()
        self._output.close()

    def _start(self, steps: StepSource) -> None:
        reader = Reader(
            steps,
            self._framer,
            self._threads,
            recipe=self._recipe,
            recipient=self._output.recipient,
            times=self._output.times,
            idle=self._idle_readers,
        )
        self._idle_readers = None
        results = Prefetcher(map(partial(self._make, reader), reader.steps), self._prefetch, "render")
        self._running = reader, results

    def _make(self, reader: Reader, files: StepFiles) -> _Made:
        reader.finish(files)
        tally = tally_of(files.step, self._recipe.weigh_by)
        return _Made(files, tally, *self._output.make(files.step, files.jobs))


_engines: weakref.WeakSet[Engine[Any]] = weakref.WeakSet()


# This is registered after DALI's own handler, and so runs before DALI destroys pipelines that threads use.
@atexit.register
def _close_all() -> None:
    for engine in list(_engines):
        engine.close()
