"""Chooses samples of similar length for a batch that is padded instead of packed."""

from collections.abc import Sequence

from dali_mm.core.format import Capacity
from dali_mm.plan.packing.choice import WaitingSample
from dali_mm.plan.packing.pool import Pool

_BATCHES_WAITING = 16
"""The pool holds about this many batches of samples. More would save padding, but delay samples longer."""
_MAX_WAITING = 512
"""The pool holds at most this many samples, unless one batch needs more. That keeps saved states small."""


def similar_lengths(pool: Pool, capacity: Capacity, mandatory: Sequence[str]) -> list[WaitingSample]:
    """Returns the samples of the next batch: the oldest one that waits, and those closest to it in length.

    A sample of each mandatory source comes before the others. If those do not fit beside the oldest sample,
    the next oldest is tried. The choice depends only on the waiting samples, so a saved position restores it.
    """
    _fill(pool, capacity, mandatory)
    for required in (mandatory, ()):
        for anchor in pool.waiting:
            if batch := _batch_around(anchor, pool.waiting, capacity, required):
                return batch
    return []


def _fill(pool: Pool, capacity: Capacity, mandatory: Sequence[str]) -> None:
    """Draws until the pool is full and has a sample of each mandatory source."""
    max_samples = min(_BATCHES_WAITING * capacity.sequences, max(_MAX_WAITING, 2 * capacity.sequences))
    max_tokens = _BATCHES_WAITING * (capacity.max_padded_tokens or capacity.max_tokens * capacity.sequences)
    while len(pool.waiting) < max_samples and pool.waiting_tokens() < max_tokens and pool.draw():
        pass
    waiting_sources = {sample.item.id.source for sample in pool.waiting}
    for name in mandatory:
        if name not in waiting_sources:
            pool.draw(name)


def _batch_around(
    anchor: WaitingSample, waiting: Sequence[WaitingSample], capacity: Capacity, mandatory: Sequence[str]
) -> list[WaitingSample]:
    """Returns a batch that holds ``anchor``, or nothing if a mandatory source does not fit beside it."""
    nearest = sorted(waiting, key=lambda sample: abs(sample.tokens - anchor.tokens))
    batch = [anchor]
    for name in mandatory:
        if name != anchor.item.id.source:
            candidates = (sample for sample in nearest if sample.item.id.source == name)
            fitting = next((sample for sample in candidates if _fits([*batch, sample], capacity)), None)
            if fitting is None:
                return []
            batch.append(fitting)
    required = set(batch)
    for sample in nearest:
        if sample in required:
            continue
        if not _fits([*batch, sample], capacity):
            break  # A sample that is further off in length might fit, but it would add more padding.
        batch.append(sample)
    return batch


def _fits(batch: Sequence[WaitingSample], capacity: Capacity) -> bool:
    if len(batch) > capacity.sequences:
        return False
    if capacity.max_pixels and sum([sample.pixels for sample in batch]) > capacity.max_pixels:
        return False
    lengths = [sample.tokens for sample in batch]
    blanks = capacity.blank_tokens[any(sample.images for sample in batch)]  # They follow the shortest sample.
    padded_length = max(max(lengths) + capacity.reserved, min(lengths) + blanks)
    padded_length += -padded_length % capacity.multiple
    return capacity.max_padded_tokens is None or len(batch) * padded_length <= capacity.max_padded_tokens
