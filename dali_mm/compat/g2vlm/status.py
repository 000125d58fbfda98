"""Exact resume through the script's ``data_status``.

For each group the script keeps the last ``data_indexes`` that it saw. Each of ours holds the whole state.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from dali_mm.compat.g2vlm.config import GroupConfig
from dali_mm.errors import RecipeError

_OF_A_SOURCE = re.compile(r"sources\[(\d+)\](.*)")


def data_indexes(state: Mapping[str, Any], groups_seen: Collection[str]) -> dict[str, Any]:
    return {"state": state, "groups": sorted(groups_seen)}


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
        elif not match and key != "number of sources" and not key.startswith("videos."):
            facts[key] = value
    lists = {
        key: [[moved[source], *rest] for source, *rest in state[key] if source in moved]
        for key in ("waiting", "backlog")
    }
    return {**state, "run": facts, "cursors": cursors, **lists}
