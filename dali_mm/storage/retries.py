"""Retries reads that fail with a transient error of an object store or a disk."""

import logging
import random
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import TypeVar

from dali_mm.errors import StorageError
from dali_mm.util.limits import Limit
from dali_mm.util.threads import stop_if_asked, while_reading

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_MAX_TRIES_IF_UNLIKELY = 4
_WARN_AT_TRY = 5

_T = TypeVar("_T")


class TransientError(StorageError):
    """A storage failure that may not happen again on the next try.

    ``likely_to_recover`` is False for a store that may never work, because it has not answered yet.
    Such a failure is retried only a few times.
    """

    def __init__(self, message: str, *, likely_to_recover: bool = True) -> None:
        super().__init__(message)
        self.likely_to_recover = likely_to_recover


def with_retries(name: str, attempt: Callable[[int], _T]) -> _T:
    """Returns the result of ``attempt``, retrying with exponential backoff after each ``TransientError``.

    ``attempt`` receives the number of the try, counted from 0. ``StorageError`` is raised once
    ``Limit.READ_SECONDS`` has passed, or after a few tries if the store is unlikely to recover.
    """
    start_time = time.monotonic()
    for tries in count(1):
        try:
            return while_reading(name, partial(attempt, tries - 1))
        except TransientError as error:
            timed_out = time.monotonic() - start_time > Limit.READ_SECONDS.maximum
            if timed_out or (not error.likely_to_recover and tries >= _MAX_TRIES_IF_UNLIKELY):
                raise StorageError(f"{error} (tried {tries} times)") from error.__cause__
            if tries == _WARN_AT_TRY:
                logging.getLogger("dali_mm").warning("retrying after a storage error: %s", error)
        # The jitter comes from the OS, so that ranks spread out and the user's random state is untouched.
        stop_if_asked(
            min(_FIRST_PAUSE * 2 ** min(tries, 10), _LONGEST_PAUSE) * random.SystemRandom().uniform(0.5, 1)
        )
    raise AssertionError
