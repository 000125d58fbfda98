"""Sources that give only some rows of another source."""

from bisect import bisect_left
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Sample, Source
from dali_mm.errors import DataError
from dali_mm.util.seeds import digest, permute

RowNumbers = NDArray[np.int64]


class _Part(Source):
    """Rows keep the numbers that they have in the whole source."""

    def __init__(self, whole: Source) -> None:
        self._whole = whole
        self.strays, self.is_indexed, self.unframed = whole.strays, whole.is_indexed, whole.unframed
        self.reads_whole_blocks, self.has_transform = whole.reads_whole_blocks, whole.has_transform

    def sample(self, row: int) -> Sample:
        return self._whole.sample(row)

    def _rows_in_each_block(self, rows: RowNumbers) -> RowNumbers:
        return np.diff(np.searchsorted(rows, np.cumsum([0, *self._whole.blocks])))

    def _fingerprint_with(self, relation: str, rows: RowNumbers) -> str:
        """A source without a fingerprint cannot be recognised, and neither can a part of it."""
        if not self._whole.fingerprint:
            return ""
        return f"{self._whole.fingerprint} {relation} {digest(rows.tobytes()):016x}"


class Limited(_Part):
    """The first ``count`` rows, or a random choice of that many."""

    def __init__(self, whole: Source, count: int, is_random: bool) -> None:
        super().__init__(whole)
        self._rows, self._is_random = len(whole), is_random
        self.fingerprint = f"{whole.fingerprint} of {len(whole)}"
        self.blocks = [count]
        if not is_random:
            first = whole.blocks[: bisect_left(list(accumulate(whole.blocks)), count)]
            self.blocks = [*first, count - sum(first)]

    def row_at(self, place: int) -> int:
        """A random subset does not follow the recipe's seed, so that runs with other seeds share it."""
        return self._whole.row_at(permute(place, self._rows, digest("subset")) if self._is_random else place)


class OnlyRows(_Part):
    """The given rows, which must be sorted."""

    def __init__(self, whole: Source, rows: RowNumbers) -> None:
        super().__init__(whole)
        self._rows = rows
        self.blocks = [count for count in self._rows_in_each_block(rows).tolist() if count]
        self.fingerprint = self._fingerprint_with("only", rows)

    def row_at(self, place: int) -> int:
        return int(self._rows[place])


class WithoutRows(_Part):
    """All but the given rows, which must be sorted."""

    def __init__(self, whole: Source, rows: RowNumbers) -> None:
        super().__init__(whole)
        self._kept_before_each = rows - np.arange(len(rows))
        kept = np.array(whole.blocks) - self._rows_in_each_block(rows)
        self.blocks = [count for count in kept.tolist() if count]
        self.fingerprint = self._fingerprint_with("without", rows)

    def row_at(self, place: int) -> int:
        return place + int(self._kept_before_each.searchsorted(place, side="right"))


class Renumbered(OnlyRows):
    """The given rows, numbered from 0 as if the source held no others. They are prepared so too."""

    def row_at(self, place: int) -> int:
        return place

    def sample(self, row: int) -> Sample:
        original = int(self._rows[row])
        try:
            return self._whole.sample(original)
        except DataError as error:
            message = f"{error} (row {original} before scenes were chosen)"
            raise DataError(message, error.reason) from error.__cause__

    def scene_names(self) -> list[str] | None:
        names = self._whole.scene_names()
        return None if names is None else [names[row] for row in self._rows.tolist()]
