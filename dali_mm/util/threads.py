"""Threads that can be told to stop, and that report which file they are waiting for.

Unlike the threads of ``concurrent.futures`` they are daemons, so a read that hangs cannot keep the process
from exiting.
"""

import concurrent.futures
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from dali_mm.errors import StorageError
from dali_mm.util.limits import Limit

FETCHERS = 64
"""The minimum number of threads that read from an object store at the same time."""

_TICK_SECONDS = 0.2
_SHUTDOWN_STALL_SECONDS = 1.0
_MAX_WAIT_FOR_TURN_SECONDS = 0.04
_turns: dict[int, threading.Lock] = defaultdict(threading.Lock)

_T = TypeVar("_T")


class Stopped(BaseException):
    """Raised inside a thread whose work is no longer wanted, in order to unwind it."""


class Thread(threading.Thread):
    """A daemon thread that can be told to stop, and that records which file it is reading."""

    def __init__(self, target: Callable[[], object], role: str) -> None:
        super().__init__(target=target, name=f"dali-mm {role}", daemon=True)
        self.stopping = threading.Event()
        self.read: tuple[str, float] | None = None
        """The file that the thread is reading, and the time at which that read last made progress."""

    def stalled(self, seconds: float) -> str | None:
        """Returns the name of the file being read if that read has made no progress for ``seconds``."""
        read = self.read
        return read[0] if read and time.monotonic() - read[1] > seconds else None

    def end(self) -> None:
        """Waits for the thread to finish, unless it hangs in a read.

        A thread that hangs ends by itself if its read ever returns.
        """
        while self.is_alive() and not self.stalled(_SHUTDOWN_STALL_SECONDS):
            self.join(_TICK_SECONDS)


def own_thread() -> Thread | None:
    """Returns the current thread if it is a ``Thread`` of this module, and otherwise None."""
    thread = threading.current_thread()
    return thread if isinstance(thread, Thread) else None


def while_reading(name: str, read: Callable[[], _T]) -> _T:
    """Returns the result of ``read()``, and records meanwhile that this thread is reading the file ``name``.

    Raises ``Stopped`` instead if the thread was told to stop.
    """
    if (thread := own_thread()) is None:
        return read()
    if thread.stopping.is_set():
        raise Stopped
    outer_read, thread.read = thread.read, (name, time.monotonic())
    try:
        return read()
    finally:
        thread.read = (outer_read[0], time.monotonic()) if outer_read else None


def stop_if_asked(after_seconds: float = 0) -> None:
    """Records that the current read is making progress, or raises ``Stopped`` if the thread was told to stop.

    Long-running work calls this regularly. With ``after_seconds`` it sleeps first, and a request to stop ends
    that sleep early.
    """
    if (thread := own_thread()) is None:
        if after_seconds:  # Even a sleep of 0 is a system call, and planning calls this for each row.
            time.sleep(after_seconds)
        return
    must_stop = thread.stopping.wait(after_seconds) if after_seconds else thread.stopping.is_set()
    if must_stop:
        raise Stopped
    if thread.read:
        thread.read = thread.read[0], time.monotonic()


@contextmanager
def in_turn() -> Iterator[None]:
    """Waits briefly for another thread's turn to end.

    Two threads that pass the GIL back and forth for each row or picture take longer than one after the other.
    """
    turn = _turns[os.getpid()]
    has_turn = turn.acquire(timeout=_MAX_WAIT_FOR_TURN_SECONDS)
    try:
        yield
    finally:
        if has_turn:
            turn.release()


def wait_for(is_done: Callable[[float], object], threads: Callable[[], Iterable[Thread]]) -> None:
    """Waits until ``is_done`` returns true. Raises ``StorageError`` if one of the threads hangs in a read.

    ``is_done`` is called with the number of seconds for which it may block. A thread that is told to stop
    while it waits raises ``Stopped``.
    """
    waited = 0.0  # This adds up ticks, because the clock keeps running while a job is suspended.
    while not is_done(_TICK_SECONDS):
        stop_if_asked()
        waited += _TICK_SECONDS
        limit = Limit.READ_SECONDS.maximum
        if waited >= limit:
            for thread in threads():
                if name := thread.stalled(limit):
                    raise StorageError(f"{name}: reading it has not returned; {Limit.READ_SECONDS}")


def result_of(future: Future[_T], threads: Callable[[], Iterable[Thread]]) -> _T:
    """Returns the result of a future. Raises ``StorageError`` if one of the threads hangs in a read."""
    wait_for(partial(_is_done, future), threads)
    return future.result()


class Workers(Executor):
    """A pool of up to ``count`` threads. Each of the first ``count`` tasks starts one of them.

    ``add_time`` is called with the seconds that each task took, divided by ``count``.
    """

    def __init__(self, count: int, role: str, add_time: Callable[[float], None] = lambda _: None) -> None:
        self._add_time = add_time
        self.threads: list[Thread] = []
        self._count, self._role, self._lock = count, role, threading.Lock()
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()
        self._is_stopped = False

    @property
    def is_idle(self) -> bool:
        """Whether the pool takes tasks, and has finished all so far."""
        return not self._is_stopped and all(future.done() for future in self._unfinished.copy())

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Queues a call and returns its future. Raises ``Stopped`` after ``shutdown``."""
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
        """Yields ``function(value)`` for each value, like ``map``, but holds only a few results at a time."""
        running: deque[Future[_T]] = deque()
        for value in values:
            running.append(self.submit(function, value))
            if len(running) > 2 * self._count:
                yield result_of(running.popleft(), lambda: self.threads)
        while running:
            yield result_of(running.popleft(), lambda: self.threads)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        """Stops the threads.

        Every unfinished future fails with ``Stopped`` at once, so nobody keeps waiting.
        """
        with self._lock:
            self._is_stopped = True
        for thread in self.threads:
            thread.stopping.set()
            self._tasks.put(None)
        for future in self._unfinished.copy():
            with suppress(InvalidStateError):
                future.set_exception(Stopped())
        if wait:
            for thread in self.threads:
                thread.end()

    def _serve(self) -> None:
        while self._run(self._tasks.get()):
            pass

    def _run(self, task: tuple[Future[Any], Callable[[], Any]] | None) -> bool:
        if task is None:
            return False
        (future, function), started = task, time.perf_counter()
        with suppress(InvalidStateError):
            try:
                stop_if_asked()
                result = function()
            except BaseException as error:  # noqa: BLE001 - the thread that waits for the future raises it
                future.set_exception(error)
            else:
                self._add_time((time.perf_counter() - started) / self._count)
                future.set_result(result)
        self._unfinished.discard(future)
        return True


def _is_done(future: Future[Any], seconds: float) -> bool:
    with suppress(concurrent.futures.TimeoutError):  # Before Python 3.11, this is not the built-in class.
        future.exception(seconds)
    return future.done()
