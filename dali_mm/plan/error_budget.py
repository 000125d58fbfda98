"""Decides when bad data stops a run."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from dali_mm.core.sample import Skip
from dali_mm.errors import DataError
from dali_mm.plan.tally import Tally
from dali_mm.recipe.resolved import ResolvedRecipe

MAX_DAMAGED_IN_SUCCESSION = 5000
MAX_SKIPPED_IN_SUCCESSION = 100_000
"""This limit is higher because a healthy dataset may have long runs of rows that a rule leaves out."""
ALWAYS_ALLOWED_ROWS = 3
"""So many lost rows or frames never stop a run, however small their source is."""

_MIN_OUTCOMES, _MAX_OUTCOMES = 100, 1000
"""Early in a run, the damaged share is measured against the source's row count, clamped to these bounds."""
_HALVED_AT = 10_000
"""A source's counts are halved when it has this many outcomes, so that old outcomes fade."""


@dataclass(slots=True)
class _Succession:
    """The samples that a source has lost since its last usable one."""

    rows: set[int] = field(default_factory=set)
    skipped: int = 0
    damaged: int = 0


class ErrorBudget:
    """Raises ``DataError`` when a source's bad data must stop the run. There are four rules.

    1. Under ``on_error: raise``, any damage stops it.
    2. A source that has no usable row, or loses too many samples in succession, stops it.
    3. A source stops it once the damaged share of its recent outcomes is above the recipe's ``error_budget``.
       An outcome is a sample, or a view of a scene. Old outcomes fade, so a disk that fails late is noticed.
    4. So does a source that has lost that share of all its samples, to damage and to limits together.

    The engine applies all four to each finished step. The planner applies the first two to each row that it
    draws, since it would otherwise never finish a step from a source without usable rows.
    """

    def __init__(
        self, recipe: ResolvedRecipe, rows_by_source: Mapping[str, int], world_size: int = 1
    ) -> None:
        self._recipe, self._rows_by_source, self._world_size = recipe, rows_by_source, world_size
        self._samples: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()
        self._first_faults: dict[str, set[object]] = defaultdict(set)
        self._successions: dict[str, _Succession] = {}
        self._outcomes: Counter[str] = Counter()
        self._damaged: Counter[str] = Counter()

    def add_skip(self, skip: Skip) -> None:
        """Applies the first rule: raises if the skip is due to damage and ``on_error`` is ``raise``."""
        if self._recipe.on_error == "raise" and skip.reason.is_damage:
            raise DataError(str(skip), skip.reason)

    def add_usable_sample(self, source: str) -> None:
        """Records that the source gave a usable sample, which ends its succession of lost samples."""
        self._successions.pop(source, None)

    def add_lost_sample(self, skip: Skip) -> None:
        """Applies the second rule: raises if the source has no usable row or loses too many samples."""
        if not skip.reason.is_loss and self._recipe.epochs is not None:
            return  # A finite run ends by itself.
        succession = self._successions.setdefault(skip.source, _Succession())
        succession.rows.add(skip.row)
        succession.skipped += 1
        if skip.reason.is_damage:
            succession.damaged += 1
        if len(succession.rows) == self._rows_by_source[skip.source]:
            raise DataError(
                f"no row of source {skip.source!r} is usable. The last problem: {skip}", skip.reason
            )
        if succession.damaged >= MAX_DAMAGED_IN_SUCCESSION or succession.skipped >= MAX_SKIPPED_IN_SUCCESSION:
            raise DataError(
                f"{succession.skipped} rows in succession were skipped. The last problem: {skip}", skip.reason
            )

    def add_step(self, step: Tally) -> None:
        """Applies all rules to a step whose files have been read and decoded."""
        for skip in step.skips:
            self.add_skip(skip)
        for source, counts in step.sources.items():
            self.add_usable_sample(source)
            self._samples[source] += counts.samples
            self._outcomes[source] += counts.outcomes
        for skip in step.lost:
            if skip.scope == "sample" and skip.source not in step.sources:
                self.add_lost_sample(skip)
        self._add_damages(step)
        for skip in step.skips:
            if skip.scope == "sample" and skip.reason.is_loss:
                self._add_loss(skip)

    def _add_loss(self, skip: Skip) -> None:
        source, rows = skip.source, self._rows_by_source[skip.source]
        self._samples[source] += 1
        self._lost[source] += 1
        judged = max(self._samples[source], min(rows / self._world_size, _HALVED_AT))
        if self._is_over_budget(skip, self._lost[source], judged):
            raise over_budget(self._lost[source], self._samples[source], self._recipe.error_budget, skip)

    def _is_over_budget(self, skip: Skip, lost: int, judged: float) -> bool:
        faults = self._first_faults[skip.source]
        if len(faults) <= ALWAYS_ALLOWED_ROWS:
            faults.add(skip.row if skip.scope == "sample" else skip.message)
        allowed = self._recipe.error_budget * judged
        if judged < self._rows_by_source[skip.source]:  # This part may have more than its share by chance.
            allowed += 3 * math.sqrt(allowed)
        return lost > allowed and len(faults) > ALWAYS_ALLOWED_ROWS

    def _add_damages(self, step: Tally) -> None:
        for skip in step.skips:
            if skip.scope != "listing" and skip.reason.is_damage:
                self._add_damage(skip)
        for source, outcomes in list(self._outcomes.items()):
            if outcomes >= _HALVED_AT:
                self._outcomes[source] //= 2
                self._damaged[source] //= 2

    def _add_damage(self, skip: Skip) -> None:
        source, max_share = skip.source, self._recipe.error_budget
        self._outcomes[source] += 1
        self._damaged[source] += 1
        min_outcomes = min(max(self._rows_by_source[source], _MIN_OUTCOMES), _MAX_OUTCOMES)
        if self._is_over_budget(skip, self._damaged[source], max(self._outcomes[source], min_outcomes)):
            raise DataError(
                f"{self._damaged[source]} of the latest {self._outcomes[source]} samples or views of source "
                f"{source!r} are damaged, which exceeds the error_budget of {max_share:g}. "
                f"The last problem: {skip}",
                skip.reason,
            )


def over_budget(lost: int, total: int, budget: float, last: Skip) -> DataError:
    """Returns the error for a source that has lost too many of its samples."""
    return DataError(
        f"{lost} of {total} samples of source {last.source!r} are lost, which exceeds the error_budget of "
        f"{budget:g}. Mend the data, or raise the limit or the budget. The last problem: {last}",
        last.reason,
    )
