"""Gives the ranks of a step equal work, although they never communicate.

1. All ranks draw from one mixture, so their mean work for each token tends to one value. Each estimates it
   from its own recent sequences and its waiting samples.
2. Large samples allow only a few levels of work, and the mean may lie between two. So the target swings
   around the mean with the step's number, and all ranks take the heavier level at the same steps.
3. A rank fills a sequence, oldest samples first, and then exchanges samples with its pool until the work
   is that target.
4. A pool that has become heavier than the mean raises the target a little. So no sample is put off for long,
   and the luck of a rank's draws is spread over many steps.

Samples with views are too large for that. The step's number decides how many of them a sequence takes.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import accumulate

import numpy as np

from dali_mm.core.step import Shape
from dali_mm.core.work import Work
from dali_mm.plan.packing.choice import MAX_WAIT, Budget, Pack, WaitingSample
from dali_mm.plan.packing.exchange import IMAGES, KEPT, PIXELS, TAKEN, TOKENS, WORK, Goal, search
from dali_mm.plan.packing.pool import Pool
from dali_mm.plan.packing.strategies import LOOKAHEAD_SAMPLES, tight
from dali_mm.plan.packing.window import phase

_POOL_SEQUENCES, _POOL_SAMPLES = 20, 256
_MEMORY, _MEMORY_DRIFT = 1024, 0.03
"""The mean work is taken over so many sequences, or over those in which a schedule moves by that share."""
_GAIN = 0.008
"""The share of the pool's surplus of work that one sequence takes."""
_SWING = 0.9
"""The range of the target, in standard deviations of the work of a random sequence."""
_HEAVY_STEPS = 0.3
"""The share of the steps that are built around a heavy sample."""
_OVERDUE, _URGENT = 3 * MAX_WAIT // 4, 7 * MAX_WAIT // 8
"""The waits after which a sample goes first if it fits, and after which it decides the Shape."""
_SPARE_SEQUENCES = 2
"""So many sequences of samples without views are held back for the gaps beside those with views."""
_LEAST_FILL, _MOST_EXCESS = 0.9, 0.07
_UNLIMITED = 2**60


class _Aim(Enum):
    """The work that a sequence is to have."""

    MEAN = auto()
    SWINGING = auto()
    BESIDE_VIEWS = auto()
    """Its samples with views stay, and the rest has the mean work of the waiting samples without views."""


def equal_work(
    pool: Pool, budget: Budget, work: Work, mandatory: Sequence[str], shapes: Sequence[Shape]
) -> Pack:
    """Returns a sequence that is tightly packed and has the same work as those of the other ranks."""
    drawn_shape = next(iter(shapes), None)
    tokens, views = _fill(pool, budget, drawn_shape)
    # If samples of over half a sequence decide the length of a finite run, each sequence must take one.
    halves = budget.takes_long_first and sum([2 * one.tokens > budget.max_tokens for one in pool.waiting])
    if pool.running() and halves * budget.max_tokens < tokens:
        # Long samples are also the heaviest, so otherwise they go first only once the rows have run out.
        budget = replace(budget, takes_long_first=False)
        for start, aim in _starts(pool, budget, mandatory, drawn_shape, tokens, views):
            chosen, recent = _exchanged(pool, budget, work, start, mandatory, shapes, aim)
            is_full = chosen.tokens >= _LEAST_FILL * budget.max_tokens or len(views) == len(pool.waiting)
            if is_full and {sample.item.id.source for sample in chosen.samples}.issuperset(mandatory):
                pool.recent_work = recent
                return chosen
    if (chosen := tight(pool, budget, mandatory, shapes)).samples:
        chosen, pool.recent_work = _exchanged(pool, budget, work, chosen, mandatory, shapes, _Aim.MEAN)
    return chosen


def _fill(pool: Pool, budget: Budget, shape: Shape | None) -> tuple[int, dict[WaitingSample, int]]:
    """Draws until the pool is full. Returns its tokens, and the length of each sample that has views."""
    views: dict[WaitingSample, int] = {}
    tokens, drawn = 0, pool.waiting[:]
    while True:
        for one in drawn:
            if one.has_views:
                views[one] = budget.cost(one, one.shape or shape)
            tokens += views[one] if one.has_views else one.tokens
        # Each sample with views may need a step of its own, so more of them could wait too long.
        is_full = len(pool.waiting) >= _POOL_SAMPLES or len(views) >= LOOKAHEAD_SAMPLES
        if is_full or tokens >= _POOL_SEQUENCES * budget.max_tokens or not (drawn := [*pool.draw()]):
            return tokens, views


def _starts(
    pool: Pool,
    budget: Budget,
    mandatory: Sequence[str],
    drawn_shape: Shape | None,
    tokens: int,
    views: dict[WaitingSample, int],
) -> Iterator[tuple[Pack, _Aim]]:
    """Yields the samples from which a search may start, best first. Hard cases are left to ``tight``."""
    room = full = budget.max_tokens
    is_tied = drawn_shape is not None and _ties_scenes(views, mandatory)
    shape, fitting = _shared_shape(pool, views, None if is_tied else drawn_shape, full)
    if budget.pixels_left is not None or (views and (not shape or tokens <= _SPARE_SEQUENCES * full)):
        return
    required = []
    for name in sorted(mandatory, key=lambda name: all(one.item.id.source != name for one in views)):
        own = (one for one in pool.waiting if one.item.id.source == name)
        if (found := next((one for one in own if budget.cost(one, shape) <= room), None)) is None:
            return
        required.append(found)
        room -= budget.cost(found, shape)
    if 0 < len(views) < len(pool.waiting) and not is_tied:
        # Views get the share that they have of the pool, which all ranks round alike.
        wanted = full * sum(views.values()) / (tokens - _SPARE_SEQUENCES * full)
        wanted -= sum(budget.cost(one, shape) for one in required if one.has_views)
        samples = required[:]
        for one in (one for one in fitting if one not in required):
            if views[one] > room or wanted < views[one] * phase(pool.step, math.sqrt(2)):
                break
            samples.append(one)
            room, wanted = room - views[one], wanted - views[one]
        yield Pack(shape, tuple(samples), full), _Aim.BESIDE_VIEWS
    yield Pack(shape, (*required, *fitting[:1]), full), _Aim.SWINGING


def _ties_scenes(samples: Iterable[WaitingSample], mandatory: Sequence[str]) -> bool:
    """Returns whether scenes take the fixed Shapes of a mandatory source, and do not wait for a drawn one."""
    return any(one.shape and one.item.id.source in mandatory for one in samples)


def _shared_shape(
    pool: Pool, views: dict[WaitingSample, int], scene_shape: Shape | None, room: int
) -> tuple[Shape | None, list[WaitingSample]]:
    """Returns a Shape that most ranks choose, and its samples. There is none if a sample is urgent.

    Each Shape gets the share of the steps that its samples have of the waiting tokens with views.
    """
    shapes = {one: shape for one in views if (shape := one.shape or scene_shape) and views[one] <= room}
    if not shapes or pool.step - pool.waiting[0].since >= _URGENT:
        return None, []
    if max([pool.step - one.since + index for index, one in enumerate(views)]) >= MAX_WAIT - 1:
        return None, []
    line = sorted(shapes, key=shapes.__getitem__)
    ends = [*accumulate([views[one] for one in line])]
    shape = shapes[line[bisect(ends, phase(pool.step) * ends[-1])]]
    return shape, [one for one in shapes if shapes[one] == shape]


def _exchanged(
    pool: Pool,
    budget: Budget,
    work: Work,
    chosen: Pack,
    mandatory: Sequence[str],
    shapes: Sequence[Shape],
    aim: _Aim,
) -> tuple[Pack, tuple[float, float]]:
    """Returns a sequence with that work and about the tokens of ``chosen``, and the new recent work."""
    shape = chosen.shape
    takes_scenes = shape in shapes or _ties_scenes(chosen.samples, mandatory)

    def may_join(one: WaitingSample) -> bool:
        is_wanted = aim is not _Aim.BESIDE_VIEWS and (takes_scenes or one.shape is not None)
        return (is_wanted or one in chosen.samples) and budget.cost(one, shape) <= budget.max_tokens

    samples = [one for one in pool.waiting if not one.has_views or may_join(one)]
    with_empty = np.zeros((4, len(samples) + 1), np.int64)
    sizes = with_empty[:, :-1]
    sizes[TOKENS], sizes[WORK] = [one.tokens for one in samples], [one.encoding for one in samples]
    if shape:
        has_views = np.array([one.has_views for one in samples])
        sizes[TOKENS] += has_views * (shape.views * budget.view_tokens(shape.size))
        sizes[WORK] += has_views * work.of_views(shape.views * math.prod(shape.size))
    sizes[WORK] += sizes[TOKENS] + (sizes[TOKENS] ** 2 / work.attention_tokens).astype(np.int64)
    sizes[IMAGES] = 0 if budget.max_images is None else [sample.images for sample in samples]
    sizes[PIXELS] = 0 if budget.pixels_left is None else [sample.pixels for sample in samples]
    room = [budget.max_tokens, _UNLIMITED, budget.max_images, budget.pixels_left]
    limits = np.array([_UNLIMITED if limit is None else limit for limit in room])

    # The sample that the sequence was built around stays, as does one of each mandatory source.
    kept = set(chosen.samples[: None if aim is _Aim.BESIDE_VIEWS else 1])
    kept.update(
        next((s for s in chosen.samples if s.item.id.source == name), chosen.samples[0]) for name in mandatory
    )
    if budget.takes_long_first:
        kept.update(sample for sample in chosen.samples if budget.is_long(sample))
    states = np.zeros(len(samples) + 1, np.int64)
    for sample in chosen.samples:
        states[samples.index(sample)] = KEPT if sample in kept else TAKEN
    overdue = next((n for n, one in enumerate(samples) if pool.step - one.since < _OVERDUE), len(samples))

    (pool_tokens, pool_work, _, _), (recent_work, recent_tokens) = sizes.sum(1).tolist(), pool.recent_work
    mean = (recent_work + pool_work) / max(1, recent_tokens + pool_tokens)
    target = mean * chosen.tokens + _GAIN * (pool_work - mean * pool_tokens)
    if aim is _Aim.BESIDE_VIEWS:
        view_tokens, view_work, _, _ = (sizes @ has_views).tolist()
        rest = (pool_work - view_work) / max(1, pool_tokens - view_tokens)
        target = view_work + rest * (chosen.tokens - view_tokens)
    elif aim is _Aim.SWINGING and pool_tokens:
        surplus, height = sizes[WORK] - mean * sizes[TOKENS], phase(pool.step)
        target += _SWING * (height - 0.5) * math.sqrt(surplus @ surplus * chosen.tokens / pool_tokens)
        if height > 1 - _HEAVY_STEPS:  # A sample that is too heavy for the other steps goes now.
            states[surplus[: len(samples) // 2 + 1].argmax()] = KEPT
        elif not shape:
            states[0] = KEPT
    # At the end of a run, a shorter sequence could cost another step.
    most_work = (1 + _MOST_EXCESS) * target if pool.running() and not budget.takes_long_first else math.inf
    tokens, total = search(
        with_empty, limits, states, overdue, Goal(chosen.tokens, max(target, 1.0), most_work)
    )
    decay = math.exp(-max(1 / _MEMORY, pool.drift(pool.step - MAX_WAIT) / MAX_WAIT / _MEMORY_DRIFT))
    recent = (recent_work * decay + total, recent_tokens * decay + tokens)
    taken = tuple([samples[index] for index in states.nonzero()[0].tolist()])
    return Pack(shape if shape and any(sample.has_views for sample in taken) else None, taken, tokens), recent
