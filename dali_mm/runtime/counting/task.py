"""Runs a count on a thread of its own, at a gentle pace until somebody waits for it."""

import mmap
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack

from dali_mm.errors import Error
from dali_mm.runtime.counting.board import Board
from dali_mm.util.progress import progress_bar
from dali_mm.util.threads import Stopped, Thread, own_thread, stop_if_asked, wait_for

BAR_AFTER_SECONDS = 1.0
_SLICE_SECONDS = 0.002
_REST_PER_WORK = 3
"""A count rests this many times as long as it works, which leaves the CPU and the GIL to training."""
_POLL_SECONDS = 0.2


class CountTask:
    """Calls ``count`` in the background, with the task as its argument. ``total`` is its work, in rows."""

    def __init__(self, count: Callable[["CountTask"], int], total: int, board: Board) -> None:
        self.board, self._total = board, total
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("q")
        """The rows that are done, and whether the count is awaited. Forks of the count share both."""
        self._result: Future[int] = Future()
        self._rested_at = self._polled_at = time.monotonic()
        self._thread = Thread(lambda: self._run(count), "count")
        self._thread.start()

    @property
    def done_rows(self) -> int:
        """The work that is done. Several forks may add to it at once, so it only suits a progress bar."""
        return self._shared[0]

    @done_rows.setter
    def done_rows(self, rows: int) -> None:
        self._shared[0] = rows

    @property
    def is_awaited(self) -> bool:
        """Whether any rank waits for the count."""
        return bool(self._shared[1])

    @property
    def is_done(self) -> bool:
        """Whether the count has ended with a result."""
        return self._result.done() and self._result.exception() is None

    @property
    def has_failed(self) -> bool:
        """Whether the count has ended with an error, or was stopped."""
        return self._result.done() and self._result.exception() is not None

    def advance(self, rows: int) -> None:
        """Records progress, and rests now and then. The count calls this regularly."""
        self.done_rows += rows
        now = time.monotonic()
        if now - self._rested_at < _SLICE_SECONDS:
            return
        if not self.is_awaited and now - self._polled_at > _POLL_SECONDS:
            self._polled_at = now
            if self.board.get("awaited"):
                self._shared[1] = True
        stop_if_asked(0 if self.is_awaited else _REST_PER_WORK * _SLICE_SECONDS)
        self._rested_at = time.monotonic()

    def result(self) -> int:
        """Has every rank count at full speed, and returns the result. A long wait shows a progress bar."""
        if not self._result.done():
            self._shared[1] = True
            self.board.post("awaited")
            try:
                with ExitStack() as stack:
                    wait_for(self._waiter(stack), lambda: [self._thread])
            except KeyboardInterrupt:
                self.stop()
                raise
        return self._result.result()

    def stop(self) -> None:
        """Ends the count if it is still running, and waits for its thread."""
        self._thread.stopping.set()
        self._thread.end()

    def _run(self, count: Callable[["CountTask"], int]) -> None:
        try:
            self._result.set_result(count(self))
        except Stopped:
            self._result.set_exception(Error("the loader was closed while it counted its batches"))
        except BaseException as error:  # noqa: BLE001 - the thread that waits for the result raises it
            self._result.set_exception(error)

    def _waiter(self, stack: ExitStack) -> Callable[[float], bool]:
        """Returns a function that waits for some seconds, and tells whether the count has ended."""
        progress = progress_bar(shown=own_thread() is None)
        bar, started = progress.add_task("Counting batches", total=self._total), time.monotonic()

        def is_done(seconds: float) -> bool:
            if not (self._thread.is_alive() or self._result.done()):
                raise Error("a Loader cannot be used in a forked process; create the Loader in that process")
            if not progress.live.is_started and time.monotonic() - started >= BAR_AFTER_SECONDS:
                stack.enter_context(progress)
            stop_if_asked()
            has_ended = bool(wait([self._result], seconds).done)
            progress.update(bar, completed=self.done_rows)
            return has_ended

        return is_done
