"""Chains of crops and rescales, worked out on the camera alone. NumPy is slow on mere pairs."""

from array import array
from collections.abc import Sequence
from math import floor
from random import Random
from typing import NamedTuple

from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.turns import QuarterTurn, turn_size

_PORTRAIT_RATIO = 1.25
_AXES = (0, 1)

Pair = Sequence[float]
"""x, then y."""


class Framing(NamedTuple):
    """A chain's steps: crop the source, resize the crop, crop again, turn. Pixels follow from ``camera``."""

    crop_origin: Pair
    crop_size: Pair
    resized_size: Pair
    final_origin: Pair
    camera: Camera
    """Of the view before its turn, in values that float32 holds exactly, as the batch will."""
    turn: QuarterTurn = QuarterTurn.NONE


def draw_framing(chain: str, source: Camera, target: Size, random: Random, *, turns: bool = False) -> Framing:
    if chain == "pi3":
        return frame_pi3(source, target, 0.9 + 0.1 * random.betavariate(0.5, 0.5), random.randrange(16))
    if chain == "vggt":
        scales = random.uniform(0.8, 1.2), random.uniform(0.8, 1.2)
        margin = random.triangular(0, 0.3, 0)
        turn = QuarterTurn(random.choice((0, 0, 1, -1))) if turns else QuarterTurn.NONE
        return frame_vggt(source, target, scales, margin, turn)
    return frame_pi3(source, target)


def frame_pi3(source: Camera, target: Size, zoom: float = 1.0, extra: int = 0) -> Framing:
    """Centres on the principal point, keeps ``zoom`` of that, and scales to ``extra`` beyond the target."""
    size, principal = source.size, (source.cx, source.cy)
    origin, crop = [], []
    for i in _AXES:
        centre = round(principal[i])
        if (half := min(centre, size[i] - centre)) <= size[i] / 5:
            raise _off_centre(source)
        crop.append(max(1, floor(2 * half * zoom)))
        origin.append(centre - half + (2 * half - crop[i]) // 2)
    scale = max((target.width + extra) / crop[0], (target.height + extra) / crop[1]) + 1e-8
    resized, final, moved = [], [], []
    for i in _AXES:
        resized.append(floor(crop[i] * scale))
        final.append(round((resized[i] - target[i]) / 2))
        lost = (crop[i] * scale - resized[i]) / 2
        moved.append((principal[i] - origin[i] + 0.5) * scale - lost - 0.5 - final[i])
    return Framing(origin, crop, resized, final, _camera(source, scale, moved, target))


def frame_vggt(
    source: Camera,
    target: Size,
    scales: tuple[float, float] = (1.0, 1.0),
    margin: float = 0.0,
    turn: QuarterTurn = QuarterTurn.NONE,
) -> Framing:
    """Keeps ``scales`` of the sides around the principal point. Only a portrait crop takes the ``turn``."""
    size, principal = source.size, (source.cx, source.cy)
    kept = [floor(size[i] * min(scales[i], 1)) for i in _AXES]
    half = [floor(min(kept[i] / 2, principal[i], size[i] - principal[i])) for i in _AXES]
    if min(half) < 1:
        raise _off_centre(source)
    origin, crop = [floor(principal[i]) - half[i] for i in _AXES], [2 * one for one in half]
    if crop[1] <= _PORTRAIT_RATIO * crop[0] or target.width == target.height:
        turn = QuarterTurn.NONE
    target = turn_size(target, turn)
    wanted = max((target[i] + (4 + margin * max(target))) / crop[i] for i in _AXES)
    resized = [floor(side * wanted) for side in crop]
    scale = max(resized[i] / crop[i] for i in _AXES)
    scaled = array("f", [(principal[i] - origin[i] + 0.5) * scale - 0.5 for i in _AXES])
    final = [floor(scaled[i]) - floor(min(target[i] / 2, scaled[i])) for i in _AXES]
    camera = _camera(source, scale, [scaled[i] - final[i] for i in _AXES], target)
    return Framing(origin, crop, resized, final, camera, turn)


def _camera(source: Camera, scale: float, principal: Pair, size: Size) -> Camera:
    fx, fy, cx, cy = array("f", (source.fx * scale, source.fy * scale, *principal))
    return Camera(fx, fy, cx, cy, size)


def _off_centre(camera: Camera) -> DataError:
    return DataError(
        f"the principal point ({camera.cx:.1f}, {camera.cy:.1f}) is too near the edge of a {camera.size} "
        "image; are the intrinsics those of another resolution?"
    )
