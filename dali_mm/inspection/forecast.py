"""Forecasts a run by planning its first steps, without decoding any media."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

from dali_mm.core.format import Format
from dali_mm.core.pixels import GEOMETRY_CHANNELS, Pixels, pixel_type, shape_of_views
from dali_mm.core.render import VIEWS, Render
from dali_mm.core.step import FramedStep, Shape
from dali_mm.formats.common.views import blank_views
from dali_mm.inspection.imbalance import forecast_imbalance
from dali_mm.inspection.opening import opened
from dali_mm.plan.tally import tally_of
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sections import OutputOptions
from dali_mm.runtime.schedule import Schedule
from dali_mm.runtime.stats import Stats
from dali_mm.util.progress import progress_bar

_BINS = 10
_MEASURED_STEPS = 200
_META_DEVICE = torch.device("meta")


def forecast(recipe: Recipe, steps: int | None, world_size: int = 1) -> dict[str, Any]:
    """Plans ``steps`` steps for the first rank, and returns the report that ``dali-mm stats`` prints.

    If ``steps`` is None, the run must be finite, and it is planned to its end.
    """
    schedule = opened(recipe, world_size=world_size)
    stats = Stats(schedule, logs_notices=False)
    planned = schedule.planner.steps(schedule.start)
    lengths: dict[str, Counter[int]] = defaultdict(Counter)
    drawn: Counter[str] = Counter()
    batch_bytes: list[int] = []
    with progress_bar() as progress:
        for planned_step in progress.track(islice(planned, steps), steps, description="Planning"):
            step = schedule.framer.frame(planned_step, {})
            stats.record(tally_of(step, recipe.weigh_by))
            drawn.update(skip.source for skip in step.skips if skip.scope == "sample")
            for item in step.items:
                lengths[item.id.source][item.tokens] += 1
                drawn[item.id.source] += 1
            if step.items and len(batch_bytes) < _MEASURED_STEPS:
                pixels = _blank_pixels(step, schedule.format.recipe.outputs, schedule.format)
                batch_bytes.append(
                    _tensor_bytes(schedule.format.collate(step.sequences, pixels, _META_DEVICE))
                )
    totals = stats.summary()
    is_whole_run = next(planned, None) is None
    rows = {name: len(source) for name, source in schedule.sources.items()}
    sources = {
        name: {
            "rows": rows[name],
            **source_stats,
            "token_share": source_stats["tokens"] / max(1, totals["tokens"]),
            "steps_per_pass": _steps_for(rows[name] / world_size, drawn[name], totals["batches"]),
            "lengths": _histogram(lengths[name]),
        }
        for name, source_stats in totals["sources"].items()
    }
    per_epoch = _steps_for(_rows_per_epoch(schedule) / world_size, drawn.total(), totals["batches"])
    shared_keys = ("batches", "samples", "tokens", "fill", "skipped", "problems", "notices")
    return {key: totals[key] for key in shared_keys} | {
        "unit": schedule.format.capacity.unit,
        "is_whole_run": is_whole_run,
        "weigh_by": recipe.weigh_by,
        "imbalance": forecast_imbalance(schedule, steps or _MEASURED_STEPS),
        "steps_per_epoch": totals["batches"] / recipe.epochs if is_whole_run and recipe.epochs else per_epoch,
        "batch_bytes": {
            "mean": round(sum(batch_bytes) / max(1, len(batch_bytes))),
            "max": max(batch_bytes, default=0),
        },
        "sources": sources,
    }


def _rows_per_epoch(schedule: Schedule) -> int:
    pairs = zip(schedule.sources.values(), schedule.recipe.sources, strict=True)
    return sum(len(source) * options.repeat for source, options in pairs)


def _steps_for(rows: float, drawn: int, batches: int) -> float | None:
    """Estimates the steps that ``rows`` rows take, given that ``batches`` steps took ``drawn`` rows."""
    return rows * batches / drawn if drawn else None


def _histogram(counts: Counter[int]) -> dict[str, Any] | None:
    """Returns percentiles and bins of the sample lengths, or None if there are no samples.

    Each bin is a list of its smallest length, its largest length and its number of samples.
    """
    if not counts:
        return None
    lengths = np.array(sorted(counts))
    cumulative = np.cumsum([counts[length] for length in lengths.tolist()])
    median, p95 = lengths[np.searchsorted(cumulative, np.array([0.5, 0.95]) * cumulative[-1])].tolist()
    edges = np.unique(np.linspace(lengths[0], lengths[-1] + 1, _BINS + 1).astype(int)).tolist()
    bins = [
        [low, end - 1, sum(count for length, count in counts.items() if low <= length < end)]
        for low, end in pairwise(edges)
    ]
    return {"min": int(lengths[0]), "median": median, "p95": p95, "max": int(lengths[-1]), "bins": bins}


def _blank_pixels(step: FramedStep, outputs: OutputOptions, format_: Format) -> Pixels:
    """Returns tensors with the shapes and dtypes of the step's pixels, on PyTorch's meta device."""
    renders_by_output: dict[str, list[Render]] = defaultdict(list)
    for render in step.renders:
        renders_by_output[render.output].append(render)
    pixels: dict[str, torch.Tensor] = {}
    for name, renders in renders_by_output.items():
        if name == VIEWS:
            posed = [render.size for render in renders if render.geometry]
            shape = Shape(len(renders), renders[0].size)
            pixels |= blank_views(shape, outputs, _META_DEVICE, format_.view_rasters)
            pixels[VIEWS] = pixels[VIEWS].new_empty(shape_of_views([render.size for render in renders], (3,)))
            for key in outputs.geometry:
                pixels[key] = pixels[key].new_empty(shape_of_views(posed, (), GEOMETRY_CHANNELS[key]))
        else:
            pixels[name] = _blank_patches(renders).to(pixel_type(outputs))
    return pixels


def _blank_patches(renders: Sequence[Render]) -> torch.Tensor:
    patches = renders[0].patches
    assert patches is not None
    pixels = sum(
        render.size.width * render.size.height for render in renders[:: renders[0].renders_per_patch]
    )
    return torch.empty(pixels // patches.side**2, patches.values_per_patch, device=_META_DEVICE)


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, Mapping):
        value = {**value, "views": value.views} if hasattr(value, "views") else value
        return sum(map(_tensor_bytes, value.values()))
    if isinstance(value, list):
        return sum(map(_tensor_bytes, value))
    return 0
