"""Saves a schedule's position as a state, and resumes a schedule from saved states.

Resuming takes four steps:

1. The recipe's sources are matched with the saved ones, and take their saved names and order.
2. ``Resumption`` compares the runs. If the ranks must agree on a change, they gather their states.
3. It works out this rank's position.
4. The run's end is kept, counted on from that position, or counted again.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from dali_mm.core.position import KnownEnd, OpenEnd, Position
from dali_mm.core.sample import Source
from dali_mm.plan.checkpoint.key import ResumeKey, listed
from dali_mm.plan.checkpoint.resume import Resumption, saved_names, saved_states
from dali_mm.plan.checkpoint.state import SavedState, States
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.runtime.schedule import Schedule
from dali_mm.sources.open import resolve


def save(schedule: Schedule, position: Position) -> dict[str, Any]:
    """Returns the position as a state for a checkpoint."""
    if position.end is OpenEnd.BEING_COUNTED:
        position = replace(position, end=KnownEnd(schedule.end.total(position)))
    probes = [*map(schedule.probe, schedule.sources.values())]
    rank, world_size = schedule.placement.rank, schedule.placement.world_size
    return SavedState.of(position, schedule.key, rank, world_size, schedule.kept, probes).model_dump(
        mode="json"
    )


def resume(schedule: Schedule, states: States, strict: bool = True) -> tuple[Position, list[str]]:
    """Returns this rank's position from saved states, and a sentence for each change since then.

    If the world size, the recipe or the data has changed, all ranks of a process group must call this
    together. The schedule is left as it was if the states are refused.
    """
    saved, placement = saved_states(states), schedule.placement
    recipe, sources, key, rank = schedule.recipe, schedule.sources, schedule.key, placement.rank
    names = saved_names(saved[0].sources, key.sources, sources)
    if renamed := _with_saved_names(recipe, sources, names):
        recipe, sources = renamed
        key = ResumeKey(recipe, sources, schedule.format)

    resumption_from = partial(
        Resumption,
        recipe=recipe,
        sources=sources,
        key=key,
        world_size=placement.world_size,
        probe_of=lambda name: schedule.probe(sources[name]),
        strict=strict,
    )
    resumption = resumption_from(saved)
    if (
        (resumption.has_changed_data or resumption.needs_count(rank))
        and placement.is_grouped
        and len(saved) == 1
    ):
        resumption = resumption_from(saved_states(placement.gathered(saved[0].model_dump())))

    position = resumption.position(rank)
    if resumption.needs_count(rank) and not placement.is_grouped:
        resumption.refuse_missing_ranks(rank)
    if renamed:
        schedule.use(recipe, sources)
    if renamed or position.first_epoch != schedule.start.first_epoch:
        schedule.begin_loop(position.first_epoch)

    position = _with_end(schedule, resumption, position)
    changes = [
        f"source {name!r} keeps its saved name {saved_name!r}, which seeds the order of its rows"
        for name, saved_name in names.items()
        if name != saved_name
    ]
    if changes := changes + resumption.changes:
        message = "the run goes on from step %d, although %s"
        logging.getLogger("dali_mm").warning(message, position.step, listed(changes))
    return position, changes


def _with_end(schedule: Schedule, resumption: Resumption, position: Position) -> Position:
    """Returns the position with the state of its end, and begins whichever count that needs."""
    placement, end = schedule.placement, schedule.end
    if resumption.needs_count(placement.rank):
        counted = OpenEnd.BEING_COUNTED
        end.count_from(counted, lambda rank: replace(resumption.position(rank), end=counted), again=True)
        end.begin(counted)
        return replace(position, end=counted)
    if isinstance(position.end, KnownEnd):
        end.stop()
    elif resumption.has_all_ranks or placement.is_grouped:
        # The rows before the position may have lost their files since, which would make a count from the
        # start too low. In a process group, each rank counts its own rows for the others.
        start, knows_all = schedule.start, resumption.has_all_ranks
        end.count_from(
            OpenEnd.AS_FROM_THE_START,
            lambda rank: resumption.position(rank) if knows_all or rank == placement.rank else start,
            again=placement.world_size > 1 and position.step > 0,
        )
    schedule.begin_counting(position)
    return position


def _with_saved_names(
    recipe: ResolvedRecipe, sources: Mapping[str, Source], saved: Mapping[str, str]
) -> tuple[ResolvedRecipe, dict[str, Source]] | None:
    """Returns the recipe and its sources with their saved names and order, or None if they have those."""
    names = dict(saved)
    for name in sources:  # New sources follow.
        free_name = name
        while name not in saved and free_name in names.values():
            free_name += "-new"
        names.setdefault(name, free_name)
    if [*names.values()] == [*names] == [*sources]:
        return None
    entries = dict(zip(sources, recipe.sources, strict=True))
    renamed = tuple(entries[name].model_copy(update={"name": new_name}) for name, new_name in names.items())
    recipe = resolve(recipe.model_copy(update={"sources": renamed}))
    return recipe, {new_name: sources[name] for name, new_name in names.items()}
