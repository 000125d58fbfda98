"""Finds the groups of rows that share a picture, a video or a place."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Source
from dali_mm.errors import DataError
from dali_mm.sources.selection.subset import RowNumbers
from dali_mm.storage.cache import cached_array
from dali_mm.util.progress import progress_bar
from dali_mm.util.seeds import digest
from dali_mm.util.threads import FETCHERS, Workers

_CACHED_FROM_ROWS = 2000
_ROWS_AT_ONCE = 64


def first_rows(source: Source, places: Sequence[str] | None, is_remote: bool, settings: object) -> RowNumbers:
    """Returns the first row of each row's group. ``settings`` are whatever else decides the rows' keys."""
    pairs = _pairs(source, is_remote, settings) if source.has_shared_keys else np.empty((0, 2), np.int64)
    if places is not None:
        of_places = [(row, _number(place)) for row, place in enumerate(places) if place]
        pairs = np.concatenate([pairs, np.array(of_places, np.int64).reshape(-1, 2)])
    rows, keys = pairs[np.argsort(pairs[:, 1])].T
    _, starts, key_indexes = np.unique(keys, return_index=True, return_inverse=True)
    first = np.arange(len(source))
    while (
        len(rows) and ((lowest := np.minimum.reduceat(first[rows], starts)[key_indexes]) < first[rows]).any()
    ):
        np.minimum.at(first, first[rows], lowest)
        while (first[first] != first).any():
            first = first[first]
    return first


def _pairs(source: Source, is_remote: bool, settings: object) -> NDArray[np.int64]:
    """Returns a row's number and a key's number, as [pairs, 2], for each key of each row."""

    def pairs_from(start: int) -> NDArray[np.int64]:
        pairs = []
        for row in range(start, min(start + _ROWS_AT_ONCE, len(source))):
            try:
                pairs += [(row, _number(key)) for key in source.shared_keys(row)]
            except DataError:
                continue  # Training reports the row.
        return np.array(pairs, np.int64).ravel()

    def pieces() -> Iterator[NDArray[np.int64]]:
        starts = range(0, len(source), _ROWS_AT_ONCE)
        threads = FETCHERS if is_remote and not (source.is_indexed or source.reads_whole_blocks) else 0
        with progress_bar(shown=is_large) as progress, Workers(threads, "fetcher") as workers:
            found = (workers.in_order if threads else map)(pairs_from, starts)
            yield from progress.track(found, len(starts), description="Finding rows that share a picture")

    is_large = len(source) >= _CACHED_FROM_ROWS
    if not (is_large and source.can_be_cached):
        return np.concatenate(list(pieces())).reshape(-1, 2)
    return cached_array(
        f"keys of {source.fingerprint}", (source.contents, settings), np.int64, pieces
    ).reshape(-1, 2)


def _number(key: str) -> int:
    return digest(key) >> 1
