"""Carries steps out: plans and reads on one thread, renders and collates on another."""

import atexit
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.recipe import Recipe
from dali_mm.core.step import Position, Step
from dali_mm.errors import Error
from dali_mm.graph.host import HostRenderer
from dali_mm.graph.jobs import Renderer, UndecodableError
from dali_mm.graph.operators import OperatorRenderer
from dali_mm.runtime.ahead import THREAD_NAME, Ahead
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.reading import Reader, Work
from dali_mm.runtime.schedule import Schedule

_Rendered = tuple[Step, Batch | None, Sequence[Future[None]]]


def open_renderer(recipe: Recipe, placement: Placement, workers: Executor, spare_batches: int) -> Renderer:
    if placement.render == "host":
        return HostRenderer(placement.threads, workers, spare_batches)
    return OperatorRenderer(recipe, placement.threads, placement.device.index)


class Engine:
    """Its threads do not refer to the loader, so a loader that is dropped can be collected and stop them."""

    def __init__(self, schedule: Schedule, prefetch: int) -> None:
        placement = schedule.placement
        self._schedule, self._prefetch = schedule, prefetch
        self._workers = ThreadPoolExecutor(placement.threads, f"{THREAD_NAME} worker")
        self._readers = ThreadPoolExecutor(placement.threads, f"{THREAD_NAME} reader")
        self._stages: list[Ahead[Any]] = []
        self._process = os.getpid()
        self.renderer = open_renderer(schedule.recipe, placement, self._workers, prefetch + 2)
        _engines.add(self)

    def next(self, position: Position) -> tuple[Step, Batch | None]:
        """The next step as it turned out, and its batch if it has one.

        The threads start from ``position`` if they are not running.
        """
        if os.getpid() != self._process:
            raise Error("a Loader cannot be used in a forked process; create it there, or use no workers")
        if not self._stages:
            reader = Reader(self._schedule, self._readers)
            read = Ahead(map(reader.read, self._schedule.steps(position)), 1, f"{THREAD_NAME} plan")
            rendered = map(partial(self._render, reader), read)
            self._stages = [read, Ahead(rendered, self._prefetch, f"{THREAD_NAME} render")]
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
        if threading.current_thread().name.startswith(THREAD_NAME):
            threading.Thread(target=self.close).start()  # The collector ran on a thread that must be joined.
            return
        self.stop()
        self._readers.shutdown()
        self._workers.shutdown()
        self.renderer.close()

    def _render(self, reader: Reader, work: Work) -> _Rendered:
        while True:
            try:
                pixels, writing = self.renderer.render(work.jobs)
                break
            except UndecodableError as error:
                work.faults |= error.faults
            reader.settle(work)
        reader.account(work)
        step, device = work.framed, self._schedule.placement.device
        if device.type != "cpu" or self._schedule.format.waits_for_pixels(step):
            _finish(writing)
        batch = self._schedule.batch(step, pixels)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # Any stream may read the batch.
        return step, batch, writing


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register  # After DALI's own handler, and so run before it pulls the pipelines from under the threads.
def _close_all() -> None:
    for engine in list(_engines):
        engine.close()


def _finish(writing: Sequence[Future[None]]) -> None:
    for future in writing:
        future.result()
