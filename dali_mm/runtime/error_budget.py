"""Stops a run whose data is mostly damage, or has become so."""

from collections import Counter
from collections.abc import Mapping

from dali_mm.core.sample import Scene, Source
from dali_mm.core.step import Step
from dali_mm.errors import DataError

_JUDGED_OVER = 100, 1000
"""A share is of as many outcomes as the source has rows, within these, or of more once there are more."""
_HALVED_AT = 10_000


class ErrorBudget:
    """An outcome is a sample, or a view of a scene. Old ones fade, so a disk that fails late is noticed."""

    def __init__(self, share: float, sources: Mapping[str, Source]) -> None:
        self._share, (fewest, most) = share, _JUDGED_OVER
        self._least = {name: min(max(len(source), fewest), most) for name, source in sources.items()}
        self._all: Counter[str] = Counter()
        self._damaged: Counter[str] = Counter()

    def spend(self, step: Step) -> None:
        for item in step.items:
            is_scene = isinstance(item.sample.geometry, Scene)
            self._all[item.id.source] += step.shape.views if is_scene and step.shape else 1
        for skip in (skip for skip in step.skips if skip.scope != "listing" and skip.reason.is_damage):
            name = skip.source
            self._all[name] += 1
            self._damaged[name] += 1
            if self._damaged[name] > self._share * max(self._all[name], self._least[name]):
                raise DataError(
                    f"{self._damaged[name]} of the latest {self._all[name]} samples or views of source "
                    f"{name!r} are damaged, past the error_budget of {self._share:g}. The last: {skip}",
                    skip.reason,
                )
        for name in [name for name, count in self._all.items() if count >= _HALVED_AT]:
            self._all[name] //= 2
            self._damaged[name] //= 2
