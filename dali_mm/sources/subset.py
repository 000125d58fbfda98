"""A part of a source, for a trial run or a validation set."""

from bisect import bisect_left
from itertools import accumulate

from dali_mm.core.sample import Sample, Source
from dali_mm.core.seeds import digest, permute


class Subset(Source):
    """Has ``count`` places, each of which stands for a row. Rows keep their numbers in the whole."""

    def __init__(self, whole: Source, count: int, is_random: bool) -> None:
        self._whole, self._rows, self._is_random = whole, len(whole), is_random
        self.strays, self.is_indexed = whole.strays, whole.is_indexed
        self.fingerprint, self.unframed = f"{whole.fingerprint} of {len(whole)}", whole.unframed
        self.blocks = [count]
        if not is_random:
            first = whole.blocks[: bisect_left(list(accumulate(whole.blocks)), count)]
            self.blocks = [*first, count - sum(first)]

    def row_at(self, place: int) -> int:
        """A random subset does not follow the recipe's seed, so that runs with other seeds share it."""
        return permute(place, self._rows, digest("subset")) if self._is_random else place

    def sample(self, row: int) -> Sample:
        return self._whole.sample(row)
