"""A loader's state in the form that ``torch.distributed.checkpoint`` needs."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

import torch.distributed

from dali_mm.plan.state import States, read_states


class _Resumable(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: States) -> None: ...


class Checkpointable:
    """All ranks' states as one string, the same on each.

    A checkpoint takes equal keys on different ranks for copies, and keeps one rank's value of each.
    """

    def __init__(self, loader: _Resumable, group: torch.distributed.ProcessGroup | None) -> None:
        self._loader, self._group = loader, group

    def state_dict(self) -> dict[str, str]:
        """All ranks of the group must call it."""
        states: list[Any] = [self._loader.state_dict()]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            own, states = states[0], states * torch.distributed.get_world_size(self._group)
            torch.distributed.all_gather_object(states, own, self._group)
        by_rank = {state["rank"]: state for state in states}  # Processes that share a model share a rank.
        return {"states": json.dumps([by_rank[rank] for rank in sorted(by_rank)])}

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        self._loader.load_state_dict(read_states(state_dict["states"], "state"))
