"""Chooses the rows that a source holds out from training.

Every row, or every scene, has a fixed pseudo-random rank, and the lowest ranks are held out. A scene's rank
depends on its name and a row's rank on its number, so adding data changes the choice only for ranks near the
cut-off.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.sources.subset import OnlyRows, RowNumbers, WithoutRows
from dali_mm.util.seeds import digest, hashed

_ROWS_AT_ONCE = 1 << 22


def apply_holdout(source: Source, holdout: float, is_held_out: bool, where: str) -> Source:
    """Returns the source's held-out rows if ``is_held_out``, and otherwise the rows left for training.

    ``holdout`` is a number of rows if it is an int, and a fraction of the rows if it is a float.
    """
    total = len(source)
    scenes = source.scene_names()
    count = holdout if isinstance(holdout, int) else max(1, round(holdout * total))
    if count >= total:
        raise RecipeError(f"{where}.holdout: {holdout} leaves none of the source's {total} rows for training")
    rows = _lowest_rows(total, count) if scenes is None else _rows_of_lowest_scenes(scenes, count)
    if len(rows) in (0, total):
        raise RecipeError(
            f"{where}.holdout: scenes are held out whole, and the source's {len(set(scenes or ()) - {''})} "
            f"scenes are too few to hold {count} rows out and train on the others"
        )
    return OnlyRows(source, rows) if is_held_out else WithoutRows(source, rows)


def _lowest_rows(total: int, count: int) -> RowNumbers:
    """Returns the numbers of the ``count`` rows with the lowest ranks, sorted."""
    lowest = np.empty(0, np.uint64)
    step = max(count, _ROWS_AT_ONCE)
    for start in range(0, total, step):
        rows = np.concatenate([lowest, np.arange(start, min(start + step, total), dtype=np.uint64)])
        lowest = rows[np.argpartition(hashed(rows, digest("holdout")), count - 1)[:count]]
    return np.sort(lowest).astype(np.int64)


def _rows_of_lowest_scenes(scenes: Sequence[str], count: int) -> RowNumbers:
    """Returns the rows of the lowest-ranked scenes, taking whole scenes until there are ``count`` or more.

    A row that is too damaged to name its scene stays in training, where it is reported.
    """
    row_counts = Counter(name for name in scenes if name)
    chosen = set()
    held_out_rows = 0
    for name in sorted(row_counts, key=lambda name: digest("holdout", name)):
        if held_out_rows >= count:
            break
        chosen.add(name)
        held_out_rows += row_counts[name]
    return np.array([row for row, name in enumerate(scenes) if name in chosen], np.int64)
