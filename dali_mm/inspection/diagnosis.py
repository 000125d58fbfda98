"""Tests whether a scene's views fit one another, and if not, searches for recipe keys that make them fit.

A correction is a dict of such keys. Each candidate is scored by the agreement of the reprojected depth.
"""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from dali_mm.core.scene import Scene, Views
from dali_mm.geometry.camera import Size
from dali_mm.inspection import mistakes
from dali_mm.inspection.mistakes import USUAL_DEPTH_SCALES, Correction
from dali_mm.inspection.point_reprojection import PointReprojection, has_sparse_depth
from dali_mm.inspection.reprojection import DenseReprojection, Fit, Reprojection

_CLEAR_MARGIN = 1.06
"""One fit is clearly better than another if its agreement is more than this many times as high."""
_SLIGHT_MARGIN = 1.015
_CLIMB_ROUNDS = 8
_RESTARTS = 4
_MANY_PAIRS = 6
_USUAL_DEPTH = 2.5
"""The median depth of a typical room, in metres."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """The result of testing one scene's geometry by reprojection."""

    kind: Literal["consistent", "undecided", "fault", "inconsistent"]
    """The outcome. With "fault", ``correction`` makes the views fit. With "inconsistent", none does."""
    reason: str = ""
    fit: Fit | None = None
    """How well the views fit under the recipe as it is."""
    faults: tuple[str, ...] = ()
    """The names of the mistakes that ``correction`` corrects."""
    correction: Correction = field(default_factory=dict)
    corrected: Fit | None = None
    """How well the views fit once ``correction`` is applied."""
    other_corrections: tuple[Correction, ...] = ()
    """Alternatives to ``correction`` under which the views fit equally well."""


def diagnose(geometry: Scene | Views, *, has_intrinsics: bool = True) -> Verdict:
    """Returns a verdict on whether the views fit one another, with a correction if a common mistake is found.

    If ``has_intrinsics`` is false, the scene's intrinsics are only a guess, so the focal length is searched
    for too.
    """
    if isinstance(geometry, Scene) and not geometry.facts.has_poses:
        return Verdict("undecided", "its frames are single views without poses")
    is_sparse = has_sparse_depth(geometry)
    reprojection = PointReprojection(geometry) if is_sparse else DenseReprojection(geometry)
    if not reprojection.pairs:
        lack = "the views that were tried share no points" if is_sparse else "it has no two frames with depth"
        return Verdict("undecided", lack)
    search = _Search(reprojection, has_intrinsics)
    fit, correction = search.fit({}), search.best_mend()
    if has_intrinsics and (cause := search.other_cause(correction, can_shift=isinstance(geometry, Scene))):
        return Verdict("inconsistent", cause, fit)
    if correction and _is_proof(search.fit(correction), fit, reprojection.fit(correction, is_still=True)):
        corrected, other_corrections = search.fit(correction), search.equally_good(correction)
        if "depth_scale" in correction:
            correction, other_unit = search.units(correction)
            other_corrections = [*other_corrections, other_unit]
        faults = mistakes.fault_names(reprojection.frame.convention, correction)
        return Verdict("fault", "", fit, tuple(faults), correction, corrected, tuple(other_corrections))
    if fit.conflict > (0.1 if correction and fit.overlap > 0.5 else 0.2) and fit.overlap > 0.02:
        cause = "its views contradict one another, and no common mistake explains why"
        return Verdict("inconsistent", f"{cause}; do the poses belong to these frames?", fit)
    if len(fit.clashes) > 1:
        cause = "some of its views contradict one another, such as {} and {}".format(*fit.clashes[0])
        return Verdict("inconsistent", cause, fit)
    if fit.agreement < 0.02 or fit.closeness < 0.15:
        return Verdict("undecided", "its views hardly overlap", fit)
    if possible := search.not_ruled_out():
        return Verdict("undecided", f"the camera moves too little to rule out {', '.join(possible)}", fit)
    return Verdict("consistent", "", fit)


def _is_proof(corrected: Fit, given: Fit, still: Fit) -> bool:
    """Returns whether the corrected fit is good enough to show that the recipe has a fault.

    Among many candidates, one may align two different walls by chance, or merely shrink the camera's motion.
    The corrected fit must therefore also beat ``still``, the fit of a camera that never moves.
    """
    is_contradicted = given.conflict > 0.03 or given.agreement > 0.05
    min_agreement, min_closeness = (0.06, 0.35) if is_contradicted else (0.15, 0.5)
    given_closeness = given.closeness if given.overlap > 0.02 else 0
    return (
        corrected.agreement > max(min_agreement, _CLEAR_MARGIN * max(given.agreement, still.agreement))
        and corrected.closeness > max(min_closeness, given_closeness)
        and corrected.conflict < 0.1
    )


class _Search:
    """Searches for the correction under which a scene's views fit best, and caches each candidate's fit."""

    def __init__(self, reprojection: Reprojection, has_intrinsics: bool) -> None:
        self._reprojection = reprojection
        self._given = reprojection.frame.convention
        self._has_intrinsics = has_intrinsics
        self._fits: dict[frozenset[tuple[str, object]], Fit] = {}

    def fit(self, correction: Correction) -> Fit:
        key = frozenset(self._without_unchanged(correction).items())
        if key not in self._fits:
            self._fits[key] = self._reprojection.fit(correction)
        return self._fits[key]

    def best_mend(self) -> Correction:
        """Returns the best correction that the search finds, without the keys that hardly improve the fit.

        The search changes one setting at a time. If that ends in a poor fit, it restarts from the best
        combinations of pose convention and depth unit.
        """
        correction = self._climb({})
        if self.fit(correction).closeness < 0.5 or self.fit(correction).conflict > 0.05:
            starts = (
                poses | scale for poses in mistakes.pose_readings(self._given) for scale in self._scales()
            )
            correction = self._best(
                correction, map(self._climb, heapq.nlargest(_RESTARTS, starts, self._score))
            )
        # Noise in a few poses can look like a slightly different depth unit, so a small change is ignored.
        ratio = correction.get("depth_scale", self._given.depth_scale) / self._given.depth_scale
        if max(ratio, 1 / ratio) < (1.2 if self._reprojection.pairs >= _MANY_PAIRS else 1.9):
            correction = correction | {"depth_scale": self._given.depth_scale}
        if "intrinsics_size" in correction:
            sizes = mistakes.other_resolutions(self._reprojection.frame)
            correction = self._best(
                correction | {"intrinsics_size": self._given.intrinsics_size}, sizes, _CLEAR_MARGIN
            )
        for key in list(correction):
            without = {other_key: value for other_key, value in correction.items() if other_key != key}
            if key != "intrinsics" and self._score(without) * _SLIGHT_MARGIN**2 >= self._score(correction):
                correction = without
        return self._without_unchanged(correction)

    def other_cause(self, correction: Correction, can_shift: bool) -> str | None:
        """Describes a fault that no key reliably corrects, if it explains the views far better than keys do.

        The faults that are tried are a wrong focal length and, with ``can_shift``, poses that are one frame
        out of step.
        """
        if self._reprojection.pairs < _MANY_PAIRS or self.fit(correction).closeness > 0.7:
            return None
        fits: dict[str, Fit] = {}
        camera = self._reprojection.frame.depth_camera
        if can_shift:
            for shift, neighbour in ((-1, "previous"), (1, "next")):
                cause = f"each frame fits the {neighbour} one's pose better than its own"
                fits[cause] = self._reprojection.fit({}, shift=shift)
        for factor in (0.25, 1 / 3, 0.5, 2 / 3, 1.5, 2, 3, 4):
            changed = {"intrinsics": (factor * camera.fx, factor * camera.fy, camera.cx, camera.cy)}
            fits[f"its views fit a focal length about {factor:.2g} times the given one"] = self.fit(changed)
        cause, best = max(fits.items(), key=lambda pair: pair[1].agreement)
        agreement_gain = best.agreement / (self._score(correction) or 1e-9)
        closeness_gain = best.closeness / (self.fit(correction).closeness or 1e-9)
        is_better = min(agreement_gain, closeness_gain) > 1.25
        return cause if is_better and best.closeness > 0.45 else None

    def equally_good(self, correction: Correction) -> list[Correction]:
        """Returns the variants of a correction with other pose conventions that fit about as well."""
        candidates = (
            self._without_unchanged(correction | poses) for poses in mistakes.pose_readings(self._given)
        )
        return [
            candidate
            for candidate in candidates
            if candidate != correction and self._score(candidate) * _SLIGHT_MARGIN >= self._score(correction)
        ]

    def units(self, correction: Correction) -> tuple[Correction, Correction]:
        """Returns a correction of the depth unit and one of the pose unit, likelier first.

        Reprojection reveals only the ratio of the two units, so both corrections fit equally well.
        """
        ratio = self._given.depth_scale / correction["depth_scale"]
        depth = self._reprojection.median_depth
        pose_mend = {key: value for key, value in correction.items() if key != "depth_scale"}
        pose_mend["pose_scale"] = mistakes.plain_number(self._given.pose_scale * ratio, 4)
        rescaled_deviation, given_deviation = (
            abs(math.log(metres / _USUAL_DEPTH)) for metres in (depth * ratio, depth)
        )
        allowance = math.log(4) if mistakes.usual_scale(correction["depth_scale"]) else -1
        prefers_depth = rescaled_deviation < given_deviation + allowance
        return (correction, pose_mend) if prefers_depth else (pose_mend, correction)

    def not_ruled_out(self) -> list[str]:
        """Returns the names of the common mistakes that would not make the fit clearly worse."""
        given = self._given
        width, height = given.intrinsics_size or (1, 1)
        common_corrections = [
            mistakes.inverted(given),
            mistakes.opengl(given),
            mistakes.other_depth_kind(given),
        ]
        common_corrections += [{"depth_scale": given.depth_scale * factor} for factor in (0.25, 4)]
        common_corrections += [{"intrinsics_size": Size(2 * width, 2 * height)}]
        possible = (
            correction
            for correction in common_corrections
            if self._score(correction) * _CLEAR_MARGIN >= self._score({})
        )
        return list(
            dict.fromkeys(name for correction in possible for name in mistakes.fault_names(given, correction))
        )

    def _climb(self, correction: Correction) -> Correction:
        """Improves a correction by hill climbing, applying the best single change in each round."""
        for _ in range(_CLIMB_ROUNDS):
            steps = [self._best(correction, changes) for changes in self._changes(correction)]
            better = self._best(correction, [*steps, self._refined(steps[0])])
            if better is correction:
                break
            correction = better
        return correction

    def _changes(self, correction: Correction) -> Iterator[Iterable[Correction]]:
        """Yields the candidate changes for each setting. The depth scales come first."""
        yield self._scales()
        yield mistakes.pose_readings(self._given)
        yield ({"depth_kind": kind} for kind in ("z", "ray"))
        size = self._reprojection.frame.depth_camera.size
        if self._has_intrinsics:
            yield mistakes.other_resolutions(self._reprojection.frame)
        else:
            focal = (
                correction["intrinsics"][0]
                if "intrinsics" in correction
                else self._reprojection.frame.depth_camera.fx
            )
            yield (
                change for spread in (2.5, 1.1) for change in mistakes.focal_lengths(size, focal, spread, 19)
            )

    def _scales(self) -> Iterator[Correction]:
        by_tens = (self._given.depth_scale * 10.0**power for power in (0, -3, -2, -1, 1, 2, 3))
        return ({"depth_scale": scale} for scale in dict.fromkeys([*USUAL_DEPTH_SCALES, *by_tens]))

    def _refined(self, correction: Correction) -> Correction:
        """Returns the correction with a fine-tuned depth scale, for a reconstruction's arbitrary unit."""
        scale = correction.get("depth_scale", self._given.depth_scale)
        for spread in (3, 1.25, 1.05):
            candidates = (float(f"{scale * factor:.3g}") for factor in np.geomspace(1 / spread, spread, 9))
            scale = max(
                candidates, key=lambda candidate: self._score(correction | {"depth_scale": candidate})
            )
        return correction | {"depth_scale": mistakes.usual_scale(scale) or scale}

    def _best(
        self, correction: Correction, changes: Iterable[Correction], margin: float = _SLIGHT_MARGIN
    ) -> Correction:
        """Returns the correction with the best of the changes applied, or as it is if none helps.

        A later change must win by the factor ``margin``, so that a tie goes to the earlier and likelier one.
        """
        best = correction
        for change in changes:
            if self._score(correction | change) > margin * self._score(best):
                best = correction | change
        return best

    def _score(self, correction: Correction) -> float:
        return self.fit(correction).agreement

    def _without_unchanged(self, correction: Correction) -> Correction:
        return {key: value for key, value in correction.items() if getattr(self._given, key, None) != value}
