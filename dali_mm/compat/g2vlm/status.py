"""Exact resume through the script's ``data_status``.

For each group the script keeps the last ``data_indexes`` that it saw. Each of ours holds the whole state.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dali_mm.compat.g2vlm.config import GroupConfig
from dali_mm.errors import RecipeError

_OF_A_SOURCE = re.compile(r"sources\[(\d+)\](.*)")
_FREE_TO_CHANGE = ("number of sources", "packing.attention")


def data_indexes(state: Mapping[str, Any], groups_seen: Collection[str]) -> dict[str, Any]:
    return {"state": state, "groups": sorted(groups_seen)}


def check_ranks(states: Sequence[Mapping[str, Any]], rank: int, world_size: int) -> None:
    """Refuses states from which this rank could go on only by repeating or losing rows.

    G2VLM's checkpoint code hands each rank its own status alone. That is enough at the same world size. At
    another, the rows that every old rank had left must be dealt out again. A rank that is new gets None and
    cannot tell that from a first start, so it is the old ranks that stop the run here.
    """
    savers = [(state.get("rank"), state.get("world_size")) for state in states]
    is_complete = all((old_rank, len(savers)) in savers for old_rank in range(len(savers)))
    if is_complete or (rank, world_size) in savers:
        return
    ranks = ", ".join(f"rank {saver} of {size}" for saver, size in savers[:4])
    raise RecipeError(
        f"data_status: it was saved by {ranks}{' and more' if len(savers) > 4 else ''}, but this is rank "
        f"{rank} of {world_size}. To change the world size, give every rank, new ones included, the list of "
        "all old ranks' statuses, such as the whole of G2VLM's data_status.pt"
    )


def resume_point(
    status: Mapping[str, Any], groups: Mapping[str, GroupConfig]
) -> tuple[dict[str, Any], set[str]] | None:
    """One rank's latest state, fitted to today's groups, and the groups that had given a sample by then."""
    try:
        return _resume_point(status, groups)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise RecipeError(f"data_status: it is damaged: {error!r:.80}") from None


def _resume_point(
    status: Mapping[str, Any], groups: Mapping[str, GroupConfig]
) -> tuple[dict[str, Any], set[str]] | None:
    entries = [entry for workers in status.values() for entry in workers.values()]
    if not all(isinstance(entry, Mapping) and entry.keys() >= {"state", "groups"} for entry in entries):
        raise RecipeError(
            "data_status: not written from this loader's batches, whose order differs from that of G2VLM's "
            "own; pass None to start the data again"
        )
    if not entries:
        return None
    latest = max(entries, key=lambda entry: entry["state"]["step"])
    state, seen = latest["state"], set(latest["groups"])
    before = [state["run"][f"sources[{place}].name"] for place in range(len(state["cursors"]))]
    # A group that has given no sample yet is not in the status, and still goes on.
    moved = {
        before.index(name): place
        for place, (name, group) in enumerate(groups.items())
        if name in before and group.resume_data_status and (name in status or name not in seen)
    }
    return (_with_sources(state, moved, groups), seen & status.keys()) if moved else None


def _with_sources(
    state: Mapping[str, Any], moved: Mapping[int, int], groups: Mapping[str, GroupConfig]
) -> dict[str, Any]:
    """``moved`` gives the new place of each source that goes on. The others start at their first row."""
    weights = [group.weight for group in groups.values()]
    # They join the mix where it stands, or it would take only them until they had caught up.
    clock = max(
        (state["cursors"][old][1] / weights[new] for old, new in moved.items() if weights[new]), default=0
    )
    cursors = [[0, int(clock * weight)] for weight in weights]
    for old, new in moved.items():
        cursors[new] = state["cursors"][old]
    facts = {}
    for key, value in state["run"].items():
        if (match := _OF_A_SOURCE.fullmatch(key)) and int(match[1]) in moved:
            facts[f"sources[{moved[int(match[1])]}]{match[2]}"] = value
        elif not match and key not in _FREE_TO_CHANGE and not key.startswith("videos."):
            facts[key] = value
    lists = {
        key: [[moved[source], *rest] for source, *rest in state[key] if source in moved]
        for key in ("waiting", "backlog")
    }
    return {**state, "run": facts, "cursors": cursors, **lists}
