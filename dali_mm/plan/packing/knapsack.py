"""Puts all of a set of samples into bags, under a limit on tokens and one on images. Bags hold indexes."""

import math
from collections.abc import Iterable, Iterator, Sequence

from dali_mm.plan.packing.subset_sums import fill

Bags = list[list[int]]

SPARE_BAGS = 5
"""nanoVLM's."""
_SEARCH_LIMIT = 400_000
"""On samples times bags squared, which is what trying every number of bags costs."""


def balanced_bags(
    lengths: Sequence[int], images: Sequence[int], limit: int, image_limit: int | None, spare: int
) -> Bags:
    """nanoVLM's rule: longest first, each into the lightest bag with room, of ``spare`` more than needed."""
    count = max(0, math.ceil(sum(lengths) / limit) + spare)
    bags: Bags = [[] for _ in range(count)]
    loads, pictures = [0] * count, [0] * count
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        most_load = limit - lengths[index]
        most_pictures = math.inf if image_limit is None else image_limit - images[index]
        fitting = (
            bag for bag, load in enumerate(loads) if load <= most_load and pictures[bag] <= most_pictures
        )
        bag = min(fitting, key=loads.__getitem__, default=len(bags))
        if bag == len(bags):
            bags, loads, pictures = [*bags, []], [*loads, 0], [*pictures, 0]
        bags[bag].append(index)
        loads[bag] += lengths[index]
        pictures[bag] += images[index]
    return [bag for bag in bags if bag]


def fewest_bags(lengths: Sequence[int], images: Sequence[int], limit: int, image_limit: int) -> Bags:
    """The best of filling bag after bag, in the given order or longest first, and of balanced packings.

    Asked again without one of its bags, it needs no more than the rest: each rule gives that rest again.
    """
    by_tokens = math.ceil(sum(lengths) / limit)
    least = max(by_tokens, math.ceil(sum(images) / max(1, image_limit)))

    def candidates() -> Iterator[Bags]:
        for order in (range(len(lengths)), sorted(range(len(lengths)), key=lambda index: -lengths[index])):
            yield (bags := _filled_in_turn(order, lengths, images, limit, image_limit))
        is_small = len(lengths) * len(bags) ** 2 <= _SEARCH_LIMIT
        for spare in reversed(range(-by_tokens, len(bags) - by_tokens)) if is_small else (0, SPARE_BAGS):
            yield balanced_bags(lengths, images, limit, image_limit, spare)

    best = None
    for bags in candidates():
        best = min(best or bags, bags, key=len)
        if len(best) <= least:
            break
    return best or []


def _filled_in_turn(
    order: Iterable[int], lengths: Sequence[int], images: Sequence[int], limit: int, image_limit: int
) -> Bags:
    left, bags = list(order), []
    while left:
        first, *rest = left
        costs, counts = [lengths[index] for index in rest], [images[index] for index in rest]
        chosen = fill(costs, limit - lengths[first], 0, counts, image_limit - images[first])
        bags.append([first, *(rest[index] for index in chosen)])
        left = [index for index in rest if index not in bags[-1]]
    return bags
