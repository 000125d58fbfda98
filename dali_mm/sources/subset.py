"""A part of a source, for a trial run or a validation set."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from dali_mm.core.sample import Sample, Source
from dali_mm.core.seeds import digest, permute


class Subset:
    """Has ``count`` places, each of which stands for a row. Rows keep their numbers in the whole."""

    def __init__(self, whole: Source, count: int, is_random: bool) -> None:
        self._whole, self._count, self._is_random = whole, count, is_random
        self.fingerprint, self.unframed = f"{whole.fingerprint} of {len(whole)}", whole.unframed
        self.blocks: Sequence[int] = [count]
        if not is_random:
            first = whole.blocks[: bisect_left(list(accumulate(whole.blocks)), count)]
            self.blocks = [*first, count - sum(first)]

    def __len__(self) -> int:
        return self._count

    def row_at(self, place: int) -> int:
        """A random subset does not follow the recipe's seed, so that runs with other seeds share it."""
        return permute(place, len(self._whole), digest("subset")) if self._is_random else place

    def sample(self, row: int) -> Sample:
        return self._whole.sample(row)
