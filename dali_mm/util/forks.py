"""Calls a function in a forked process, so that it does not hold this process's GIL.

A fork only ever repeats what this process could do itself. So it reports no errors: if it raises, dies or
hangs, the caller does the work instead, and meets any real error there.
"""

import ctypes
import gc
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from dali_mm.errors import RecipeError
from dali_mm.util.parent_calls import CallLine
from dali_mm.util.threads import stop_if_asked

SWITCH = "DALI_MM_PROCESSES"
STALL_SECONDS = 10.0
"""A fork that uses next to no CPU time for this long is given up. It may have copied a lock that was held."""
_TICK_SECONDS = 0.1
_PR_SET_PDEATHSIG = 1
_TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"
_locks: dict[int, threading.Lock] = defaultdict(threading.Lock)


class ForkError(Exception):
    """The fork gave no result."""


def may_fork() -> bool:
    """Returns False if the user has turned helper processes off."""
    if (value := os.environ.get(SWITCH) or "1") not in ("0", "1"):
        raise RecipeError(f"{SWITCH}: must be 0 or 1, not {value!r}")
    return value == "1"


def awaited_by_forks(lock: Any) -> Any:
    """Has every later fork wait for the lock, and returns it. A copy of a held lock is never released."""
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


class Fork:
    """A copy of this process, which calls ``function`` on request. It dies with the thread that made it."""

    def __init__(self, function: Callable[..., object], niceness: int = 0) -> None:
        parent, set_option = os.getpid(), ctypes.CDLL(None).prctl
        try:
            with _ready_to_fork():
                self._connection, other_end = Pipe()
                self._line = CallLine() if CallLine.is_needed() else None
                with other_end:
                    self._process = os.fork()
                    if not self._process:
                        set_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
                        self._connection.close()
                        if self._line:
                            self._line.use_in_fork()
                        _serve(function, other_end, parent, niceness)
        except OSError as error:
            raise ForkError(error) from None
        if self._line:
            self._line.serve()

    def call(self, *arguments: object, while_waiting: Callable[[], object] = stop_if_asked) -> Any:
        """Returns what the function returns in the fork, or raises ``ForkError``."""
        self.ask(*arguments)
        return self.result(while_waiting)

    def ask(self, *arguments: object) -> None:
        """Has the fork call the function once it has finished the earlier calls."""
        with suppress(OSError):  # Waiting for the result finds the fork dead.
            self._connection.send(arguments)

    def result(self, while_waiting: Callable[[], object] = stop_if_asked) -> Any:
        """Returns the result of the oldest call that was asked for, or raises ``ForkError``."""
        try:
            idle_seconds, used = 0.0, 0.0
            while not self._connection.poll(_TICK_SECONDS):
                while_waiting()
                used, before = time.clock_gettime(~self._process << 3 | 2), used  # The fork's CPU clock.
                is_alive = used - before > _TICK_SECONDS / 50 or (self._line and self._line.is_answering)
                idle_seconds = 0 if is_alive else idle_seconds + _TICK_SECONDS
                if idle_seconds > STALL_SECONDS:
                    raise ForkError("it has stalled")
            has_result, result = self._connection.recv()
        except (OSError, EOFError):
            raise ForkError("it has died") from None
        if not has_result:
            raise ForkError(result)
        return result

    def close(self) -> None:
        """Ends the fork."""
        if not self._connection.closed:
            self._connection.close()
            with suppress(OSError):
                os.kill(self._process, signal.SIGKILL)
                os.waitpid(self._process, 0)
            if self._line:
                self._line.close()


@contextmanager
def _ready_to_fork() -> Iterator[None]:
    """Blocks signals, whose handlers are meant for the parent, and turns off the threads of tokenizers."""
    with _locks[os.getpid()]:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        previous, os.environ[_TOKENIZER_THREADS] = os.environ.get(_TOKENIZER_THREADS), "false"
        try:
            yield
        finally:
            del os.environ[_TOKENIZER_THREADS]
            os.environ.update({} if previous is None else {_TOKENIZER_THREADS: previous})
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _serve(function: Callable[..., object], connection: Connection, parent: int, niceness: int) -> NoReturn:
    try:
        os.nice(niceness)
        gc.freeze()  # The parent's garbage is the parent's to finalise, and visiting it would copy its pages.
        while os.getppid() == parent:
            connection.send((True, function(*connection.recv())))
    except BaseException as error:  # noqa: BLE001 - the parent does the work again
        connection.send((False, repr(error)))
    finally:
        os._exit(0)
