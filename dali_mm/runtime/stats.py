"""The accounts behind ``stats()``. They cover the batches handed out, not those prefetched."""

import logging
from collections import Counter
from typing import Any

from dali_mm.core.sample import Skip
from dali_mm.core.step import FramedStep, Item
from dali_mm.plan.packing.pool import source_weights
from dali_mm.runtime.schedule import Schedule

MAX_NAMED = 1000
_NAMED_OF_HARMLESS = 50
"""For each reason, so that they leave room to name damage."""

_log = logging.getLogger("dali_mm")


class Stats:
    def __init__(self, schedule: Schedule) -> None:
        sources = schedule.sources
        self.wait_seconds = 0.0
        self._capacity = schedule.format.capacity
        self._weights = dict(zip(sources, source_weights(schedule.recipe, sources), strict=True))
        self._totals: Counter[str] = Counter()
        self._by_source: dict[str, Counter[str]] = {name: Counter() for name in sources}
        self._skipped: Counter[str] = Counter()
        self._named: dict[Skip, None] = {}
        self._warned_of_labels: set[str] = set()
        self._scenes_counted: set[tuple[str, int]] = set()

    def record(self, step: FramedStep) -> None:
        # A scene lists the same unusable frames in every epoch; they count once.
        listed = dict.fromkeys(skip for skip in step.skips if skip.scope == "listing")
        for skip in [*listed, *(skip for skip in step.skips if skip not in listed)]:
            if skip not in listed or (skip.source, skip.row) not in self._scenes_counted:
                self._count(skip)
        self._scenes_counted.update((skip.source, skip.row) for skip in listed)
        self._totals["batches"] += step.gives_batch
        self._totals["fillers"] += step.gives_batch and not step.items
        for name in {item.id.source for item in step.items}:
            self._by_source[name]["batches"] += 1
        lengths = [item.tokens for item in step.items]
        for item, length in zip(step.items, lengths, strict=True):
            own = self._by_source[item.id.source]
            own["samples"] += 1
            own["tokens"] += length
            if item.id.source not in self._warned_of_labels and self._lacks_labels(item):
                self._warned_of_labels.add(item.id.source)
                _log.warning(
                    "source %r, row %d: the sample has no labels, so it adds nothing to the language loss, "
                    "and a batch of such samples has a loss of NaN. This is said once for each source",
                    item.id.source,
                    item.id.row,
                )
        self._totals.update(
            samples=len(lengths), tokens=sum(lengths), shrunk=sum(i.is_shrunk for i in step.items)
        )
        renders = step.renders if step.items else ()
        self._totals.update("views" if render.geometry else "pictures" for render in renders)
        if step.gives_batch:  # Rows of one sample are measured against the longest of their batch.
            room = self._capacity.max_tokens * self._capacity.sequences
            self._totals["room"] += (
                room if self._capacity.is_packed else max(lengths, default=0) * len(lengths)
            )

    def summary(self) -> dict[str, Any]:
        totals, weight = self._totals, sum(self._weights.values())
        return {
            **{
                key: totals[key]
                for key in ("batches", "fillers", "samples", "shrunk", "tokens", "views", "pictures")
            },
            "fill": totals["tokens"] / max(1, totals["room"]),
            "wait_seconds": self.wait_seconds,
            "skipped": dict(self._skipped),
            "problems": [str(skip) for skip in self._named],
            "sources": {
                name: {
                    **{key: own[key] for key in ("batches", "samples", "tokens")},
                    "share": own["samples"] / max(1, totals["samples"]),
                    "target_share": self._weights[name] / weight,
                }
                for name, own in self._by_source.items()
            },
        }

    def _lacks_labels(self, item: Item) -> bool:
        if self._capacity.unit != "tokens" or not any(turn.loss for turn in item.sample.turns):
            return False
        return not any(segment.labels for segment in item.segments)

    def _count(self, skip: Skip) -> None:
        self._skipped[skip.reason.value] += 1
        is_common = not skip.reason.is_damage and self._skipped[skip.reason.value] > _NAMED_OF_HARMLESS
        if is_common or skip in self._named or len(self._named) == MAX_NAMED:
            return
        self._named[skip] = None
        # What healthy datasets are full of is worth one warning, not thousands.
        is_news = skip.reason.is_damage or self._skipped[skip.reason.value] == 1
        level = logging.WARNING if is_news else logging.INFO
        _log.log(
            level,
            "skipped a %s (%s): %s",
            "sample" if skip.scope == "sample" else "part of a sample",
            skip.reason,
            skip,
        )
        if len(self._named) == MAX_NAMED:
            _log.warning("%d skips have been named; further ones are only counted", MAX_NAMED)
