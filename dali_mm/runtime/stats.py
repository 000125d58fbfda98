"""Collects the statistics that ``stats()`` returns. They cover delivered batches, not prefetched ones."""

import logging
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from dali_mm.core.notice import Notice
from dali_mm.core.sample import Skip
from dali_mm.errors import printable
from dali_mm.plan.mixture import has_schedule, source_weights
from dali_mm.plan.tally import Tally
from dali_mm.runtime.notices import Notices
from dali_mm.runtime.schedule import Schedule
from dali_mm.util.stage_times import StageTimes

MAX_LISTED = 1000
"""At most this many skips are logged and listed under ``problems``. Further ones are only counted."""
_MAX_LISTED_HARMLESS = 50
"""At most this many skips are listed for each reason that is not damage, to leave room for damage."""
_NO_LABELS = Notice(
    "sample without labels",
    "The sample has no labels, so it adds nothing to the language loss, and a batch of such samples has a "
    "loss of NaN.",
)

_log = logging.getLogger("dali_mm")


class Stats:
    """Counts the batches, samples, tokens and skips of a run, and logs the skips."""

    def __init__(self, schedule: Schedule, *, logs_notices: bool = True) -> None:
        self._schedule = schedule
        self.wait_seconds, self.times = 0.0, StageTimes()
        self._capacity = schedule.format.capacity
        self._totals: Counter[str] = Counter()
        self._by_source: dict[str, Counter[str]] = defaultdict(Counter)
        self._asked = np.zeros(len(schedule.sources))
        """Under a schedule of weights, the amount that each source should have been given."""
        self._skipped: Counter[str] = Counter()
        self._listed: dict[Skip, None] = {}
        self._scenes_counted: set[tuple[str, int]] = set()
        self._notices = Notices(logs=logs_notices)
        self._notices.add(None, None, schedule.format.notices)
        for name, source in schedule.sources.items():
            self._notices.add(name, None, source.notices)

    def record(self, step: Tally) -> None:
        """Adds a delivered step to the counts, and logs its skips and notices."""
        # A scene reports the same unusable frames in every epoch, but they are counted only once.
        listing_skips = dict.fromkeys(skip for skip in step.skips if skip.scope == "listing")
        for skip in [*listing_skips, *(skip for skip in step.skips if skip not in listing_skips)]:
            if skip not in listing_skips or (skip.source, skip.row) not in self._scenes_counted:
                self._count(skip)
        self._scenes_counted.update((skip.source, skip.row) for skip in listing_skips)
        totals, recipe = self._totals, self._schedule.recipe
        samples = sum([counts.samples for counts in step.sources.values()])
        for name, counts in step.sources.items():
            self._by_source[name].update(
                batches=1, samples=counts.samples, tokens=counts.tokens, amount=counts.amount
            )
            totals["tokens"] += counts.tokens
        totals.update(samples=samples, shrunk=step.shrunk, pictures=step.pictures, views=step.views)
        has_labels = self._capacity.unit == "tokens" and not self._schedule.format.takes_prompts
        for id_, notices, lacks_labels in step.remarks:
            self._notices.add(id_.source, id_.row, notices)
            if has_labels and lacks_labels:
                self._notices.add(id_.source, id_.row, [_NO_LABELS])
        if has_schedule(recipe):
            weights = source_weights(recipe, self._schedule.sources, step.number)
            self._asked += np.array(weights) * (self._amount() - self._asked.sum()) / sum(weights)
        if step.gives_batch:
            totals["batches"] += 1
            totals["fillers"] += not samples
            if self._capacity.is_packed:
                totals["room"] += self._capacity.max_tokens * self._capacity.sequences
            else:  # Without packing, each sample is measured against the longest sample of its batch.
                totals["room"] += step.longest * samples

    def summary(self) -> dict[str, Any]:
        """Returns the statistics so far, in total and for each source, as plain data."""
        totals, sources = self._totals, self._schedule.sources
        weights = (
            self._asked.tolist() if self._asked.any() else source_weights(self._schedule.recipe, sources, 0)
        )
        total_weight, amount = sum(weights), max(1, self._amount())
        return {
            **{
                key: totals[key]
                for key in ("batches", "fillers", "samples", "shrunk", "tokens", "views", "pictures")
            },
            "fill": totals["tokens"] / max(1, totals["room"]),
            "pixel_path": self._schedule.format.pixel_path,
            "wait_seconds": self.wait_seconds,
            **self.times.summary(),
            "skipped": dict(self._skipped),
            "problems": [printable(skip) for skip in self._listed],
            "notices": self._notices.summary(),
            "sources": {
                name: {
                    **{key: self._by_source[name][key] for key in ("batches", "samples", "tokens")},
                    "share": self._by_source[name]["amount"] / amount,
                    "target_share": weight / total_weight,
                }
                for name, weight in zip(sources, weights, strict=True)
            },
        }

    def _amount(self) -> int:
        return sum(counts["amount"] for counts in self._by_source.values())

    def _count(self, skip: Skip) -> None:
        """Counts a skip. Also lists and logs it, unless it is a repeat or too many are already listed."""
        self._skipped[skip.reason.value] += 1
        is_common = not skip.reason.is_damage and self._skipped[skip.reason.value] > _MAX_LISTED_HARMLESS
        if is_common or skip in self._listed or len(self._listed) == MAX_LISTED:
            return
        self._listed[skip] = None
        # Harmless skips are common in healthy datasets, so only the first of each reason is a warning.
        deserves_warning = skip.reason.is_damage or self._skipped[skip.reason.value] == 1
        level = logging.WARNING if deserves_warning else logging.INFO
        _log.log(
            level,
            "skipped a %s (%s): %s",
            "sample" if skip.scope == "sample" else "part of a sample",
            skip.reason,
            skip,
        )
        if len(self._listed) == MAX_LISTED:
            _log.warning("%d skips have been logged; further skips are only counted", MAX_LISTED)
