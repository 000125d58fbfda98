"""Divides a whole set of samples among sequences, under a limit on tokens and a limit on images.

As in nanoVLM, the samples of one sequence are called a bag. A bag is a list of indexes of samples.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from dali_mm.plan.packing.subset_sums import fill

Bags = list[list[int]]

SPARE_BAGS = 5
"""The number of spare bags that nanoVLM's balanced packing starts with."""
_SEARCH_LIMIT = 400_000
"""Every number of bags is tried only if the cost of that, samples times bags squared, is at most this."""


def balanced_bags(
    lengths: Sequence[int], images: Sequence[int], max_tokens: int, max_images: int | None, spare: int
) -> Bags:
    """Returns the bags that nanoVLM's balanced packing gives.

    It starts with ``spare`` more bags than the tokens need. Each sample, longest first, goes into the bag
    with the fewest tokens that has room for it, or else into a new bag. Empty bags are dropped.
    """
    count = max(0, math.ceil(sum(lengths) / max_tokens) + spare)
    bags: Bags = [[] for _ in range(count)]
    bag_tokens, bag_images = [0] * count, [0] * count
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        max_tokens_before = max_tokens - lengths[index]
        max_images_before = math.inf if max_images is None else max_images - images[index]
        fitting = (
            bag
            for bag, tokens in enumerate(bag_tokens)
            if tokens <= max_tokens_before and bag_images[bag] <= max_images_before
        )
        bag = min(fitting, key=bag_tokens.__getitem__, default=len(bags))
        if bag == len(bags):
            bags.append([])
            bag_tokens.append(0)
            bag_images.append(0)
        bags[bag].append(index)
        bag_tokens[bag] += lengths[index]
        bag_images[bag] += images[index]
    return [bag for bag in bags if bag]


def fewest_bags(lengths: Sequence[int], images: Sequence[int], max_tokens: int, max_images: int) -> Bags:
    """Returns the packing with the fewest bags among several candidates.

    The candidates fill one bag after another, in the given order or longest first, or are balanced packings.

    If one bag's samples are removed and the rest are packed again, they need no more than the remaining bags,
    because each method gives those remaining bags again.
    """
    bags_for_tokens = math.ceil(sum(lengths) / max_tokens)
    lower_bound = max(bags_for_tokens, math.ceil(sum(images) / max(1, max_images)))

    def candidates() -> Iterator[Bags]:
        for order in (range(len(lengths)), sorted(range(len(lengths)), key=lambda index: -lengths[index])):
            bags = _filled_in_turn(order, lengths, images, max_tokens, max_images)
            yield bags
        is_small = len(lengths) * len(bags) ** 2 <= _SEARCH_LIMIT
        spares = (
            reversed(range(-bags_for_tokens, len(bags) - bags_for_tokens)) if is_small else (0, SPARE_BAGS)
        )
        for spare in spares:
            yield balanced_bags(lengths, images, max_tokens, max_images, spare)

    best = None
    for bags in candidates():
        best = min(best or bags, bags, key=len)
        if len(best) <= lower_bound:
            break
    return best or []


def _filled_in_turn(
    order: Iterable[int], lengths: Sequence[int], images: Sequence[int], max_tokens: int, max_images: int
) -> Bags:
    """Returns bags that each take the first remaining sample, and are then filled as well as possible."""
    remaining, bags = list(order), []
    while remaining:
        first, *rest = remaining
        costs, image_counts = [lengths[index] for index in rest], [images[index] for index in rest]
        chosen = fill(costs, max_tokens - lengths[first], 0, image_counts, max_images - images[first])
        bags.append([first, *(rest[index] for index in chosen)])
        remaining = [index for index in rest if index not in bags[-1]]
    return bags
