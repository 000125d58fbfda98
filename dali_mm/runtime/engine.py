"""Carries steps out: plans and reads on one thread, renders and collates on another."""

import atexit
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.recipe import Recipe
from dali_mm.core.step import Position, Step
from dali_mm.core.threads import Workers, own_thread, wait_for
from dali_mm.errors import Error
from dali_mm.graph.host import HostRenderer
from dali_mm.graph.jobs import Refusals, Renderer, refusals
from dali_mm.graph.operators import OperatorRenderer
from dali_mm.runtime.ahead import Ahead
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.reading import Reader, Work
from dali_mm.runtime.schedule import Schedule


class _Rendered(NamedTuple):
    work: Work
    batch: Batch | None
    writing: Sequence[Future[Refusals]]


def open_renderer(recipe: Recipe, placement: Placement, workers: Executor, spare_batches: int) -> Renderer:
    if placement.render == "host":
        return HostRenderer(recipe.outputs, placement.threads, workers, spare_batches)
    return OperatorRenderer(recipe, placement.threads, placement.device.index)


class Engine:
    """Its threads do not refer to the loader, so a loader that is dropped can be collected and stop them."""

    def __init__(self, schedule: Schedule, prefetch: int) -> None:
        placement = schedule.placement
        self._schedule, self._prefetch = schedule, prefetch
        self._workers = Workers(placement.threads, "worker")
        self._running: tuple[Reader, Ahead[_Rendered]] | None = None
        self._process, self._rendering = os.getpid(), threading.Lock()
        # On the default stream, each copy would wait for all that training has queued.
        self._stream = torch.cuda.Stream(placement.device) if placement.device.type == "cuda" else None
        self.renderer = open_renderer(schedule.recipe, placement, self._workers, prefetch + 2)
        _engines.add(self)

    def next(self, position: Position) -> tuple[Step, Batch | None]:
        """The next step as it turned out, and its batch if it has one.

        The threads start from ``position`` if they are not running.
        """
        if os.getpid() != self._process:
            raise Error("a Loader cannot be used in a forked process; create it there, or use no workers")
        if self._running is None:
            reader = Reader(self._schedule, position, leaves_depth=self._schedule.placement.render == "dali")
            steps = map(partial(self._render, reader), reader.works)
            self._running = reader, Ahead(steps, self._prefetch, "render")
        reader, rendered = self._running
        wait_for(rendered.wait, lambda: reader.threads)
        work, batch, writing = next(rendered)
        while refused := refusals(writing):
            work.faults |= refused
            work, batch, writing = self._render(reader, reader.reframed(work))
        reader.account(work)
        if batch is not None and self._stream is not None:
            _lend(batch, torch.cuda.current_stream(self._stream.device))
        return work.framed, batch

    def stop(self) -> None:
        if self._running is not None:
            (reader, rendered), self._running = self._running, None
            rendered.stop()
            reader.stop()
            for thread in (rendered.thread, *reader.threads):
                thread.end()

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # The threads are the parent's, and destroying its pipeline here would crash.
        if own_thread():
            threading.Thread(target=self.close).start()  # The collector ran on a thread that must be joined.
            return
        self.stop()
        self._workers.shutdown()
        self.renderer.close()

    def _render(self, reader: Reader, work: Work) -> _Rendered:
        """Has no batch yet if the decoder has already refused a file."""
        jobs, step = reader.settled(work).jobs, work.framed
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            with self._rendering:
                pixels, writing = self.renderer.render(jobs)
            is_in_place = self._stream is None and self._schedule.placement.render == "host"
            if (not is_in_place or self._schedule.format.waits_for_pixels(step)) and refusals(writing):
                return _Rendered(work, None, writing)
            batch = self._schedule.batch(step, pixels)
        if self._stream is not None:
            self._stream.synchronize()  # Any stream may read the batch.
        return _Rendered(work, batch, writing)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register  # After DALI's own handler, and so run before it pulls the pipelines from under the threads.
def _close_all() -> None:
    for engine in list(_engines):
        engine.close()


def _lend(batch: Batch, stream: torch.cuda.Stream) -> None:
    """Keeps torch from giving a freed batch's memory back to our stream while that one still reads it."""

    def record(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda:
            tensor.record_stream(stream)
        return tensor

    batch._map(record)
