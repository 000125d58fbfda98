"""Chooses the rows that a source keeps from training.

Every row, or every scene, has a fixed pseudo-random rank, and the lowest ranks are held out. A scene's rank
follows from its name and a row's from its number, so adding data changes the choice only at its edge.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dali_mm.core.sample import Source
from dali_mm.errors import RecipeError
from dali_mm.sources.subset import OnlyRows, RowNumbers, WithoutRows
from dali_mm.util.seeds import digest, hashed

_ROWS_AT_ONCE = 1 << 22


def side_of_holdout(source: Source, holdout: float, is_held_out: bool, where: str) -> Source:
    """The held-out rows of the source, or else the rows that remain for training."""
    total, scenes = len(source), source.scene_names()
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
    lowest, step = np.empty(0, np.uint64), max(count, _ROWS_AT_ONCE)
    for start in range(0, total, step):
        rows = np.concatenate([lowest, np.arange(start, min(start + step, total), dtype=np.uint64)])
        lowest = rows[np.argpartition(hashed(rows, digest("holdout")), count - 1)[:count]]
    return np.sort(lowest).astype(np.int64)


def _rows_of_lowest_scenes(scenes: Sequence[str], count: int) -> RowNumbers:
    """A row too damaged to name its scene stays in training, where it is reported."""
    rows_by_scene = Counter(name for name in scenes if name)
    chosen, held = set(), 0
    for name in sorted(rows_by_scene, key=lambda name: digest("holdout", name)):
        if held >= count:
            break
        chosen.add(name)
        held += rows_by_scene[name]
    return np.array([row for row, name in enumerate(scenes) if name in chosen], np.int64)
