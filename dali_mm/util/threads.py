"""Threads that can be told to stop, and that say which file they wait for.

Unlike those of ``concurrent.futures`` they are daemons, so a read that hangs cannot hold up the exit.
"""

import concurrent.futures
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from dali_mm.errors import StorageError
from dali_mm.util.limits import Limit

FETCHERS = 64
"""Reads in flight to an object store, at the least."""

_TICK_SECONDS = 0.2
_PATIENCE_AT_THE_END = 1.0

_T = TypeVar("_T")


class Stopped(BaseException):
    """Unwinds a thread whose work is no longer wanted."""


class Thread(threading.Thread):
    def __init__(self, target: Callable[[], object], role: str) -> None:
        super().__init__(target=target, name=f"dali-mm {role}", daemon=True)
        self.stopping = threading.Event()
        self.read: tuple[str, float] | None = None
        """The file that it is reading, and when that last made progress."""

    def stalled(self, seconds: float) -> str | None:
        read = self.read
        return read[0] if read and time.monotonic() - read[1] > seconds else None

    def end(self) -> None:
        """Waits for it, unless it hangs in a read. It then ends by itself if that ever returns."""
        while self.is_alive() and not self.stalled(_PATIENCE_AT_THE_END):
            self.join(_TICK_SECONDS)


def own_thread() -> Thread | None:
    thread = threading.current_thread()
    return thread if isinstance(thread, Thread) else None


def while_reading(name: str, read: Callable[[], _T]) -> _T:
    if (thread := own_thread()) is None:
        return read()
    if thread.stopping.is_set():
        raise Stopped
    outer, thread.read = thread.read, (name, time.monotonic())
    try:
        return read()
    finally:
        thread.read = outer and (outer[0], time.monotonic())


def go_on(after_seconds: float = 0) -> None:
    """For long work: notes its progress, or ends it if its thread is to stop."""
    if (thread := own_thread()) is None:
        if after_seconds:  # Even a sleep of 0 is a system call, and planning comes here for each row.
            time.sleep(after_seconds)
    elif thread.stopping.wait(after_seconds) if after_seconds else thread.stopping.is_set():
        raise Stopped
    elif thread.read:
        thread.read = thread.read[0], time.monotonic()


def wait_for(is_done: Callable[[float], object], threads: Callable[[], Iterable[Thread]]) -> None:
    """Raises if meanwhile one of the threads hangs in a read. ``is_done`` waits for the seconds given."""
    waited = 0.0  # In ticks, since the clock also runs while a job is suspended.
    while not is_done(_TICK_SECONDS):
        waited, limit = waited + _TICK_SECONDS, Limit.READ_SECONDS.most
        for thread in threads() if waited >= limit else ():
            if name := thread.stalled(limit):
                raise StorageError(f"{name}: reading it has not returned; {Limit.READ_SECONDS}")


def result_of(future: Future[_T], threads: Callable[[], Iterable[Thread]]) -> _T:
    wait_for(partial(_is_done, future), threads)
    return future.result()


class Workers(Executor):
    """A thread starts with each of the first ``count`` tasks."""

    def __init__(self, count: int, role: str) -> None:
        self.threads: list[Thread] = []
        self._count, self._role, self._lock = count, role, threading.Lock()
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._is_stopped = False

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        future: Future[_T] = Future()
        with self._lock:
            if self._is_stopped:
                raise Stopped
            self._unfinished.add(future)
            self._tasks.put((future, partial(fn, *args, **kwargs)))
            if len(self.threads) < self._count:
                self.threads.append(Thread(self._serve, self._role))
                self.threads[-1].start()
        return future

    def in_order(self, function: Callable[[Any], _T], values: Iterable[Any]) -> Iterator[_T]:
        """Like ``map``, but only a few results are ever held."""
        running: deque[Future[_T]] = deque()
        for value in values:
            running.append(self.submit(function, value))
            if len(running) > 2 * self._count:
                yield result_of(running.popleft(), lambda: self.threads)
        while running:
            yield result_of(running.popleft(), lambda: self.threads)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Whoever waits for a task is released at once."""
        with self._lock:
            self._is_stopped = True
        for thread in self.threads:
            thread.stopping.set()
            self._tasks.put(None)
        for future in self._unfinished.copy():
            with suppress(InvalidStateError):
                future.set_exception(Stopped())
        for thread in self.threads if wait else ():
            thread.end()

    def _serve(self) -> None:
        while self._run(self._tasks.get()):
            pass

    def _run(self, task: tuple[Future[Any], Callable[[], Any]] | None) -> bool:
        if task is None:
            return False
        future, function = task
        with suppress(InvalidStateError):
            try:
                go_on()
                result = function()
            except BaseException as error:  # noqa: BLE001 - whoever waits raises it
                future.set_exception(error)
            else:
                future.set_result(result)
        self._unfinished.discard(future)
        return True


def _is_done(future: Future[Any], seconds: float) -> bool:
    with suppress(concurrent.futures.TimeoutError):  # Before Python 3.11 it is not the built-in one.
        future.exception(seconds)
    return future.done()
