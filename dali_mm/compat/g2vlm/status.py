"""Resumes a run exactly from the ``data_status`` that G2VLM's training script saves.

For each group, the script keeps the last ``data_indexes`` that it saw in a batch. Every ``data_indexes`` of
this loader therefore holds the loader's whole state.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dali_mm.compat.g2vlm.config import GroupConfig
from dali_mm.errors import RecipeError

_SOURCE_KEY = re.compile(r"sources\[(\d+)\](.*)")
_KEYS_THAT_MAY_CHANGE = ("number of sources", "packing.attention")


def data_indexes(state: Mapping[str, Any], groups_seen: Collection[str]) -> dict[str, Any]:
    """Returns a sample's ``data_indexes``: the loader's state, and the groups that have given a sample."""
    return {"state": state, "groups": sorted(groups_seen)}


def check_ranks(states: Sequence[Mapping[str, Any]], rank: int, world_size: int) -> None:
    """Refuses states from which this rank could resume only by repeating or losing rows.

    G2VLM's checkpoint code gives each rank only its own status. That is enough at the same world size. At
    another world size, the remaining rows of all old ranks must be redistributed. A new rank gets None and
    cannot tell that from a first start, so the old ranks have to stop the run here.
    """
    saved_ranks = [(state.get("rank"), state.get("world_size")) for state in states]
    is_complete = all((old_rank, len(saved_ranks)) in saved_ranks for old_rank in range(len(saved_ranks)))
    if is_complete or (rank, world_size) in saved_ranks:
        return
    ranks = ", ".join(f"rank {old_rank} of {size}" for old_rank, size in saved_ranks[:4])
    if len(saved_ranks) > 4:
        ranks += " and more"
    raise RecipeError(
        f"data_status: it was saved by {ranks}, but this is rank {rank} of {world_size}. To change the world "
        "size, give every rank, new ones included, the list of all old ranks' statuses, such as the whole of "
        "G2VLM's data_status.pt"
    )


def resume_point(
    status: Mapping[str, Any], groups: Mapping[str, GroupConfig]
) -> tuple[dict[str, Any], set[str]] | None:
    """Returns the latest state in one rank's status, and the groups that had given a sample by then.

    The state is adapted to the groups that are configured now. Returns None if no group can be resumed.
    """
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
            "data_status: it was not written from this loader's batches, whose order differs from that of "
            "G2VLM's own loader; pass None to start the data again"
        )
    if not entries:
        return None
    latest = max(entries, key=lambda entry: entry["state"]["step"])
    state, groups_seen = latest["state"], set(latest["groups"])
    old_names = [state["run"][f"sources[{index}].name"] for index in range(len(state["cursors"]))]
    # A group that has not given a sample yet is missing from the status, but it is still resumed.
    new_indexes = {
        old_names.index(name): index
        for index, (name, group) in enumerate(groups.items())
        if name in old_names and group.resume_data_status and (name in status or name not in groups_seen)
    }
    return (_with_sources(state, new_indexes, groups), groups_seen & status.keys()) if new_indexes else None


def _with_sources(
    state: Mapping[str, Any], new_indexes: Mapping[int, int], groups: Mapping[str, GroupConfig]
) -> dict[str, Any]:
    """Returns the state with its sources renumbered for the current groups.

    ``new_indexes`` maps the old index of each resumed source to its new index. All other sources start at
    their first row.
    """
    weights = [group.weight for group in groups.values()]
    # A source that starts anew is counted as if it had already given its share of the samples. Otherwise the
    # mix would draw only from that source until it had caught up.
    samples_per_weight = max(
        (state["cursors"][old][1] / weights[new] for old, new in new_indexes.items() if weights[new]),
        default=0,
    )
    cursors = [[0, int(samples_per_weight * weight)] for weight in weights]
    for old, new in new_indexes.items():
        cursors[new] = state["cursors"][old]
    resume_key = {}
    for key, value in state["run"].items():
        if (match := _SOURCE_KEY.fullmatch(key)) and int(match[1]) in new_indexes:
            resume_key[f"sources[{new_indexes[int(match[1])]}]{match[2]}"] = value
        elif not match and key not in _KEYS_THAT_MAY_CHANGE and not key.startswith("videos."):
            resume_key[key] = value
    queues = {
        key: [[new_indexes[source], *rest] for source, *rest in state[key] if source in new_indexes]
        for key in ("waiting", "backlog")
    }
    return {**state, "run": resume_key, "cursors": cursors, **queues}
