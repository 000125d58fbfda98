"""Runs an iterator ahead of its reader, on a thread of its own."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from dali_mm.util.threads import Thread

_T = TypeVar("_T")


class Prefetcher(Generic[_T]):
    """Makes values while those that are ready weigh less than ``depth``. An exception arrives in its turn.

    It starts when it is first waited for. By then its owner holds it, and can stop it after a Ctrl-C.
    """

    def __init__(
        self, values: Iterator[_T], depth: int, role: str, weigh: Callable[[_T], int] = lambda _: 1
    ) -> None:
        self._ready: deque[tuple[_T, int]] = deque()
        self._end: BaseException | None = None
        self._room, self._stopped = depth, False
        self._changed = threading.Condition()
        self.thread = Thread(lambda: self._produce(values, weigh), role)

    def __iter__(self) -> Iterator[_T]:
        return self

    def __next__(self) -> _T:
        with self._changed:
            self.wait(None)
            if not self._ready:
                # Raising the stored StopIteration would tie the reader's frames to this object.
                raise (
                    StopIteration if self._end is None or isinstance(self._end, StopIteration) else self._end
                )
            value, weight = self._ready.popleft()
            self._room += weight
            self._changed.notify_all()
            return value

    def wait(self, seconds: float | None) -> bool:
        """Whether ``next`` will now return at once."""
        with self._changed:
            if self.thread.ident is None and not self._stopped:
                self.thread.start()
            return bool(self._changed.wait_for(lambda: self._ready or self._end or self._stopped, seconds))

    def stop(self) -> None:
        """Drops what is ready. The thread ends at its next read, or with the value that it is making."""
        self.thread.stopping.set()
        with self._changed:
            self._stopped = True
            self._ready.clear()
            self._changed.notify_all()

    def _produce(self, values: Iterator[_T], weigh: Callable[[_T], int]) -> None:
        try:
            while self._wait_for_room():
                self._put(next(values), weigh)
        except BaseException as end:  # noqa: BLE001 - the reader raises it
            with self._changed:
                self._end = None if self._stopped else end
                self._changed.notify_all()

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._room > 0 or self._stopped)
            return not self._stopped

    def _put(self, value: _T, weigh: Callable[[_T], int]) -> None:
        with self._changed:
            if not self._stopped:
                self._ready.append((value, weight := weigh(value)))
                self._room -= weight
            self._changed.notify_all()
