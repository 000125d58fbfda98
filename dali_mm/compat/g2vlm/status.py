"""Resumes a run exactly from the ``data_status`` that G2VLM's training script saves.

For each group, the script keeps the last ``data_indexes`` that it saw in a batch. Every ``data_indexes`` of
this loader therefore holds the loader's whole state.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from dali_mm.compat.g2vlm.config import GroupConfig
from dali_mm.errors import RecipeError
from dali_mm.plan.checkpoint.state import SavedState

_MAY_CHANGE = ("packing.attention", "videos.")


def data_indexes(state: Mapping[str, Any], groups_seen: Collection[str]) -> dict[str, Any]:
    """Returns a sample's ``data_indexes``: the loader's state, and the groups that have given a sample."""
    return {"state": state, "groups": sorted(groups_seen)}


def check_ranks(states: Sequence[SavedState], rank: int, world_size: int) -> None:
    """Refuses states from which this rank could resume only by repeating or losing rows.

    G2VLM's checkpoint code gives each rank only its own status. That is enough at the same world size. At
    another world size, the remaining rows of all old ranks must be redistributed. A new rank gets None and
    cannot tell that from a first start, so the old ranks have to stop the run here.
    """
    saved_ranks = [(state.rank, state.world_size) for state in states]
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


class ResumePoint(NamedTuple):
    """The latest state in one rank's status, and what of it is resumed."""

    state: SavedState
    resumed_groups: set[str]
    groups_seen: set[str]
    """The groups that had given a sample by then."""


def resume_point(status: Mapping[str, Any], groups: Mapping[str, GroupConfig]) -> ResumePoint | None:
    """Returns the point from which one rank's status goes on, or None if no group can be resumed."""
    try:
        return _resume_point(status, groups)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise RecipeError(f"data_status: it is damaged: {error!r:.80}") from None


def _resume_point(status: Mapping[str, Any], groups: Mapping[str, GroupConfig]) -> ResumePoint | None:
    entries = [entry for workers in status.values() for entry in workers.values()]
    if not all(isinstance(entry, Mapping) and entry.keys() >= {"state", "groups"} for entry in entries):
        raise RecipeError(
            "data_status: it was not written from this loader's batches, whose order differs from that of "
            "G2VLM's own loader; pass None to start the data again"
        )
    if not entries:
        return None
    latest = max(entries, key=lambda entry: entry["state"]["step"])
    state, groups_seen = SavedState.read(latest["state"]), set(latest["groups"])
    old_names = {source["name"] for source in state.sources}
    # A group that has not given a sample yet is missing from the status, but it is still resumed.
    resumed = {
        name
        for name, group in groups.items()
        if name in old_names and group.resume_data_status and (name in status or name not in groups_seen)
    }
    return ResumePoint(state, resumed, groups_seen & status.keys()) if resumed else None


def adapted_state(
    point: ResumePoint, groups: Mapping[str, GroupConfig], new_state: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the saved state for the groups that are configured now. Other groups start at their first row.

    ``new_state`` is the state of a new loader of these groups.
    """
    state, weights = point.state, [group.weight for group in groups.values()]
    old_names = [source["name"] for source in state.sources]
    new_indexes = {
        old_names.index(name): index for index, name in enumerate(groups) if name in point.resumed_groups
    }
    # A source that starts anew is counted as if it had already given its share of the samples. Otherwise the
    # mix would draw only from that source until it had caught up.
    samples_per_weight = max(
        (state.cursors[old][1] / weights[new] for old, new in new_indexes.items() if weights[new]), default=0
    )
    cursors = [(0, int(samples_per_weight * weight)) for weight in weights]
    sources = list(new_state["sources"])
    for old, new in new_indexes.items():
        cursors[new], sources[new] = state.cursors[old], state.sources[old]
    run = state.run | {key: value for key, value in new_state["run"].items() if key.startswith(_MAY_CHANGE)}
    queues = {
        key: [[new_indexes[source], *rest] for source, *rest in getattr(state, key) if source in new_indexes]
        for key in ("waiting", "backlog")
    }
    old_probes = dict(zip(old_names, state.probes, strict=False))
    probes = [old_probes.get(name, "") if name in point.resumed_groups else "" for name in groups]
    return state.model_dump() | {
        "probes": probes,
        "run": run,
        "sources": sources,
        "cursors": cursors,
        **queues,
    }
