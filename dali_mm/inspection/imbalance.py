"""Forecasts how much more work the slowest rank of a step has than the mean."""

from itertools import islice

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.format import Format
from dali_mm.core.step import PlannedStep
from dali_mm.core.work import Work
from dali_mm.plan.planner import Planner
from dali_mm.runtime.schedule import Schedule
from dali_mm.util.progress import progress_bar

MAX_PLANNED_RANKS = 16


def forecast_imbalance(schedule: Schedule, steps: int) -> dict[str, float] | None:
    """Plans the first steps of some ranks. Returns None for one rank, or a format without rates of work."""
    world_size, format_ = schedule.placement.world_size, schedule.format
    work = format_.work or Work.of(format_.model_work, format_.model_work)
    if world_size == 1 or work is None or "packing.work" not in format_.uses:
        return None
    ranks = range(0, world_size, -(-world_size // MAX_PLANNED_RANKS))
    table = np.zeros((len(ranks), steps))
    with progress_bar() as progress:
        for row, rank in zip(table, progress.track(ranks, description="Planning other ranks"), strict=True):
            planner = Planner(schedule.recipe, schedule.sources, format_, rank, world_size)
            for step in islice(planner.steps(schedule.start), steps):
                row[step.number] = work_of_step(step, format_, work)
    return {"ranks": len(ranks), "excess": excess(table)}


def work_of_step(step: PlannedStep, format_: Format, work: Work) -> int:
    """Returns the work of a step whose views are not framed yet."""
    views, (width, height) = step.shape or (0, (0, 0))
    view_tokens = views * format_.view_tokens(step.shape.size) if step.shape else 0
    scenes = [item.awaits_views for item in step.items]
    lengths = [item.tokens + view_tokens * has for item, has in zip(step.items, scenes, strict=True)]
    language = work.of_lengths(lengths, are_padded=not format_.capacity.is_packed)
    encoding = sum(work.of_encoding(item.segments) for item in step.items)
    return language + encoding + sum(scenes) * work.of_views(views * width * height)


def excess(table: NDArray[np.float64]) -> float:
    """Returns by what share the slowest ranks' work exceeds the mean, for a table [ranks, steps]."""
    return float(table.max(0).sum() / table.mean(0).sum() - 1) if table.any() else 0.0
