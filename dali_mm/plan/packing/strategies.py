"""Strategies that choose the samples of one sequence from the pool, and draw more samples as needed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from dali_mm.core.step import Shape
from dali_mm.plan.packing.choice import MAX_WAIT, Budget, Pack, pack
from dali_mm.plan.packing.knapsack import balanced_bags, fewest_bags
from dali_mm.plan.packing.pool import Pool
from dali_mm.plan.packing.subset_sums import SEARCHED_SAMPLES

LOOKAHEAD_SAMPLES = 48
"""This many samples may always wait. The oldest leaves in each step, so none waits for ``MAX_WAIT`` steps."""
LOOKAHEAD_STEPS = 20
"""More samples may wait if each source, at its rate so far, would use up its own within this many steps."""

_MIN_DRAWS = 4
_MAX_WAITING = 512
_PRIOR_STEPS = 8
"""A source's rate is computed as if this many empty steps came first, so its first steps count for less."""
_EMPTY_PACK = Pack(None, (), 0)


def tight(pool: Pool, budget: Budget, mandatory: Sequence[str], shapes: Sequence[Shape]) -> Pack:
    """Returns a tightly packed sequence, drawing more samples for as long as they may make it fuller."""
    if budget.max_images is not None and pool.ends_within(MAX_WAIT):
        while pool.draw():
            pass
    waiting_sources = {sample.item.id.source for sample in pool.waiting} if mandatory else ()
    for name in mandatory:
        if name not in waiting_sources:
            pool.draw(name)
    while True:
        chosen = pack(pool.waiting, budget, mandatory, shapes, pool.step)
        if chosen is None and mandatory and len(pool.waiting) < _MAX_WAITING:
            for name in [*mandatory] * _MIN_DRAWS:
                pool.draw(name)
            continue
        chosen = chosen or pack(pool.waiting, budget, (), shapes, pool.step) or _EMPTY_PACK
        if not _should_draw_more(pool, budget, chosen):
            break
        _draw_more(pool, budget, chosen, chosen.shape or next(iter(shapes), None))
    if budget.max_images is None or budget.pixels_left is not None or pool.running() or not pool.waiting:
        return chosen
    # With limits on both tokens and images and no samples left to draw, taking the fullest sequence now can
    # cost an extra sequence later. So all remaining samples are packed, and the bag with the oldest is taken.
    bags = fewest_bags(*_costs(pool), budget.max_tokens, budget.max_images)
    return Pack.of([pool.waiting[index] for index in next(bag for bag in bags if 0 in bag)])


def single(pool: Pool, budget: Budget, source: str | None) -> Pack:
    """Returns a sequence of one sample: the oldest that fits the pixels left in the batch.

    If ``source`` is named, the sample is of that source. The result is empty if no such sample is found.
    """
    while True:
        for sample in pool.waiting:
            if source in (None, sample.item.id.source) and budget.cost(sample, None) <= budget.max_tokens:
                return Pack.of([sample])
        if sum(source in (None, sample.item.id.source) for sample in pool.waiting) >= LOOKAHEAD_SAMPLES:
            return _EMPTY_PACK
        if not pool.draw(source):
            return _EMPTY_PACK


def balanced(pool: Pool, budget: Budget, window: int, spare_bags: int, random: Random) -> Pack:
    """Returns the next sequence of nanoVLM's balanced packing.

    It draws enough tokens for ``window`` sequences, packs all of those samples, and shuffles the sequences.
    No sample carries over from one window to the next.
    """
    if not pool.bags:
        tokens = pool.waiting_tokens()
        while tokens < window * budget.max_tokens and (drawn := pool.draw()):
            tokens += sum(sample.tokens for sample in drawn)
        bags = balanced_bags(*_costs(pool), budget.max_tokens, budget.max_images, spare_bags)
        random.shuffle(bags)
        pool.waiting = [pool.waiting[index] for bag in bags for index in bag]
        pool.bags = list(map(len, bags))
    return Pack.of(pool.waiting[: pool.bags.pop(0)]) if pool.bags else _EMPTY_PACK


def with_room_for_blanks(
    pool: Pool,
    budget: Budget,
    chosen: Pack,
    blank_tokens: tuple[int, int],
    mandatory: Sequence[str],
    *,
    is_bag: bool,
) -> Pack:
    """Returns the sequence, or a shorter one if the format's blank media would not fit beside it.

    A sample that leaves no room for them even by itself gets a sequence of its own. With ``is_bag``,
    the sequence is one of those that ``balanced`` has packed, and the samples that it loses form the next.
    """
    bag = chosen.samples if is_bag else None
    while chosen.tokens > (room := budget.max_tokens - blank_tokens[any(s.images for s in chosen.samples)]):
        if chosen.samples[0].tokens > room:
            chosen = Pack.of(chosen.samples[:1])
            break
        shorter = pack(bag or pool.waiting, replace(budget, max_tokens=room), mandatory, (), pool.step)
        if shorter is None:
            break
        chosen = shorter
    if bag and len(bag) > len(chosen.samples):
        pool.bags.insert(0, len(bag) - len(chosen.samples))
    return chosen


def _costs(pool: Pool) -> tuple[list[int], list[int]]:
    """Returns the number of tokens and the number of images of each waiting sample."""
    return [sample.tokens for sample in pool.waiting], [sample.images for sample in pool.waiting]


def _should_draw_more(pool: Pool, budget: Budget, chosen: Pack) -> bool:
    """Returns whether drawing more samples is allowed and may give a fuller sequence than ``chosen``."""
    running = pool.running()
    if budget.is_full(chosen.tokens) or not running:
        return False
    taken = set(chosen.samples)
    remaining = [sample for sample in pool.waiting if sample not in taken]
    if len(remaining) >= SEARCHED_SAMPLES and not any(sample.has_views for sample in remaining):
        return False  # The subset search would not reach any further samples.
    counts = Counter([sample.item.id.source for sample in remaining])
    if all(stream.source.holds_scenes and counts[stream.name] for stream in running):
        return False  # All scenes of a source have the same length, so more of them would not help.
    oldest_counted = pool.step - MAX_WAIT
    if len([sample for sample in remaining if sample.since >= oldest_counted]) < LOOKAHEAD_SAMPLES:
        return True
    if len(remaining) >= _MAX_WAITING or pool.step - remaining[0].since >= MAX_WAIT // 2:
        return False
    return all(
        counts[name] * (pool.step + _PRIOR_STEPS) <= LOOKAHEAD_STEPS * (stream.admitted - counts[name])
        for name, stream in pool.streams.items()
    )


def _draw_more(pool: Pool, budget: Budget, chosen: Pack, shape: Shape | None) -> None:
    """Draws enough samples to fill the gap in ``chosen`` and to replace some of the samples that it takes.

    Drawing several at once means that a full pool is searched less often.
    """
    tokens_needed = budget.max_tokens - chosen.tokens
    samples_needed = max(_MIN_DRAWS, min(len(chosen.samples), LOOKAHEAD_SAMPLES // 4))
    while (tokens_needed > 0 or samples_needed > 0) and (drawn := pool.draw()):
        tokens_needed -= sum(budget.cost(sample, sample.shape or shape) for sample in drawn)
        samples_needed -= len(drawn)
