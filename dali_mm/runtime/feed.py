"""The steps of a plain pipeline, which its iterator asks for."""

import copy
import time

from dali_mm.core.step import Position, Step
from dali_mm.core.threads import wait_for
from dali_mm.graph.jobs import Job
from dali_mm.runtime.reading import Reader
from dali_mm.runtime.schedule import Schedule

STEPS_KEPT = 64
_BLANKS_AFTER_FAILURE = 4


class Feed:
    """Reads ahead on a thread, so that the pipeline's callback only takes what is ready."""

    def __init__(self, schedule: Schedule, start: Position) -> None:
        self.fed: dict[int, list[Step] | BaseException] = {}
        """By the number that goes through the graph: a step after any that gave no batch, or its error."""
        self._schedule, self._start, self._number = schedule, start, 0
        self.wait_seconds = 0.0
        self._reader: Reader | None = None
        self._failure: tuple[int, Exception] | None = None

    def take(self, iteration: int) -> tuple[int, list[Job]]:
        if iteration == 0 or self._reader is None:  # A reset of the iterator starts the run again.
            self._restart()
        reader = self._reader
        assert reader is not None
        self._number, started = self._number + 1, time.perf_counter()
        self.fed.pop(self._number - STEPS_KEPT, None)
        steps = []
        try:
            while not self._failure:
                wait_for(reader.works.wait, lambda: reader.threads)
                if (work := next(reader.works, None)) is None:
                    break
                reader.account(reader.settled(work))
                steps.append(work.framed)
                if work.framed.items or work.framed.is_owed:
                    self.fed[self._number] = steps
                    return self._number, work.jobs
        except Exception as error:  # noqa: BLE001 - raised now, it would lose the batches that DALI holds
            self._failure = self._number, error
        finally:
            self.wait_seconds += time.perf_counter() - started
        if self._failure is None:
            raise StopIteration
        # Blanks carry the error to ``pack``. If nobody packs them, it is raised here after all.
        since, self.fed[self._number] = self._failure
        if self._number - since >= _BLANKS_AFTER_FAILURE:
            raise copy.copy(self._failure[1])
        return self._number, []

    def stop(self) -> None:
        if self._reader is not None:
            self._reader.stop()

    def _restart(self) -> None:
        if self._reader is not None:
            self._reader.stop()
            self._reader.works.thread.end()
            self._start = self._schedule.start
        self._reader, self._failure = Reader(self._schedule, self._start), None
