"""Exact resume through the script's ``data_status``.

For each group the script keeps the last ``data_indexes`` that it saw. Each of ours holds the whole state.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dali_mm.errors import RecipeError


def data_indexes(state: Mapping[str, Any], groups_seen: Collection[str]) -> dict[str, Any]:
    return {"state": state, "groups": sorted(groups_seen)}


def resume_point(
    status: Mapping[str, Any], groups: Sequence[str], restarted: Collection[str]
) -> tuple[dict[str, Any], set[str]] | None:
    """One rank's latest state, and the groups that had given a sample by then."""
    entries = [entry for workers in status.values() for entry in workers.values()]
    if not all(isinstance(entry, Mapping) and entry.keys() >= {"state", "groups"} for entry in entries):
        raise RecipeError(
            "data_status: not written from this loader's batches, whose order differs from that of G2VLM's "
            "own; pass None to start the data again"
        )
    if not entries:
        return None
    latest = max(entries, key=lambda entry: entry["state"]["step"])
    state, seen = dict(latest["state"]), set(latest["groups"])
    again = {
        groups.index(name) for name in groups if name in restarted or (name in seen and name not in status)
    }
    # The count of rows used stays, or the mix would take only this group until it had caught up.
    state["cursors"] = [
        [0, used] if i in again else [at, used] for i, (at, used) in enumerate(state["cursors"])
    ]
    for key in ("waiting", "backlog"):
        state[key] = [entry for entry in state[key] if entry[0] not in again]
    return state, seen & status.keys()
