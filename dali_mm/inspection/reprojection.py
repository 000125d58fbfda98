"""Moves the depth of some views into others, under any reading of their files, and measures the misfit."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Frame, Scene, Views
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Floats, pose_matrix
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth import read_depth

Changes = Mapping[str, Any]
"""Recipe keys: fields of a ``Convention``, and ``intrinsics``."""

_POINTS = 1200
_ALL_PAIRS_UP_TO = 6
_ANCHORS = 6
_TURNS = np.radians([4, 15])
_GAPS = np.unique(np.round(np.geomspace(1, 120, 24)).astype(int))
_FLOATING = 0.04
_EXACT, _UNRELATED = 0.001, 0.1
"""The relative errors at which a point's agreement is 1 and 0. Between them it falls with the logarithm."""


class Fit(NamedTuple):
    agreement: float
    """From 0 to 1, the mean over all points. One that misses the other view has none."""
    overlap: float
    """The share of the points that land on depth."""
    conflict: float
    """The share of those that float where the other view sees through them. No occlusion explains that."""
    error: float
    """Their median error as a share of their depth, hidden points included."""
    error_metres: float
    clashes: tuple[tuple[str, str], ...] = ()
    """The pairs of frames that overlap well and conflict badly."""

    @property
    def closeness(self) -> float:
        """The mean agreement of the points that land."""
        return self.agreement / (self.overlap or 1)


class _Shot(NamedTuple):
    frame: Frame
    lengths: NDArray[np.float32]
    """Metres by the frame's convention, along rays if that is how they are stored."""


class Reprojection:
    def __init__(self, part: Scene | Views) -> None:
        wanted = _pairs(part)
        shots = {place: _shot(part, place) for place in sorted({p for pair in wanted for p in pair})}
        self._shots = [shot for shot in shots.values() if shot]
        places = [place for place, shot in shots.items() if shot]
        pairs = [(places.index(a), places.index(b)) for a, b in wanted if shots[a] and shots[b]]
        self.pairs = len(pairs)
        if not pairs:
            return
        self.frame = self._shots[0].frame
        self._sources, self._targets = np.array(pairs + [pair[::-1] for pair in pairs]).T
        self._lengths = np.concatenate([shot.lengths.ravel() for shot in self._shots])
        self._starts = np.cumsum([0] + [shot.lengths.size for shot in self._shots])
        self._sizes = np.array([shot.frame.depth_camera.size for shot in self._shots])
        self._part, self._places = part, places
        self._stated = np.array([_stated(shot.frame) for shot in self._shots])
        random = np.random.default_rng(0)
        chosen = np.array([random.choice(np.flatnonzero(shot.lengths), _POINTS) for shot in self._shots])
        self._own_lengths = self._lengths[chosen + self._starts[:-1, None]]
        self._rows, self._columns = np.divmod(chosen, self._sizes[:, :1])

    @property
    def median_depth(self) -> float:
        return float(np.median(self._own_lengths))

    def fit(self, changes: Changes, *, is_still: bool = False, shift: int = 0) -> Fit:
        """With ``is_still``, as if the camera had never moved. With ``shift``, by later frames' poses."""
        own = {key: value for key, value in changes.items() if key != "intrinsics"}
        conventions = [replace(shot.frame.convention, **own) for shot in self._shots]
        poses = conventions[0].poses(self._shifted(shift) if shift else self._stated)
        moves = np.linalg.solve(poses[self._targets], poses[self._targets if is_still else self._sources])
        ks = np.array([_k(s.frame, c.intrinsics_size) for s, c in zip(self._shots, conventions, strict=True)])
        ks[:] = changes.get("intrinsics", ks)
        gain, is_ray = (
            self.frame.convention.depth_scale / conventions[0].depth_scale,
            conventions[0].depth_kind == "ray",
        )

        rays = _rays(ks, self._columns, self._rows)
        points = rays * (gain * self._own_lengths / _norms(rays, is_ray))[:, None]
        x, y, z = (moves[:, :3, :3] @ points[self._sources] + moves[:, :3, 3:]).transpose(1, 0, 2)
        fx, fy, cx, cy = ks[self._targets].T[..., None]
        width, height = self._sizes[self._targets].T[..., None]
        with np.errstate(all="ignore"):
            u, v = np.rint(fx * x / z + cx), np.rint(fy * y / z + cy)
            inside = (z > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
            at = np.where(inside, v * width + u, 0).astype(np.intp) + self._starts[self._targets, None]
            there = gain * self._lengths[at] * inside / _norms(_rays(ks[self._targets], u, v), is_ray)
            landed = there > 0
            errors = np.where(landed, np.abs(z - there), np.inf)
            shares = np.where(landed, errors / there, np.inf)
            agreements = np.clip(np.log(shares / _UNRELATED) / np.log(_EXACT / _UNRELATED), 0, 1)
        if not landed.any():
            return Fit(0, 0, 0, np.inf, np.inf)
        floating = landed & (z < (1 - _FLOATING) * there)
        by_pair = [mask.reshape(2, self.pairs, -1).mean(axis=(0, 2)) for mask in (landed, floating)]
        clashing = np.flatnonzero((by_pair[0] > 0.25) & (by_pair[1] > 0.3 * by_pair[0]))
        clashes = tuple(
            (self._shots[self._sources[n]].frame.name, self._shots[self._targets[n]].frame.name)
            for n in clashing
        )
        error, metres = (float(np.median(values[landed])) for values in (shares, errors))
        return Fit(
            float(agreements.mean()),
            float(landed.mean()),
            float(floating.sum() / landed.sum()),
            error,
            metres,
            clashes,
        )

    def _shifted(self, shift: int) -> Floats:
        stated = self._stated.copy()
        for index, place in enumerate(self._places):
            with suppress(DataError):
                stated[index] = _stated(
                    self._part.frames[min(max(place + shift, 0), len(self._part.frames) - 1)]
                )
        return stated


def _stated(frame: Frame) -> Floats:
    return frame.convention.stated(pose_matrix(frame.pose))


def _k(frame: Frame, described: Any) -> tuple[float, float, float, float]:
    stated = frame.depth_camera.resized(frame.convention.intrinsics_size or frame.depth_camera.size)
    camera = replace(stated, size=described or stated.size).resized(frame.depth_camera.size)
    return camera.fx, camera.fy, camera.cx, camera.cy


def _rays(ks: Floats, u: NDArray[Any], v: NDArray[Any]) -> Floats:
    """[views, 3, points]"""
    fx, fy, cx, cy = ks.T[..., None]
    return np.stack([(u - cx) / fx, (v - cy) / fy, np.ones(u.shape)], axis=1)


def _norms(rays: Floats, is_ray: bool) -> Any:
    return np.linalg.norm(rays, axis=1) if is_ray else 1


def _shot(part: Scene | Views, place: int) -> _Shot | None:
    with suppress(DataError):
        frame = part.frames[place]
        if frame.depth is not None:
            coding, size = frame.depth.coding, frame.depth.size
            raw = replace(frame.depth, rays=None, coding=replace(coding, far=np.inf))
            lengths = read_depth(raw, ViewMap.whole(size, size)).astype(np.float32) / np.float32(coding.scale)
            # Under a wrong unit everything may lie beyond the far limit, and is needed to tell so.
            near = np.where(lengths < coding.far, lengths, np.float32(0))
            return _Shot(
                frame, near if np.count_nonzero(near) > 0.05 * np.count_nonzero(lengths) else lengths
            )
    return None


def _pairs(part: Scene | Views) -> list[tuple[int, int]]:
    """Chosen by order and by the angle between cameras, which every reading of the poses leaves the same."""
    count = len(part.frames)
    if isinstance(part, Views) or count <= _ALL_PAIRS_UP_TO:
        return [(a, b) for a, b in combinations(range(count), 2) if b - a < _ALL_PAIRS_UP_TO][: 4 * _ANCHORS]
    poses = part.frames.poses
    rotations = poses[:, :3, :3] / np.linalg.norm(poses[:, :3, :3], axis=1, keepdims=True)
    pairs = set()
    for anchor in np.linspace(0, count - 1, _ANCHORS).astype(int).tolist():
        angles = np.arccos(np.clip(((rotations * rotations[anchor]).sum(axis=(1, 2)) - 1) / 2, -1, 1))
        near = np.column_stack([anchor + _GAPS, anchor - _GAPS]).ravel()
        near = near[(near >= 0) & (near < count)]
        # The nearest in order that has turned enough to show a fault, or else the one that has turned most.
        for turn in _TURNS:
            pairs.add((anchor, int(near[np.argmax(np.minimum(angles[near], turn))])))
        # Frames in no order overlap those that look the same way.
        pairs.add((anchor, int(np.argmin(np.where(angles > _TURNS[0], angles, np.inf)))))
    return sorted({(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]})
