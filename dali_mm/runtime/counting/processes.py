"""Spreads a count over forked processes: one in the background, and one for each core once it is awaited."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any, Generic, TypeVar

from dali_mm.runtime.counting.task import CountTask
from dali_mm.util.forks import Fork, ForkError
from dali_mm.util.threads import Workers, result_of, stop_if_asked

_MAX_FAILURES = 2
_POLL_SECONDS = 0.05

_Place = TypeVar("_Place")
_Result = TypeVar("_Result")


class ForkedFunction(Generic[_Result]):
    """Calls a function in a fork if it may, and else on this thread."""

    def __init__(self, function: Callable[..., _Result], task: CountTask, may_fork: bool) -> None:
        self._function, self._task = function, task
        self._tries_left = _MAX_FAILURES * may_fork
        self._fork: Fork | None = None
        self._gives_way = False

    def __call__(self, *arguments: Any) -> _Result:
        """Returns the function's result."""
        if self._gives_way and self._task.is_awaited:
            self.close()  # A process cannot raise its priority again.
        if self._tries_left:
            with suppress(ForkError):
                if self._fork is None:
                    self._gives_way = not self._task.is_awaited
                    self._fork = Fork(self._function, niceness=19 * self._gives_way)
                result: _Result = self._fork.call(*arguments, while_waiting=lambda: self._task.advance(0))
                self._task.advance(0)
                return result
            self._tries_left -= 1
            self.close()
        return self._function(*arguments)

    def close(self) -> None:
        """Ends the fork."""
        if self._fork:
            self._fork.close()
            self._fork = None


def visit_all(
    places: Iterable[_Place],
    visit: Callable[[_Place, Callable[..., _Result]], object],
    function: Callable[..., _Result],
    task: CountTask,
    processes: int,
) -> None:
    """Calls ``visit`` with each place, and with ``function`` as one of up to ``processes`` forks runs it."""
    left = deque(places)

    def work(is_extra: bool) -> None:
        while is_extra and left and not task.is_awaited:
            stop_if_asked(_POLL_SECONDS)
        with closing(ForkedFunction(function, task, processes > 0)) as forked:
            while left:
                try:
                    place = left.popleft()
                except IndexError:
                    return
                visit(place, forked)

    with Workers(processes, "count") as workers:
        extras = [workers.submit(work, True) for _ in range(processes - 1)]
        work(False)
        for extra in extras:
            result_of(extra, lambda: workers.threads)
