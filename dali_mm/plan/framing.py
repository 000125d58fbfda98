"""Chains of crops and rescales, worked out on the camera alone. Pairs are (x, y) arrays."""

from dataclasses import dataclass
from random import Random

import numpy as np

from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.turns import QuarterTurn, turn_size

_PORTRAIT_RATIO = 1.25


@dataclass(frozen=True, slots=True, eq=False)
class Framing:
    """A chain's steps: crop the source, resize the crop, crop again, turn. Pixels follow from ``camera``."""

    crop_origin: Floats
    crop_size: Floats
    resized_size: Floats
    final_origin: Floats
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
    size, focal, principal = _pairs(source)
    centre = np.round(principal)
    half = np.minimum(centre, size - centre)
    if not np.all(half > size / 5):
        raise _off_centre(source)
    crop = np.floor(2 * half * zoom)
    origin = centre - half + (2 * half - crop) // 2
    scale = np.max((np.array(target) + extra) / crop) + 1e-8
    resized = np.floor(crop * scale)
    final = np.round((resized - target) / 2)
    principal = (principal - origin + 0.5) * scale - (crop * scale - resized) / 2 - 0.5
    return Framing(origin, crop, resized, final, _camera(focal * scale, principal - final, target))


def frame_vggt(
    source: Camera,
    target: Size,
    scales: tuple[float, float] = (1.0, 1.0),
    margin: float = 0.0,
    turn: QuarterTurn = QuarterTurn.NONE,
) -> Framing:
    """Keeps ``scales`` of the sides around the principal point. Only a portrait crop takes the ``turn``."""
    size, focal, principal = _pairs(source)
    kept = np.floor(size * np.minimum(scales, 1))
    half = np.floor(np.minimum(kept / 2, np.minimum(principal, size - principal)))
    if not np.all(half >= 1):
        raise _off_centre(source)
    origin, crop = np.floor(principal) - half, 2 * half
    if crop[1] <= _PORTRAIT_RATIO * crop[0] or target.width == target.height:
        turn = QuarterTurn.NONE
    target = turn_size(target, turn)
    resized = np.floor(crop * np.max((np.array(target) + (4 + margin * max(target))) / crop))
    scale = np.max(resized / crop)
    principal = ((principal - origin + 0.5) * scale - 0.5).astype(np.float32).astype(np.float64)
    final = np.floor(principal) - np.floor(np.minimum(np.array(target) / 2, principal))
    return Framing(origin, crop, resized, final, _camera(focal * scale, principal - final, target), turn)


def _pairs(camera: Camera) -> tuple[Floats, Floats, Floats]:
    return np.array(camera.size, float), np.array([camera.fx, camera.fy]), np.array([camera.cx, camera.cy])


def _camera(focal: Floats, principal: Floats, size: Size) -> Camera:
    fx, fy, cx, cy = np.array([*focal, *principal], np.float32).tolist()
    return Camera(fx, fy, cx, cy, size)


def _off_centre(camera: Camera) -> DataError:
    return DataError(
        f"the principal point ({camera.cx:.1f}, {camera.cy:.1f}) is too near the edge of a {camera.size} "
        "image; are the intrinsics those of another resolution?"
    )
