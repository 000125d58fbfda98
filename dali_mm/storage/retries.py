"""Tries a read again while its store or disk fails in a way that may pass."""

import logging
import random
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import TypeVar

from dali_mm.errors import StorageError
from dali_mm.util.limits import Limit
from dali_mm.util.threads import go_on, while_reading

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_TRIES_IN_DOUBT = 4
_WARN_AT_TRY = 5

_T = TypeVar("_T")


class TransientError(StorageError):
    """``is_likely`` tells a store that has worked before from one that may never."""

    def __init__(self, message: str, *, is_likely: bool = True) -> None:
        super().__init__(message)
        self.is_likely = is_likely


def with_retries(name: str, attempt: Callable[[int], _T]) -> _T:
    """``attempt`` gets its number, from 0."""
    began = time.monotonic()
    for tries in count(1):
        try:
            return while_reading(name, partial(attempt, tries - 1))
        except TransientError as error:
            is_late = time.monotonic() - began > Limit.READ_SECONDS.most
            if is_late or (not error.is_likely and tries >= _TRIES_IN_DOUBT):
                raise StorageError(f"{error} (tried {tries} times)") from error.__cause__
            if tries == _WARN_AT_TRY:
                logging.getLogger("dali_mm").warning("trying again: %s", error)
        # By the system's own randomness, so that ranks spread out and the user's seeds stay untouched.
        go_on(min(_FIRST_PAUSE * 2 ** min(tries, 10), _LONGEST_PAUSE) * random.SystemRandom().uniform(0.5, 1))
    raise AssertionError
