"""Orders the steps of a window by their work, so that all ranks give their heavy ones at the same time.

Every step has a phase that the ranks share, and the heavier a rank's step, the higher the phase that it gets.
The phases of any run of steps are spread evenly, so ranks agree even if their windows differ in length.
"""

import math
from collections.abc import Callable, Iterator

from dali_mm.plan.packing.choice import MAX_WAIT, ChosenStep
from dali_mm.plan.packing.pool import Pool

MAX_STEPS = 256
_UNSHUFFLED_STEPS = 32
_MAX_LOAD, _FEW_SAMPLES, _BYTES_PER_SAMPLE = 1536, 12, 1 << 18
"""The load is about the number of samples. Steps that have many are even as they are, and count for more."""
_PADDED_STEPS = 48
"""Padded batches are balanced by their order alone, so their window has at least so many."""
_SCENE_STEPS = 192
"""The work of scenes follows the drawn Shapes, so the windows of all ranks must have the same steps."""
_MAX_DRIFT, _BLURRED_STEPS = 0.1, 16
"""After so many steps, a window ends with an epoch, or once a schedule has moved that share."""


def phase(step: int, stride: float = (math.sqrt(5) - 1) / 2) -> float:
    """Returns a number below 1 that all ranks share. Those of any run of steps are spread evenly."""
    return step * stride % 1


def window_lengths(*, is_packed: bool, draws_shapes: bool, is_shuffled: bool) -> range:
    """Returns the lengths at which a window may end for its load. Rows that have an order stay near to it."""
    most = _UNSHUFFLED_STEPS if not is_shuffled else _SCENE_STEPS if draws_shapes else MAX_STEPS
    return range(min(most, most if draws_shapes else 1 if is_packed else _PADDED_STEPS), most + 1)


def ordered_window(
    pool: Pool, steps: Iterator[ChosenStep], work_of: Callable[[ChosenStep], int], lengths: range
) -> list[ChosenStep]:
    """Returns some of the next steps in their new order. Each has the samples that it would have anyway."""
    first, window, load, epochs = pool.step, list[ChosenStep](), 0.0, dict[str, int]()
    for step in steps:
        window.append(step)
        pool.step, load = pool.step + 1, load + _load(step)
        is_blurring = _repeats_rows(step, epochs) or pool.drift(first - MAX_WAIT) > _MAX_DRIFT
        if len(lengths) == 1:  # After a window that has ended early, the ranks end the next one together.
            is_full = pool.step % lengths[0] == 0
        else:
            is_full = len(window) == lengths[-1] or (len(window) in lengths and load >= _MAX_LOAD)
        if is_full or not step.samples or (is_blurring and len(window) >= _BLURRED_STEPS):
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


def _repeats_rows(step: ChosenStep, epochs: dict[str, int]) -> bool:
    """Returns whether most samples are of a later epoch than the window's first of their source.

    Scenes do not count, since they get other views each time.
    """
    ids = [one.item.id for one in step.samples if one.shape or not one.has_views]
    return 2 * sum([id_.epoch > epochs.setdefault(id_.source, id_.epoch) for id_ in ids]) > len(step.samples)
