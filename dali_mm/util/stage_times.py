"""Adds up the time that each stage of loading takes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar, get_args

Stage = Literal["plan", "read", "render", "collate"]

_T = TypeVar("_T")


class StageTimes:
    """The seconds that each stage has worked, divided by the number of threads that share its work.

    The stages run side by side, so the one with the most seconds limits the loader's speed.
    """

    def __init__(self) -> None:
        self._seconds: dict[str, float] = dict.fromkeys(get_args(Stage), 0.0)
        self._lock = threading.Lock()

    def add(self, stage: Stage, seconds: float) -> None:
        """Adds to a stage's time. Any thread may call this."""
        with self._lock:
            self._seconds[stage] += seconds

    @contextmanager
    def timing(self, stage: Stage) -> Iterator[None]:
        """Adds the time of the block to a stage."""
        started = time.perf_counter()
        yield
        self.add(stage, time.perf_counter() - started)

    def timed(self, stage: Stage, values: Iterator[_T]) -> Iterator[_T]:
        """Yields the values, and adds the time that making them takes to a stage."""
        started = time.perf_counter()
        for value in values:
            self.add(stage, time.perf_counter() - started)
            yield value
            started = time.perf_counter()

    def seconds_of(self, stage: Stage) -> float:
        """Returns a stage's time so far."""
        return self._seconds[stage]

    def taken(self) -> dict[str, float]:
        """Returns the seconds of each stage, and starts again from 0."""
        with self._lock:
            seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds

    def summary(self) -> dict[str, object]:
        """Returns the entries of ``stats()``."""
        seconds = dict(self._seconds)
        slowest = max(seconds, key=seconds.__getitem__) if any(seconds.values()) else None
        return {"stage_seconds": seconds, "slowest_stage": slowest}
