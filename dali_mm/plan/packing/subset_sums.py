"""Subset sums on the bits of long integers: which samples fill the room that is left."""

from collections.abc import Sequence
from itertools import accumulate

EXACT_ROWS = 128
"""The search covers this many rows. Older ones are simply taken, until those offer twice the room left."""


def fill(
    costs: Sequence[int], room: int, slack: int, images: Sequence[int] = (), image_room: int | None = None
) -> list[int]:
    """Indexes into ``costs``, which is oldest first. ``image_room`` is a second limit, on ``images``."""
    taken = _fill_tokens(costs, room, slack)
    if image_room is None or sum(images) <= image_room:
        return taken
    # Where images are the scarcer, a row that leaves some of them unused costs a row later.
    needs_images = sum(images) * room > sum(costs) * image_room
    if not needs_images and sum(images[index] for index in taken) <= image_room:
        return taken
    return _fill_both(costs, room, images, image_room, needs_images)


def _fill_tokens(costs: Sequence[int], room: int, slack: int) -> list[int]:
    """Of the subsets within ``slack`` of ``room``, or else nearest, the one with the first rows."""
    fitting = [index for index, cost in enumerate(costs) if cost <= room]
    before = [0, *accumulate(costs[index] for index in fitting)]
    taken, first = [], 0
    while first + EXACT_ROWS < len(fitting) and before[first + EXACT_ROWS] - before[first] < 2 * room:
        if costs[fitting[first]] <= room:
            taken.append(fitting[first])
            room -= costs[fitting[first]]
        first += 1
    searched = fitting[first : first + EXACT_ROWS]
    # Bit s of sums[k] is set when some subset of the last k rows costs s.
    within = (2 << room) - 1
    sums = list(accumulate(reversed(searched), lambda bits, i: (bits | bits << costs[i]) & within, initial=1))
    least = min(sums.pop().bit_length() - 1, room - slack)
    for index in searched:
        later, cost = sums.pop(), costs[index]
        if cost <= room and (later & (2 << room - cost) - 1).bit_length() - 1 >= least - cost:
            taken.append(index)
            room, least = room - cost, least - cost
    return taken


def _fill_both(
    costs: Sequence[int], room: int, images: Sequence[int], image_room: int, needs_images: bool
) -> list[int]:
    """The subset with the most of one and then of the other. A number of images is a band of bits."""
    fitting = [index for index, cost in enumerate(costs) if cost <= room and images[index] <= image_room]
    band, one_band = 2 * room + 1, (2 << room) - 1
    within = sum(one_band << count * band for count in range(image_room + 1))
    taken: list[int] = []
    shifts = {index: images[index] * band + costs[index] for index in fitting[:EXACT_ROWS]}
    sums = list(
        accumulate(reversed(shifts.values()), lambda bits, by: (bits | bits << by) & within, initial=1)
    )
    every = sums.pop()
    reached = [
        (count, (every >> count * band & one_band).bit_length() - 1) for count in range(image_room + 1)
    ]
    count, cost = max(
        (pair for pair in reached if pair[1] >= 0), key=lambda p: p if needs_images else p[::-1]
    )
    for index in shifts:
        later, rest = sums.pop(), (count - images[index], cost - costs[index])
        if min(rest) >= 0 and later >> rest[0] * band + rest[1] & 1:
            taken.append(index)
            count, cost = rest
    for index in fitting[EXACT_ROWS:]:  # Samples so small that the search did not reach them.
        grown = [*taken, index]
        if sum(costs[i] for i in grown) <= room and sum(images[i] for i in grown) <= image_room:
            taken = grown
    return taken
