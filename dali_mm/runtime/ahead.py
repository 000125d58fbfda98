"""Runs an iterator ahead of its reader, on a thread of its own."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

THREAD_NAME = "dali-mm"
"""How the name of each of our threads starts."""

_T = TypeVar("_T")


class Ahead(Generic[_T]):
    """At most ``depth`` values are ready or in the making. An exception arrives in its turn, and ends it."""

    def __init__(self, values: Iterator[_T], depth: int, name: str) -> None:
        self._ready: deque[_T] = deque()
        self._end: BaseException | None = None
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._produce, args=(values, depth), name=name, daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[_T]:
        return self

    def __next__(self) -> _T:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._end or self._stopped)
            if not self._ready:
                # Raising the stored StopIteration would tie the reader's frames to this object.
                raise (
                    StopIteration if self._end is None or isinstance(self._end, StopIteration) else self._end
                )
            self._changed.notify_all()
            return self._ready.popleft()

    def stop(self) -> None:
        """Drops what is ready. The thread ends once it has made the value that it is making."""
        with self._changed:
            self._stopped = True
            self._ready.clear()
            self._changed.notify_all()

    def join(self) -> None:
        self._thread.join()
        self._ready.clear()

    def _produce(self, values: Iterator[_T], depth: int) -> None:
        try:
            while self._wait_for_room(depth):
                self._put(next(values))
        except BaseException as end:  # noqa: BLE001 - the reader raises it
            with self._changed:
                self._end = end
                self._changed.notify_all()

    def _wait_for_room(self, depth: int) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: len(self._ready) < depth or self._stopped)
            return not self._stopped

    def _put(self, value: _T) -> None:
        with self._changed:
            self._ready.append(value)
            self._changed.notify_all()
