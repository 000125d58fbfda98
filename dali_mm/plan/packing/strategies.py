"""Ways to choose the samples of one packed row from the pool, drawing more as they need them."""

from collections import Counter
from collections.abc import Sequence
from random import Random

from dali_mm.core.step import Shape
from dali_mm.plan.packing.choice import MAX_WAIT, Budget, Pack, pack
from dali_mm.plan.packing.knapsack import balanced_bags, fewest_bags
from dali_mm.plan.packing.pool import Pool
from dali_mm.plan.packing.subset_sums import EXACT_ROWS

LOOKAHEAD_ROWS = 48
"""Rows that may always be left waiting. The oldest leaves in each step, so none reaches ``MAX_WAIT``."""
LOOKAHEAD_STEPS = 20
"""More may wait while each source's rows would be used up in this many steps, at its rate so far."""

_LEAST_DRAW = 4
_MOST_WAITING = 512
_DOUBT_STEPS = 8
"""Steps in which a source is taken to have given nothing, so that its first few do not set its rate."""
_NOTHING = Pack(None, (), 0)


def tight(pool: Pool, budget: Budget, mandatory: Sequence[str], shapes: Sequence[Shape]) -> Pack:
    """Packs, and draws further samples for as long as they may give a fuller row."""
    if budget.images is not None and pool.ends_within(MAX_WAIT):
        while pool.draw():
            pass
    present = {row.item.id.source for row in pool.waiting}
    for name in mandatory:
        if name not in present:
            pool.draw(name)
    while True:
        chosen = pack(pool.waiting, budget, mandatory, shapes, pool.step)
        if chosen is None and mandatory and len(pool.waiting) < _MOST_WAITING:
            for name in [*mandatory] * _LEAST_DRAW:
                pool.draw(name)
            continue
        chosen = chosen or pack(pool.waiting, budget, (), shapes, pool.step) or _NOTHING
        if not _looks_further(pool, budget, chosen):
            break
        _draw_beside(pool, budget, chosen, chosen.shape or next(iter(shapes), None))
    if budget.images is None or budget.pixels is not None or pool.running() or not pool.waiting:
        return chosen
    # With two limits and no row to come, the fullest row now can cost one more row later.
    bags = fewest_bags(*_costs(pool), budget.tokens, budget.images)
    return Pack.of([pool.waiting[index] for index in next(bag for bag in bags if 0 in bag)])


def single(pool: Pool, budget: Budget, source: str | None) -> Pack:
    """The oldest sample, of that source if one is named, that the step has pixels left for."""
    while True:
        for row in pool.waiting:
            if source in (None, row.item.id.source) and budget.cost(row, None) <= budget.tokens:
                return Pack.of([row])
        if sum(source in (None, row.item.id.source) for row in pool.waiting) >= LOOKAHEAD_ROWS:
            return _NOTHING
        if not pool.draw(source):
            return _NOTHING


def balanced(pool: Pool, budget: Budget, window: int, spare_bags: int, random: Random) -> Pack:
    """The next bag of a window of ``window`` rows' worth of tokens. Nothing carries over to the next."""
    if not pool.bags:
        tokens = sum(row.tokens for row in pool.waiting)
        while tokens < window * budget.tokens and (row := pool.draw()):
            tokens += row.tokens
        bags = balanced_bags(*_costs(pool), budget.tokens, budget.images, spare_bags)
        random.shuffle(bags)
        pool.waiting, pool.bags = [pool.waiting[index] for bag in bags for index in bag], list(map(len, bags))
    return Pack.of(pool.waiting[: pool.bags.pop(0)]) if pool.bags else _NOTHING


def _costs(pool: Pool) -> tuple[list[int], list[int]]:
    return [row.tokens for row in pool.waiting], [row.images for row in pool.waiting]


def _looks_further(pool: Pool, budget: Budget, chosen: Pack) -> bool:
    running = pool.running()
    if budget.is_full(chosen.tokens) or not running:
        return False
    taken = set(chosen.rows)
    left = [row for row in pool.waiting if row not in taken]
    if len(left) >= EXACT_ROWS and not any(row.has_views for row in left):
        return False  # The search would not reach further rows.
    counts = Counter(row.item.id.source for row in left)
    if all(stream.source.unframed and counts[stream.name] for stream in running):
        return False  # One scene costs what another does.
    if sum(pool.step - row.since <= MAX_WAIT for row in left) < LOOKAHEAD_ROWS:
        return True
    if len(left) >= _MOST_WAITING or pool.step - left[0].since >= MAX_WAIT // 2:
        return False
    return all(
        counts[name] * (pool.step + _DOUBT_STEPS) <= LOOKAHEAD_STEPS * (stream.admitted - counts[name])
        for name, stream in pool.streams.items()
    )


def _draw_beside(pool: Pool, budget: Budget, chosen: Pack, shape: Shape | None) -> None:
    """Enough to fill its gap, and to make up for its rows, so that a full pool is searched seldom."""
    tokens, rows = budget.tokens - chosen.tokens, max(_LEAST_DRAW, min(len(chosen.rows), LOOKAHEAD_ROWS // 4))
    while (tokens > 0 or rows > 0) and (row := pool.draw()):
        tokens, rows = tokens - budget.cost(row, row.shape or shape), rows - 1
