"""Sources that give only some rows of another source."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Sample, Source
from dali_mm.errors import DataError
from dali_mm.util.seeds import digest, permute

RowNumbers = NDArray[np.int64]
"""An array of row numbers."""


class _Part(Source):
    """A subset of a source, in which rows keep the numbers that they have in the whole source."""

    def __init__(self, whole: Source) -> None:
        self._whole, self.notices = whole, whole.notices
        self.is_indexed, self.holds_scenes = whole.is_indexed, whole.holds_scenes
        self.reads_whole_blocks, self.has_transform = whole.reads_whole_blocks, whole.has_transform
        self.contents = whole.contents

    @property
    def can_be_cached(self) -> bool:
        """Whether the whole source can be cached. A limit has a fingerprint even if the rows have none."""
        return self._whole.can_be_cached

    def sample(self, row: int) -> Sample:
        """Returns the sample of a row, given the row's number in the whole source."""
        return self._whole.sample(row)

    def _rows_in_each_block(self, rows: RowNumbers) -> RowNumbers:
        return np.diff(np.searchsorted(rows, np.cumsum([0, *self._whole.blocks])))

    def _fingerprint_with(self, relation: str, rows: RowNumbers) -> str:
        """Returns the subset's fingerprint, which is empty if the whole source has no fingerprint."""
        if not self._whole.fingerprint:
            return ""
        return f"{self._whole.fingerprint} {relation} {digest(rows.tobytes()):016x}"


class Limited(_Part):
    """The first ``count`` rows of a source, or a random choice of that many."""

    def __init__(self, whole: Source, count: int, is_random: bool) -> None:
        super().__init__(whole)
        self._total_rows = len(whole)
        self._is_random = is_random
        self.fingerprint = f"{whole.fingerprint} of {len(whole)}"
        self.blocks = [count]
        if not is_random:
            full_blocks = whole.blocks[: bisect_left(list(accumulate(whole.blocks)), count)]
            self.blocks = [*full_blocks, count - sum(full_blocks)]

    def row_at(self, index: int) -> int:
        """Returns the number of the subset's row at ``index``.

        A random subset does not depend on the recipe's seed, so that runs with different seeds share it.
        """
        if self._is_random:
            index = permute(index, self._total_rows, digest("subset"))
        return self._whole.row_at(index)


class OnlyRows(_Part):
    """The subset of a source that holds only the given rows, which must be sorted."""

    def __init__(self, whole: Source, rows: RowNumbers) -> None:
        super().__init__(whole)
        self._rows = rows
        self.blocks = [count for count in self._rows_in_each_block(rows).tolist() if count]
        self.fingerprint = self._fingerprint_with("only", rows)

    def row_at(self, index: int) -> int:
        """Returns the number, in the whole source, of the subset's row at ``index``."""
        return int(self._rows[index])


class WithoutRows(_Part):
    """The subset of a source that holds all but the given rows, which must be sorted."""

    def __init__(self, whole: Source, rows: RowNumbers) -> None:
        super().__init__(whole)
        self._rows = rows
        self._kept_before_each = rows - np.arange(len(rows))
        kept = np.array(whole.blocks) - self._rows_in_each_block(rows)
        self.blocks = [count for count in kept.tolist() if count]
        self.fingerprint = self._fingerprint_with("without", rows)

    def row_at(self, index: int) -> int:
        """Returns the number, in the whole source, of the subset's row at ``index``."""
        return index + int(self._kept_before_each.searchsorted(index, side="right"))

    def earlier_fingerprints(self, rows: int) -> Iterator[str]:
        """Yields those of the whole source's beginnings that have so many rows beside those left out."""
        if rows <= len(self):
            for count in range(self.row_at(rows - 1) + 1, self.row_at(rows) + 1):
                left_out = digest(self._rows[: count - rows].tobytes())
                for fingerprint in self._whole.earlier_fingerprints(count):
                    yield f"{fingerprint} without {left_out:016x}"


class Renumbered(OnlyRows):
    """The given rows of a source, numbered from 0 as if the source held no others.

    Prepared shards store the rows under these new numbers too.
    """

    def __init__(self, whole: Source, rows: RowNumbers) -> None:
        super().__init__(whole, rows)
        self.has_shared_keys = whole.has_shared_keys

    def shared_keys(self, row: int) -> Sequence[str]:
        """Returns the keys of a renumbered row."""
        return self._whole.shared_keys(int(self._rows[row]))

    def row_at(self, index: int) -> int:
        """Returns ``index``, because the rows are numbered from 0."""
        return index

    def sample(self, row: int) -> Sample:
        """Returns the sample of a renumbered row. An error also gives the row's original number."""
        original = int(self._rows[row])
        try:
            return self._whole.sample(original)
        except DataError as error:
            message = f"{error} (row {original} before scenes were chosen)"
            raise DataError(message, error.reason) from error.__cause__

    def scene_names(self) -> list[str] | None:
        """Returns the scene of each of the given rows, or None if the source has no scenes."""
        names = self._whole.scene_names()
        return None if names is None else [names[row] for row in self._rows.tolist()]
