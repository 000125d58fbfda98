"""Gives a ``Loader`` its batches: from threads at first, and from a helper process once training is busy.

Threads start at once and cost the least CPU time, but they share the GIL with the training thread. If
training waits for planning, the helper starts too, or starts again, with forks that lay the rows out.
"""

import logging
import math
import os
import time
from functools import partial

from dali_mm.core.batch import Batch
from dali_mm.core.position import Position
from dali_mm.plan.tally import Tally
from dali_mm.runtime.batch_maker import BatchMaker
from dali_mm.runtime.helper import Helper
from dali_mm.runtime.layout_ahead import read_singly
from dali_mm.runtime.schedule import Schedule
from dali_mm.util.forks import ForkError
from dali_mm.util.stage_times import StageTimes

BUSY_SECONDS = 0.4
"""The helper starts once the training thread has used so much CPU time between batches."""
_LEAST_STEP_SECONDS, _MOST_STEP_SECONDS = 0.001, 0.05
"""A step counts with at most so much, so that a single pause, as for a checkpoint, does not start it."""
WATCHED_SECONDS, _WATCHED_STEPS = 2.0, 16
"""Whether training waits for planning is judged over at least so long."""
_PATIENCE_AFTER_FAILURE = 8
_STEPS_OF_A_SOUND_HELPER = 100
"""If a helper fails sooner, the next one waits longer before it starts."""

_log = logging.getLogger("dali_mm")


class _Watch:
    """Tells whether training has waited for a fifth of the time, and planning has worked for half of it."""

    def __init__(self, times: StageTimes) -> None:
        self._times = times
        self._start, self._planned = time.perf_counter(), times.seconds_of("plan")
        self._steps, self._waited = 0, 0.0

    def add_step(self, waited: float, least_seconds: float) -> bool | None:
        """Returns the verdict, or None if it is too early for one."""
        self._steps, self._waited = self._steps + 1, self._waited + waited
        if self._steps < _WATCHED_STEPS or (seconds := time.perf_counter() - self._start) < least_seconds:
            return None
        return self._waited > seconds / 5 and self._times.seconds_of("plan") - self._planned > seconds / 2


class Supply:
    """Prefetches the batches of a schedule. Which of the two ways made a batch does not show in it."""

    def __init__(self, schedule: Schedule, maker: BatchMaker, prefetch: int) -> None:
        self._schedule, self._maker, self._prefetch = schedule, maker, prefetch
        self._helper: Helper | None = None
        self._engine = schedule.engine(maker, prefetch)
        self._engine.on_close.append(self._end_helper)
        self._process = os.getpid()
        self._needed_seconds = BUSY_SECONDS if schedule.can_fork else math.inf
        self._busy_seconds, self._helped_steps, self._returned_at = 0.0, 0, math.inf
        self._watch: _Watch | None = None
        self._is_bound_by_planning = False

    def next(self, position: Position) -> tuple[Tally, Batch | None]:
        """Returns the tally and batch at ``position``, which follows the last unless the supply stopped."""
        if (seconds := time.thread_time() - self._returned_at) > _LEAST_STEP_SECONDS:
            self._busy_seconds += min(seconds, _MOST_STEP_SECONDS)
        started = time.perf_counter()
        result = self._from_helper(position) if os.getpid() == self._process else None
        result = result or self._engine.next(partial(self._schedule.steps, position))[1:]
        self._note_wait(time.perf_counter() - started)
        self._returned_at = time.thread_time()
        return result

    def replan(self) -> None:
        """Follows the schedule's sources, from the next start on."""
        self._engine.plan_with(self._schedule.framer, self._schedule.rows)

    def stop(self) -> None:
        """Drops what was prefetched."""
        self._end_helper()
        self._engine.stop()

    def close(self) -> None:
        """Ends all threads and processes."""
        self._engine.close()

    def _note_wait(self, seconds: float) -> None:
        """The first step of a start is left out, since it also fills the pool."""
        if self._is_bound_by_planning or self._schedule.placement.threads == 1:
            return
        least_seconds = max(WATCHED_SECONDS, self._needed_seconds)
        verdict = self._watch.add_step(seconds, least_seconds) if self._watch else False
        if verdict and read_singly(self._schedule.laid_out_ahead):
            self._end_helper()
            self._is_bound_by_planning = True
        elif verdict is not None:
            self._watch = _Watch(self._maker.times)

    def _from_helper(self, position: Position) -> tuple[Tally, Batch | None] | None:
        if not self._helper:
            if self._busy_seconds < self._needed_seconds and not self._is_bound_by_planning:
                return None
            self._engine.pause()
            self._maker.free_buffers()
        try:
            self._helper = self._helper or Helper(
                self._schedule, position, self._maker, self._prefetch, forks_again=self._is_bound_by_planning
            )
            result = self._helper.next()
        except ForkError as error:
            _log.info("threads take over from the helper process at step %d: %s", position.step, error)
            was_sound = self._helped_steps > _STEPS_OF_A_SOUND_HELPER
            self._needed_seconds = (
                BUSY_SECONDS if was_sound else self._needed_seconds * _PATIENCE_AFTER_FAILURE
            )
            result = None
        if result is None:
            self._end_helper()
            return None
        self._helped_steps += 1
        self._schedule.end.check(result[0].number, position)
        self._engine.deliver(*result)
        return result

    def _end_helper(self) -> None:
        helper, self._helper = self._helper, None
        self._busy_seconds, self._helped_steps, self._returned_at = 0.0, 0, math.inf
        self._watch, self._is_bound_by_planning = None, False
        if helper and os.getpid() == self._process:
            helper.close()
