"""Works out how a frame is cropped and resized into a view, from its camera alone.

The arithmetic is plain Python, because NumPy is slow on arrays of two numbers.
"""

from array import array
from collections.abc import Sequence
from math import floor
from random import Random
from typing import NamedTuple

from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.turns import QuarterTurn, turn_camera, turn_size

_PORTRAIT_RATIO = 1.25
_AXES = (0, 1)

Pair = Sequence[float]
"""Two numbers in the order x, y."""


class Framing(NamedTuple):
    """How a view is cut from its frame: crop the source, resize the crop, crop again, and turn.

    The renderers derive the view's pixels from ``camera``.
    """

    crop_origin: Pair
    crop_size: Pair
    resized_size: Pair
    final_origin: Pair
    camera: Camera
    """The view's camera before the turn. Its values are rounded to float32, as they will be in the batch."""
    turn: QuarterTurn = QuarterTurn.NONE


def draw_framing(
    method: str,
    source: Camera,
    target: Size,
    random: Random,
    *,
    turns: bool = False,
    upright: QuarterTurn = QuarterTurn.NONE,
) -> Framing:
    """Returns the framing that ``method`` gives, which is a value of the recipe's ``views.framing``.

    The framings ``pi3`` and ``vggt`` are random, and ``centre`` is not. With ``turns``, ``vggt`` may turn a
    portrait frame by 90 degrees. A frame that needs the turn ``upright`` is framed as if it had been stored
    upright, and the result's ``turn`` includes that turn.
    """
    if upright:
        framing = draw_framing(method, turn_camera(source, upright), target, random, turns=turns)
        camera = turn_camera(framing.camera, QuarterTurn.of(-upright))
        return framing._replace(camera=camera, turn=QuarterTurn.of(upright + framing.turn))
    if method == "pi3":
        return frame_pi3(source, target, 0.9 + 0.1 * random.betavariate(0.5, 0.5), random.randrange(16))
    if method == "vggt":
        scales = random.uniform(0.8, 1.2), random.uniform(0.8, 1.2)
        margin = random.triangular(0, 0.3, 0)
        turn = QuarterTurn(random.choice((0, 0, 1, -1))) if turns else QuarterTurn.NONE
        return frame_vggt(source, target, scales, margin, turn)
    return frame_pi3(source, target)


def frame_pi3(source: Camera, target: Size, zoom: float = 1.0, extra: int = 0) -> Framing:
    """Returns Pi3's framing of a view.

    It takes the largest crop that is centred on the principal point, and keeps the fraction ``zoom`` of each
    side. It resizes that to cover the target plus ``extra`` pixels, and crops the target from the centre.
    """
    size, principal = source.size, (source.cx, source.cy)
    origin, crop = [], []
    for i in _AXES:
        centre = round(principal[i])
        if (half := min(centre, size[i] - centre)) <= size[i] / 5:
            raise _off_centre(source)
        crop.append(max(1, floor(2 * half * zoom)))
        origin.append(centre - half + (2 * half - crop[i]) // 2)
    scale = max((target.width + extra) / crop[0], (target.height + extra) / crop[1]) + 1e-8
    resized, final_origin, new_principal = [], [], []
    for i in _AXES:
        resized.append(floor(crop[i] * scale))
        final_origin.append(round((resized[i] - target[i]) / 2))
        rounding_loss = (crop[i] * scale - resized[i]) / 2
        new_principal.append((principal[i] - origin[i] + 0.5) * scale - rounding_loss - 0.5 - final_origin[i])
    return Framing(origin, crop, resized, final_origin, _camera(source, scale, new_principal, target))


def frame_vggt(
    source: Camera,
    target: Size,
    scales: tuple[float, float] = (1.0, 1.0),
    margin: float = 0.0,
    turn: QuarterTurn = QuarterTurn.NONE,
) -> Framing:
    """Returns VGGT's framing of a view.

    It keeps the fractions ``scales`` of the width and height around the principal point. It resizes that to
    cover the target plus a ``margin``, which is a fraction of the target's longer side, and crops the target
    around the principal point. The ``turn`` applies only to a portrait crop whose target is not square.
    """
    size, principal = source.size, (source.cx, source.cy)
    kept = [floor(size[i] * min(scales[i], 1)) for i in _AXES]
    half = [floor(min(kept[i] / 2, principal[i], size[i] - principal[i])) for i in _AXES]
    if min(half) < 1:
        raise _off_centre(source)
    origin, crop = [floor(principal[i]) - half[i] for i in _AXES], [2 * half_side for half_side in half]
    if crop[1] <= _PORTRAIT_RATIO * crop[0] or target.width == target.height:
        turn = QuarterTurn.NONE
    target = turn_size(target, turn)
    wanted_scale = max((target[i] + (4 + margin * max(target))) / crop[i] for i in _AXES)
    resized = [floor(side * wanted_scale) for side in crop]
    scale = max(resized[i] / crop[i] for i in _AXES)
    scaled_principal = array("f", [(principal[i] - origin[i] + 0.5) * scale - 0.5 for i in _AXES])
    final_origin = [
        floor(scaled_principal[i]) - floor(min(target[i] / 2, scaled_principal[i])) for i in _AXES
    ]
    camera = _camera(source, scale, [scaled_principal[i] - final_origin[i] for i in _AXES], target)
    return Framing(origin, crop, resized, final_origin, camera, turn)


def _camera(source: Camera, scale: float, principal: Pair, size: Size) -> Camera:
    fx, fy, cx, cy = array("f", (source.fx * scale, source.fy * scale, *principal))
    return Camera(fx, fy, cx, cy, size)


def _off_centre(camera: Camera) -> DataError:
    return DataError(
        f"the principal point ({camera.cx:.1f}, {camera.cy:.1f}) is too near the edge of a {camera.size} "
        "image; are the intrinsics those of another resolution?"
    )
