"""Tells whether a scene's views fit one another, and if not, under which other reading they would."""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from dali_mm.core.sample import Scene, Views
from dali_mm.geometry.camera import Size
from dali_mm.inspection import mistakes
from dali_mm.inspection.mistakes import USUAL_DEPTH_SCALES, Mend
from dali_mm.inspection.reprojection import Fit, Reprojection

_CLEARLY = 1.06
"""A reading is better than another if its agreement is this many times as high."""
_SLIGHTLY = 1.015
_ROUNDS = 8
_STARTS = 4
_MANY_PAIRS = 6
_USUAL_DEPTH = 2.5


@dataclass(frozen=True, slots=True)
class Verdict:
    kind: Literal["consistent", "undecided", "fault", "inconsistent"]
    reason: str = ""
    fit: Fit | None = None
    faults: tuple[str, ...] = ()
    mend: Mend = field(default_factory=dict)
    mended: Fit | None = None
    other_mends: tuple[Mend, ...] = ()
    """Those that fit as well."""


def diagnose(part: Scene | Views, *, has_intrinsics: bool = True) -> Verdict:
    views = Reprojection(part)
    if not views.pairs:
        return Verdict("undecided", "it has no two frames with depth")
    search = _Search(views, has_intrinsics)
    fit, mend = search.fit({}), search.best_mend()
    if has_intrinsics and (cause := search.other_cause(mend, can_shift=isinstance(part, Scene))):
        return Verdict("inconsistent", cause, fit)
    if mend and _is_proof(search.fit(mend), fit, views.fit(mend, is_still=True)):
        mended, others = search.fit(mend), search.rivals(mend)
        if "depth_scale" in mend:
            mend, other = search.units(mend)
            others = [*others, other]
        faults = mistakes.fault_names(views.frame.convention, mend)
        return Verdict("fault", "", fit, tuple(faults), mend, mended, tuple(others))
    if fit.conflict > (0.1 if mend and fit.overlap > 0.5 else 0.2) and fit.overlap > 0.02:
        cause = "its views contradict one another, and no usual mistake explains it"
        return Verdict("inconsistent", f"{cause}; do the poses belong to these frames?", fit)
    if len(fit.clashes) > 1:
        cause = "some of its views contradict one another, such as {} and {}".format(*fit.clashes[0])
        return Verdict("inconsistent", cause, fit)
    if fit.agreement < 0.02 or fit.closeness < 0.15:
        return Verdict("undecided", "its views hardly overlap", fit)
    if possible := search.not_ruled_out():
        return Verdict("undecided", f"the camera moves too little to rule out {', '.join(possible)}", fit)
    return Verdict("consistent", "", fit)


def _is_proof(mended: Fit, given: Fit, still: Fit) -> bool:
    """Among many readings, one may lay a wall on another by chance, or merely shrink the camera's motion."""
    is_contradicted = given.conflict > 0.03 or given.agreement > 0.05
    least_agreement, least_closeness = (0.06, 0.35) if is_contradicted else (0.15, 0.5)
    return (
        mended.agreement > max(least_agreement, _CLEARLY * max(given.agreement, still.agreement))
        and mended.closeness > max(least_closeness, given.closeness * (given.overlap > 0.02))
        and mended.conflict < 0.1
    )


class _Search:
    def __init__(self, views: Reprojection, has_intrinsics: bool) -> None:
        self._views, self._given, self._has_intrinsics = views, views.frame.convention, has_intrinsics
        self._fits: dict[frozenset[tuple[str, object]], Fit] = {}

    def fit(self, mend: Mend) -> Fit:
        key = frozenset(self._needed(mend).items())
        if key not in self._fits:
            self._fits[key] = self._views.fit(mend)
        return self._fits[key]

    def best_mend(self) -> Mend:
        """One change at a time. If that leads nowhere good, from the best pairs of pose reading and unit."""
        mend = self._climb({})
        if self.fit(mend).closeness < 0.5 or self.fit(mend).conflict > 0.05:
            pairs = (
                poses | scale for poses in mistakes.pose_readings(self._given) for scale in self._scales()
            )
            mend = self._best(mend, map(self._climb, heapq.nlargest(_STARTS, pairs, self._score)))
        # Noise in a few poses passes for a slightly different unit.
        ratio = mend.get("depth_scale", self._given.depth_scale) / self._given.depth_scale
        if max(ratio, 1 / ratio) < (1.2 if self._views.pairs >= _MANY_PAIRS else 1.9):
            mend = mend | {"depth_scale": self._given.depth_scale}
        if "intrinsics_size" in mend:
            sizes = mistakes.other_resolutions(self._views.frame)
            mend = self._best(mend | {"intrinsics_size": self._given.intrinsics_size}, sizes, _CLEARLY)
        for key in list(mend):
            without = {other: value for other, value in mend.items() if other != key}
            if key != "intrinsics" and self._score(without) * _SLIGHTLY**2 >= self._score(mend):
                mend = without
        return self._needed(mend)

    def other_cause(self, mend: Mend, can_shift: bool) -> str | None:
        """Faults for which no key is a sure mend, if one of them explains the views far better."""
        if self._views.pairs < _MANY_PAIRS or self.fit(mend).closeness > 0.7:
            return None
        fits, camera = {}, self._views.frame.depth_camera
        for shift, other in ((-1, "previous"), (1, "next")) if can_shift else ():
            fits[f"each frame fits the {other} one's pose better than its own"] = self._views.fit(
                {}, shift=shift
            )
        for by in (0.25, 1 / 3, 0.5, 2 / 3, 1.5, 2, 3, 4):
            changed = {"intrinsics": (by * camera.fx, by * camera.fy, camera.cx, camera.cy)}
            fits[f"its views fit a focal length about {by:.2g} times the given one"] = self.fit(changed)
        cause, best = max(fits.items(), key=lambda pair: pair[1].agreement)
        is_better = (
            min(
                best.agreement / (self._score(mend) or 1e-9),
                best.closeness / (self.fit(mend).closeness or 1e-9),
            )
            > 1.25
        )
        return cause if is_better and best.closeness > 0.45 else None

    def rivals(self, mend: Mend) -> list[Mend]:
        others = (self._needed(mend | poses) for poses in mistakes.pose_readings(self._given))
        return [one for one in others if one != mend and self._score(one) * _SLIGHTLY >= self._score(mend)]

    def units(self, mend: Mend) -> tuple[Mend, Mend]:
        """Views tell only the ratio of depth's unit to the poses'. First the likelier of the two mends."""
        ratio, depth = self._given.depth_scale / mend["depth_scale"], self._views.median_depth
        of_poses = {key: value for key, value in mend.items() if key != "depth_scale"}
        of_poses["pose_scale"] = mistakes.plain_number(self._given.pose_scale * ratio, 4)
        oddness, kept_oddness = (abs(math.log(one / _USUAL_DEPTH)) for one in (depth * ratio, depth))
        is_likely = oddness < kept_oddness + (
            math.log(4) if mistakes.usual_scale(mend["depth_scale"]) else -1
        )
        return (mend, of_poses) if is_likely else (of_poses, mend)

    def not_ruled_out(self) -> list[str]:
        given, (width, height) = self._given, self._given.intrinsics_size or (1, 1)
        usual = [mistakes.inverted(given), mistakes.opengl(given), mistakes.other_kind(given)]
        usual += [{"depth_scale": given.depth_scale * by} for by in (0.25, 4)]
        usual += [{"intrinsics_size": Size(2 * width, 2 * height)}]
        possible = (mend for mend in usual if self._score(mend) * _CLEARLY >= self._score({}))
        return list(dict.fromkeys(name for mend in possible for name in mistakes.fault_names(given, mend)))

    def _climb(self, mend: Mend) -> Mend:
        for _ in range(_ROUNDS):
            steps = [self._best(mend, changes) for changes in self._changes(mend)]
            better = self._best(mend, [*steps, self._refined(steps[0])])
            if better is mend:
                break
            mend = better
        return mend

    def _changes(self, mend: Mend) -> Iterator[Iterable[Mend]]:
        yield self._scales()
        yield mistakes.pose_readings(self._given)
        yield ({"depth_kind": kind} for kind in ("z", "ray"))
        size = self._views.frame.depth_camera.size
        if self._has_intrinsics:
            yield mistakes.other_resolutions(self._views.frame)
        else:
            focal = mend["intrinsics"][0] if "intrinsics" in mend else self._views.frame.depth_camera.fx
            yield (one for spread in (2.5, 1.1) for one in mistakes.focal_lengths(size, focal, spread, 19))

    def _scales(self) -> Iterator[Mend]:
        by_tens = (self._given.depth_scale * 10.0**power for power in (0, -3, -2, -1, 1, 2, 3))
        return ({"depth_scale": scale} for scale in dict.fromkeys([*USUAL_DEPTH_SCALES, *by_tens]))

    def _refined(self, mend: Mend) -> Mend:
        """For units that are nobody's habit, such as those of a reconstruction."""
        scale = mend.get("depth_scale", self._given.depth_scale)
        for spread in (3, 1.25, 1.05):
            near = (float(f"{scale * by:.3g}") for by in np.geomspace(1 / spread, spread, 9))
            scale = max(near, key=lambda one: self._score(mend | {"depth_scale": one}))
        return mend | {"depth_scale": mistakes.usual_scale(scale) or scale}

    def _best(self, mend: Mend, changes: Iterable[Mend], margin: float = _SLIGHTLY) -> Mend:
        """A later one must be better by a little, so that a tie goes to the likelier."""
        best = mend
        for change in changes:
            if self._score(mend | change) > margin * self._score(best):
                best = mend | change
        return best

    def _score(self, mend: Mend) -> float:
        return self.fit(mend).agreement

    def _needed(self, mend: Mend) -> Mend:
        return {key: value for key, value in mend.items() if getattr(self._given, key, None) != value}
