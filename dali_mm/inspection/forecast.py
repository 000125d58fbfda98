"""What a run will be like, from planning its first steps without decoding anything."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.render import VIEWS, Render
from dali_mm.core.step import FramedStep, Shape
from dali_mm.inspection.opening import opened
from dali_mm.packer.views import blank_views
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sections import OutputOptions
from dali_mm.runtime.schedule import Schedule
from dali_mm.runtime.stats import Stats
from dali_mm.util.progress import progress_bar

_BINS = 10
_WEIGHED_STEPS = 200
_WITHOUT_MEMORY = torch.device("meta")


def forecast(recipe: Recipe, steps: int | None, world_size: int = 1) -> dict[str, Any]:
    """For the first rank. Without ``steps``, of a finite run to its end."""
    schedule = opened(recipe, world_size=world_size)
    ledger, planned = Stats(schedule), schedule.planner.steps(schedule.start)
    lengths: dict[str, Counter[int]] = defaultdict(Counter)
    drawn: Counter[str] = Counter()
    sizes: list[int] = []
    with progress_bar() as progress:
        for planned_step in progress.track(islice(planned, steps), steps, description="Planning"):
            step = schedule.framer.frame(planned_step, {})
            ledger.record(step)
            drawn.update(skip.source for skip in step.skips if skip.scope == "sample")
            for item in step.items:
                lengths[item.id.source][item.tokens] += 1
                drawn[item.id.source] += 1
            if step.items and len(sizes) < _WEIGHED_STEPS:
                sizes.append(
                    _bytes(
                        schedule.format.collate(
                            step.sequences, _blank_pixels(step, recipe.outputs), _WITHOUT_MEMORY
                        )
                    )
                )
    totals, is_whole = ledger.summary(), next(planned, None) is None
    rows = {name: len(source) for name, source in schedule.sources.items()}
    sources = {
        name: {
            "rows": rows[name],
            **own,
            "token_share": own["tokens"] / max(1, totals["tokens"]),
            "steps_per_pass": _steps_for(rows[name] / world_size, drawn[name], totals["batches"]),
            "lengths": _histogram(lengths[name]),
        }
        for name, own in totals["sources"].items()
    }
    per_epoch = _steps_for(_rows_an_epoch(schedule) / world_size, drawn.total(), totals["batches"])
    return {key: totals[key] for key in ("batches", "samples", "tokens", "fill", "skipped", "problems")} | {
        "unit": schedule.format.capacity.unit,
        "is_whole_run": is_whole,
        "steps_per_epoch": totals["batches"] / recipe.epochs if is_whole and recipe.epochs else per_epoch,
        "batch_bytes": {"mean": round(sum(sizes) / max(1, len(sizes))), "max": max(sizes, default=0)},
        "sources": sources,
    }


def _rows_an_epoch(schedule: Schedule) -> int:
    pairs = zip(schedule.sources.values(), schedule.recipe.sources, strict=True)
    return sum(len(source) * options.repeat for source, options in pairs)


def _steps_for(rows: float, drawn: int, batches: int) -> float | None:
    return rows * batches / drawn if drawn else None


def _histogram(counts: Counter[int]) -> dict[str, Any] | None:
    """Each bin is its least length, its greatest, and its samples."""
    if not counts:
        return None
    lengths = np.array(sorted(counts))
    below = np.cumsum([counts[length] for length in lengths.tolist()])
    median, high = lengths[np.searchsorted(below, np.array([0.5, 0.95]) * below[-1])].tolist()
    edges = np.unique(np.linspace(lengths[0], lengths[-1] + 1, _BINS + 1).astype(int)).tolist()
    bins = [
        [low, end - 1, sum(n for k, n in counts.items() if low <= k < end)] for low, end in pairwise(edges)
    ]
    return {"min": int(lengths[0]), "median": median, "p95": high, "max": int(lengths[-1]), "bins": bins}


def _blank_pixels(step: FramedStep, outputs: OutputOptions) -> Pixels:
    renders_by_output: dict[str, list[Render]] = defaultdict(list)
    for render in step.renders:
        renders_by_output[render.output].append(render)
    pixels: dict[str, torch.Tensor] = {}
    for name, renders in renders_by_output.items():
        if name == VIEWS:
            pixels |= blank_views(Shape(len(renders), renders[0].view.turned_size), outputs, _WITHOUT_MEMORY)
        else:
            pixels[name] = _blank_patches(renders).to(pixel_type(outputs))
    return pixels


def _blank_patches(renders: Sequence[Render]) -> torch.Tensor:
    patches = renders[0].patches
    assert patches is not None
    pixels = sum(
        render.view.size.width * render.view.size.height for render in renders[:: renders[0].together]
    )
    return torch.empty(pixels // patches.side**2, patches.row_length, device=_WITHOUT_MEMORY)


def _bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    entries = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return sum(map(_bytes, entries))
