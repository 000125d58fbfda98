"""Lets the processes of a job post results for each other, without any collective operation."""

import os
from contextlib import suppress
from typing import Any

import torch.distributed

from dali_mm.runtime.agreement import job_store
from dali_mm.runtime.ranks import has_process_group


class Board:
    """Named values in the key-value store of the default process group. Without a group it stays empty.

    Processes meet on the board that they open for the same ``subject`` for the same time: first, second and
    so on. The group need not have the ranks of the loader. A board without ``is_shared`` stays empty too.
    """

    def __init__(self, subject: str, *, is_shared: bool) -> None:
        self._store: Any = None
        if is_shared and has_process_group():
            opening = job_store(subject).add(f"opened/{torch.distributed.get_rank()}", 1)
            self._store = job_store(f"{subject}/{opening}")
        self._process = os.getpid()

    def get(self, name: str) -> bytes | None:
        """Returns the value that was posted under this name, if there is one."""
        with suppress(RuntimeError):  # The store's server has gone, as it does when the job ends.
            if self._is_open and self._store.check([name]):
                return bytes(self._store.get(name))
        return None

    def post(self, name: str, value: bytes = b"yes") -> bytes:
        """Posts a value unless the name has one already, and returns the value that it has now."""
        with suppress(RuntimeError):
            if self._is_open:
                return bytes(self._store.compare_set(name, "", value))
        return value

    @property
    def _is_open(self) -> bool:
        return self._store is not None and os.getpid() == self._process
