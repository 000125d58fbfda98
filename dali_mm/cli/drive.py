"""Reads batches from a loader with a progress bar, and times them."""

import time
from itertools import islice
from typing import TYPE_CHECKING, Any

from rich.markup import escape

from dali_mm.util.progress import progress_bar

if TYPE_CHECKING:
    from dali_mm.loader import Loader


def drive(loader: "Loader", steps: int | None, title: str) -> dict[str, Any]:
    """The loader's stats, with rates that leave out the first batch, which pays for starting up."""
    started = first_at = time.perf_counter()
    first = before = loader.stats()
    with progress_bar() as progress:
        task = progress.add_task(escape(title), total=steps)
        for index, _ in enumerate(islice(loader, steps)):
            if index == 0:
                first, first_at = loader.stats(), time.perf_counter()
            progress.advance(task)
        ended = time.perf_counter()
    stats = loader.stats()
    base, seconds = (
        (first, ended - first_at) if stats["batches"] > first["batches"] else (before, ended - started)
    )
    frames = sum(stats[key] - base[key] for key in ("views", "pictures"))
    return stats | {
        "first_batch_seconds": first_at - started,
        "frames_per_second": frames / seconds,
        "tokens_per_second": (stats["tokens"] - base["tokens"]) / seconds,
    }
