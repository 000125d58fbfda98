"""The order of a source's rows, and a rank's share of it. Both are functions, so neither has a state."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import WINDOW_BLOCKS
from dali_mm.util.seeds import digest, hashed, permute, permute_run

_RUN = 1024


class Order:
    """For each pass over a source: a shuffle of its blocks, then of the rows within each window of blocks."""

    def __init__(self, blocks: Sequence[int], key: tuple[object, ...]) -> None:
        self._key = key
        self._recent: tuple[object, int, list[int]] = None, 0, []
        self._first_rows = [0, *accumulate(blocks)]
        self._shuffled = lru_cache(maxsize=2)(partial(_shuffle_blocks, np.array(blocks, np.int64), key))

    def row(self, pass_: int, place: int) -> int:
        blocks, starts = self._shuffled(pass_)
        window = (bisect_right(starts, place) - 1) // WINDOW_BLOCKS
        low, high = starts[window * WINDOW_BLOCKS], starts[min((window + 1) * WINDOW_BLOCKS, len(blocks))]
        place = low + self._permuted(place - low, high - low, (pass_, window))
        index = bisect_right(starts, place) - 1
        return self._first_rows[blocks[index]] + place - starts[index]

    def _permuted(self, place: int, length: int, window: tuple[int, int]) -> int:
        """Once places come in a row, many are worked out at a time. That changes no result."""
        last, first, known = self._recent
        if last == window and first <= place < first + len(known):
            return known[place - first]
        key = digest(*self._key, *window)
        if last == window and place == first + len(known) and length - place >= _RUN // 8:
            known = permute_run(place, min(place + _RUN, length), length, key)
        else:
            known = [permute(place, length, key)]
        self._recent = window, place, known
        return known[0]


def _shuffle_blocks(
    sizes: NDArray[np.int64], key: tuple[object, ...], pass_: int
) -> tuple[list[int], list[int]]:
    """Sorts by a hash, in NumPy: the more ranks there are, the sooner each needs the next pass."""
    blocks = np.argsort(hashed(np.arange(len(sizes), dtype=np.uint64), digest(*key, pass_)), kind="stable")
    return blocks.tolist(), [0, *np.cumsum(sizes[blocks]).tolist()]


def share_length(total: int, rank: int, world_size: int) -> int:
    """How many of ``total`` rows, dealt out in turn, a rank gets."""
    return (total - rank + world_size - 1) // world_size


def share_start(total: int, rank: int, world_size: int) -> int:
    """How many of them the ranks before it get."""
    each, extra = divmod(total, world_size)
    return rank * each + min(rank, extra)


def share_index(position: int, rows: int, rank: int, world_size: int) -> int:
    """The place, in all passes laid end to end, of the row that a rank draws at ``position``.

    A rank gets as many rows of each pass as dealing all passes out in turn would give it, so remainders
    even out and no rank is empty. It gets them in one run, so that it reads only its own blocks.
    """
    pass_, dealt = divmod(position * world_size + rank, rows)
    nth, seat = divmod(dealt, world_size)
    return pass_ * rows + share_start(rows, seat, world_size) + nth
