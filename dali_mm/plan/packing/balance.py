"""Gives the ranks of a step equal work, although they never communicate.

1. All ranks draw from one mixture, so their mean work for each token tends to one value. Each estimates it
   from its own recent sequences and its waiting samples.
2. A rank fills a sequence, oldest samples first, and then exchanges samples with its pool until the work
   is that mean.
3. A pool that has become heavier than the mean raises the target a little. So no sample is put off for long,
   and the luck of a rank's draws is spread over many steps.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dali_mm.core.step import Shape
from dali_mm.core.work import Work
from dali_mm.plan.packing.choice import MAX_WAIT, Budget, Pack, WaitingSample
from dali_mm.plan.packing.exchange import IMAGES, KEPT, PIXELS, TAKEN, TOKENS, WORK, search
from dali_mm.plan.packing.pool import Pool
from dali_mm.plan.packing.strategies import tight

_POOL_SEQUENCES = 20
_POOL_SAMPLES = {False: 256, True: 32}
"""The pool's limit, by whether it has views. A long queue would make scenes give views up to shorten it."""
_MEMORY = {False: 1024, True: 64}
"""The number of sequences over which the mean work is taken, by whether the weights follow a schedule."""
_GAIN = 0.008
"""The share of the pool's surplus of work that one sequence takes."""
_OVERDUE = 3 * MAX_WAIT // 4
"""A sample that has waited for so many steps goes first, whatever its work."""
_LEAST_FILL = 0.98
_UNLIMITED = 2**60


def work_of(work: Work, sample: WaitingSample, tokens: int, shape: Shape | None) -> int:
    """Returns the work of a sample that has so many tokens in a step of this Shape."""
    views = shape.views * shape.size.width * shape.size.height if shape and sample.has_views else 0
    return work.of_tokens(tokens) + sample.encoding + work.of_views(views)


def equal_work(
    pool: Pool, budget: Budget, work: Work, mandatory: Sequence[str], shapes: Sequence[Shape]
) -> Pack:
    """Returns a sequence that is tightly packed and has the mean work."""
    drawn_shape = next(iter(shapes), None)
    has_views = bool(shapes) or True in [sample.has_views for sample in pool.waiting]
    tokens = _tokens_of(pool.waiting, budget, drawn_shape) if has_views else pool.waiting_tokens()
    while (
        tokens < _POOL_SEQUENCES * budget.max_tokens
        and len(pool.waiting) < _POOL_SAMPLES[has_views]
        and (drawn := pool.draw())
    ):
        tokens += _tokens_of(drawn, budget, drawn_shape)
        has_views |= drawn[0].has_views
    if pool.running():
        # Long samples are also the heaviest, so they go first only once the rows have run out.
        budget = replace(budget, takes_long_first=False)
        if not (has_views or mandatory or budget.pixels_left is not None):  # The search needs no start.
            chosen, recent = _exchanged(
                pool, budget, work, Pack(None, (pool.waiting[0],), budget.max_tokens), ()
            )
            if chosen.tokens >= _LEAST_FILL * budget.max_tokens:
                pool.recent_work = recent
                return chosen
    if (chosen := tight(pool, budget, mandatory, shapes)).samples:
        chosen, pool.recent_work = _exchanged(pool, budget, work, chosen, mandatory)
    return chosen


def _tokens_of(samples: Sequence[WaitingSample], budget: Budget, shape: Shape | None) -> int:
    return sum([budget.cost(one, one.shape or shape) if one.has_views else one.tokens for one in samples])


def _exchanged(
    pool: Pool, budget: Budget, work: Work, chosen: Pack, mandatory: Sequence[str]
) -> tuple[Pack, tuple[float, float]]:
    """Returns a sequence with the mean work and about the tokens of ``chosen``, and the new recent work."""
    shape = chosen.shape
    samples = [
        one for one in pool.waiting if not one.has_views or budget.cost(one, shape) <= budget.max_tokens
    ]
    lengths = [budget.cost(one, shape) if one.has_views else one.tokens for one in samples]
    with_empty = np.zeros((4, len(samples) + 1), np.int64)
    sizes = with_empty[:, :-1]
    sizes[TOKENS], sizes[WORK] = lengths, [sample.encoding for sample in samples]
    sizes[WORK] += sizes[TOKENS] + (sizes[TOKENS] ** 2 / work.attention_tokens).astype(np.int64)
    if shape:
        sizes[WORK] = [work_of(work, *pair, shape) for pair in zip(samples, lengths, strict=True)]
    sizes[IMAGES] = 0 if budget.max_images is None else [sample.images for sample in samples]
    sizes[PIXELS] = 0 if budget.pixels_left is None else [sample.pixels for sample in samples]
    room = [budget.max_tokens, _UNLIMITED, budget.max_images, budget.pixels_left]
    limits = np.array([_UNLIMITED if limit is None else limit for limit in room])

    # The sample that the sequence was built around stays, as does one of each mandatory source.
    kept = {chosen.samples[0]}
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
    tokens, total = search(with_empty, limits, states, overdue, chosen.tokens, max(target, 1.0))
    decay = 1 - 1 / _MEMORY[pool.has_schedule]
    recent = (recent_work * decay + total, recent_tokens * decay + tokens)
    taken = tuple([samples[index] for index in states.nonzero()[0].tolist()])
    return Pack(shape if shape and any(sample.has_views for sample in taken) else None, taken, tokens), recent
