"""Takes one step of a recipe through each stage alone, under both renderers, and compares them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch

from dali_mm.core.pixels import Pixels
from dali_mm.core.render import CLIP, IMAGENET, PICTURES, VIEWS
from dali_mm.inspection.opening import opened
from dali_mm.recipe.recipe import Recipe
from dali_mm.render.jobs import read_jobs, reading_groups, rendered
from dali_mm.runtime.batch_maker import open_renderer
from dali_mm.util.threads import Workers

MOST = {"colour_levels": 1.0, "picture_levels": 1.0, "depth": 0.0, "masks": 0.0, "points_mm_per_m": 0.1}
"""By how much the renderers may differ."""

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Trial:
    differences: dict[str, float]
    milliseconds: dict[str, float]
    """For each image, by the clock, on one thread."""

    @property
    def agree(self) -> bool:
        return all(found <= MOST[name] for name, found in self.differences.items())


def try_renderers(recipe: Recipe, device: torch.device) -> Trial:
    """The step must have views and pictures. The operators run on ``device``, and the kernels on the CPU."""
    schedule, seconds = opened(recipe, 1), {}

    def timed(stage: str, work: Callable[[], _T]) -> _T:
        work()  # Once to compile, and to warm caches.
        started, result = time.perf_counter(), work()
        seconds[stage] = time.perf_counter() - started
        return result

    step = timed("plan", lambda: schedule.framer.frame(next(schedule.steps(schedule.start)), {}))
    read = timed(
        "read", lambda: {job.render: job for g in reading_groups(step.renders) for job in read_jobs(g)}
    )
    jobs, pixels = [read[render] for render in step.renders], []
    with Workers(1, "worker") as workers:
        for placement in (schedule.placement, replace(schedule.placement, render="dali", device=device)):
            renderer = open_renderer(recipe, placement, workers, 1)
            stage = f"render={placement.render} on {placement.device}"
            pixels.append(timed(stage, partial(rendered, renderer, jobs)))
            renderer.close()
    timed("collate", lambda: schedule.batch(step, pixels[0]))
    return Trial(differences(*pixels), {stage: 1000 * own / len(jobs) for stage, own in seconds.items()})


def differences(host: Pixels, other: Pixels) -> dict[str, float]:
    def error_in(name: str) -> torch.Tensor:
        return (host[name].float() - other[name].cpu().float()).abs()

    if "depth" not in host or "depth" not in other:
        raise ValueError("the step has no views with depth")
    points = error_in("points").amax(-1) / host["depth"].clamp(min=1)
    return {
        "colour_levels": 255 * max(IMAGENET.std) * float(error_in(VIEWS).mean()),
        "picture_levels": 255 * max(CLIP.std) * float(error_in(PICTURES).mean()),
        "depth": float(error_in("depth").max()),
        "masks": float(error_in("mask").max()),
        "points_mm_per_m": 1000 * float(points.max()),
    }
