"""Adapts a loader's state to ``torch.distributed.checkpoint``."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from dali_mm.plan.checkpoint.state import States, read_states


class _Resumable(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: States, strict: bool) -> object: ...


class Checkpointable:
    """Saves and loads the loader states of all ranks as one string, which is the same on every rank.

    ``torch.distributed.checkpoint`` assumes that equal keys on different ranks hold copies, and keeps only
    one rank's value of each. Every rank must therefore hold the states of all ranks.
    """

    def __init__(self, loader: _Resumable, gathered: Callable[[Any], list[Any]], strict: bool) -> None:
        self._loader, self._gathered, self._strict = loader, gathered, strict

    def state_dict(self) -> dict[str, str]:
        """Gathers and returns the states of all ranks. All ranks of the group must call this."""
        states = self._gathered(self._loader.state_dict())
        # Processes that each hold a part of one model have the same loader rank, which is saved once.
        by_rank = {state["rank"]: state for state in states}
        return {"states": json.dumps([by_rank[rank] for rank in sorted(by_rank)])}

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        """Resumes the loader from the result of ``state_dict``, which may be of another world size."""
        self._loader.load_state_dict(read_states(state_dict["states"], "state"), self._strict)
