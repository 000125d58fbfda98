"""Runs an iterator ahead of its reader, on a thread of its own."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from dali_mm.util.threads import Thread

_T = TypeVar("_T")


class Prefetcher(Generic[_T]):
    """Computes the values of an iterator ahead of time, on a background thread.

    The thread works while the total weight of the ready values is less than ``depth``. By default each value
    weighs 1. If the iterator raises an exception, the reader gets it after the values that came before it.

    The thread starts only when the first value is waited for. By then the owner holds a reference to this
    object, and can stop the thread after a Ctrl-C.
    """

    def __init__(
        self, values: Iterator[_T], depth: int, role: str, weigh: Callable[[_T], int] = lambda _: 1
    ) -> None:
        self._ready: deque[tuple[_T, int]] = deque()
        self._final_exception: BaseException | None = None
        self._free_capacity = depth
        self._stopped = False
        self._changed = threading.Condition()
        self.thread = Thread(lambda: self._produce(values, weigh), role)

    def __iter__(self) -> Iterator[_T]:
        return self

    def __next__(self) -> _T:
        with self._changed:
            self.wait(None)
            if not self._ready:
                # Raising the stored StopIteration would tie the reader's frames to this object.
                if self._final_exception is None or isinstance(self._final_exception, StopIteration):
                    raise StopIteration
                raise self._final_exception
            value, weight = self._ready.popleft()
            self._free_capacity += weight
            self._changed.notify_all()
            return value

    def wait(self, seconds: float | None) -> bool:
        """Waits for up to ``seconds``, and returns whether ``next`` will now return without blocking."""
        with self._changed:
            if self.thread.ident is None and not self._stopped:
                self.thread.start()
            return bool(
                self._changed.wait_for(lambda: self._ready or self._final_exception or self._stopped, seconds)
            )

    def stop(self) -> None:
        """Discards the ready values and tells the thread to stop.

        The thread ends at its next read of a file, or when it has finished the current value.
        """
        self.thread.stopping.set()
        with self._changed:
            self._stopped = True
            self._ready.clear()
            self._changed.notify_all()

    def _produce(self, values: Iterator[_T], weigh: Callable[[_T], int]) -> None:
        try:
            while self._wait_for_capacity():
                self._put(next(values), weigh)
        except BaseException as exception:  # noqa: BLE001 - the reader raises it
            with self._changed:
                self._final_exception = None if self._stopped else exception
                self._changed.notify_all()

    def _wait_for_capacity(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._free_capacity > 0 or self._stopped)
            return not self._stopped

    def _put(self, value: _T, weigh: Callable[[_T], int]) -> None:
        with self._changed:
            if not self._stopped:
                weight = weigh(value)
                self._ready.append((value, weight))
                self._free_capacity -= weight
            self._changed.notify_all()
