"""Orders the steps of a window by their work, so that all ranks give their heavy ones at the same time.

Every step has a phase that the ranks share, and the heavier a rank's step, the higher the phase that it gets.
The phases of any run of steps are spread evenly, so ranks agree even if their windows differ in length.
"""

import math
from collections.abc import Callable, Iterator

from dali_mm.plan.packing.choice import ChosenStep
from dali_mm.plan.packing.pool import Pool

MAX_STEPS = 128
LAG = 32
"""What a schedule draws for a step is taken within about so many steps."""
_MAX_DRIFT, _STEPS_IN_A_DRIFT = 0.1, 16
"""A window blurs a schedule, so it ends early once the mixture has moved by that share."""
_MAX_LOAD, _FEW_SAMPLES, _BYTES_PER_SAMPLE = 1280, 12, 1 << 18
"""The load is about the number of samples. Steps that have many are even as they are, and count for more."""


def phase(step: int, stride: float = (math.sqrt(5) - 1) / 2) -> float:
    """Returns a number below 1 that all ranks share. Those of any run of steps are spread evenly."""
    return step * stride % 1


def ordered_window(
    pool: Pool, steps: Iterator[ChosenStep], work_of: Callable[[ChosenStep], int], least: int, most: int
) -> list[ChosenStep]:
    """Returns the next ``least`` to ``most`` of the steps. Each has the samples that it would have anyway."""
    first, window, load = pool.step, list[ChosenStep](), 0.0
    for step in steps:
        window.append(step)
        pool.step, load = pool.step + 1, load + _load(step)
        if len(window) == most or (len(window) >= least and load >= _MAX_LOAD) or not step.samples:
            break
        if len(window) >= _STEPS_IN_A_DRIFT and pool.drift(first - LAG) > _MAX_DRIFT:
            break
    pool.step = first
    by_work = sorted((step for step in window if step.samples), key=work_of)  # An empty step stays last.
    places = sorted(range(len(by_work)), key=lambda place: phase(first + place))
    for place, step in zip(places, by_work, strict=True):
        window[place] = step
    return window


def _load(step: ChosenStep) -> float:
    """Rows that hold their own pictures, as those of Parquet do, keep them in memory while they wait."""
    samples = step.samples
    held = {
        id(data): len(data)
        for one in samples
        for render in one.item.renders
        if (data := render.image.blob.data)
    }
    return max(len(samples), len(samples) ** 2 / _FEW_SAMPLES, sum(held.values()) / _BYTES_PER_SAMPLE)
