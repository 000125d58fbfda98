"""The common ways to misread a scene's files, each expressed as the recipe keys that would correct it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dali_mm.core.scene import Frame
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.conventions import NAMED_AXES, Convention

USUAL_DEPTH_SCALES = (1, 10, 100, 256, 512, 1000, 4000, 5000, 6553.5, 10000)
"""The values of ``depth_scale`` that datasets commonly use, in stored units per metre."""

_USUAL_DIGITS = (1, 2, 2.5, 2.56, 4, 5, 5.12, 6.5535, 10)
_USUAL_SIZES = ((256, 192), (320, 240), (640, 480), (1280, 720), (1296, 968), (1920, 1080), (1920, 1440))
_MORE_CENTRED = 0.03
_OPPOSITE_DIRECTIONS = str.maketrans("RLDUFB", "LRUDBF")

Correction = dict[str, Any]
"""A correction: recipe keys with the values that would fix a misread scene."""


def usual_scale(scale: float) -> float | None:
    """Returns the commonly used scale that lies within about 4% of ``scale``, or None if there is none."""
    power = 10.0 ** math.floor(math.log10(scale))
    distance, usual = min((abs(math.log(digits * power / scale)), digits * power) for digits in _USUAL_DIGITS)
    return plain_number(usual, 5) if distance < 0.04 else None


def plain_number(value: float, digits: int) -> float:
    """Returns the value rounded to ``digits`` significant digits, as an int if it is a whole number."""
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() else rounded


def inverted(convention: Convention) -> Correction:
    """Returns the correction that reverses the direction of the poses."""
    is_camera_to_world = convention.pose_direction == "camera_to_world"
    return {"pose_direction": "world_to_camera" if is_camera_to_world else "camera_to_world"}


def opengl(convention: Convention) -> Correction:
    """Returns the correction that swaps OpenCV's camera axes for OpenGL's, or the reverse."""
    letters = NAMED_AXES.get(convention.axes, convention.axes)
    flipped = "".join(
        letter if letter in "RL" else letter.translate(_OPPOSITE_DIRECTIONS) for letter in letters
    )
    return {
        "axes": next(
            (name for name, named_letters in NAMED_AXES.items() if named_letters == flipped), flipped
        )
    }


def other_depth_kind(convention: Convention) -> Correction:
    """Returns the correction that swaps depth along the z axis for length along the ray, or the reverse."""
    return {"depth_kind": "ray" if convention.depth_kind == "z" else "z"}


def pose_readings(convention: Convention) -> Iterator[Correction]:
    """Yields the combinations of pose direction and camera axes to try, the likeliest first."""
    for axes in dict.fromkeys([convention.axes, opengl(convention)["axes"], *NAMED_AXES, "RUF", "FLU"]):
        yield {"pose_direction": convention.pose_direction, "axes": axes}
        yield inverted(convention) | {"axes": axes}


def other_resolutions(frame: Frame) -> Iterator[Correction]:
    """Yields values of ``intrinsics_size`` that would put the principal point nearer the image's centre.

    The common sizes come first. The size that the principal point itself implies comes last.
    """
    size = frame.convention.intrinsics_size or frame.depth_camera.size
    camera = frame.depth_camera.resized(size)
    scaled = [
        (round(size.width * factor), round(size.height * factor))
        for multiple in (2, 3, 4, 8)
        for factor in (multiple, 1 / multiple)
    ]
    suggested = round(2 * camera.cx + 1), round(2 * camera.cy + 1)
    usual_sizes = [
        Size(*pair) for pair in (frame.colour.size, frame.depth_camera.size, *scaled, *_USUAL_SIZES)
    ]
    off_centre = partial(_off_centre, camera)
    for candidate in dict.fromkeys([*sorted(usual_sizes, key=off_centre), Size(*suggested)]):
        if off_centre(candidate) < min(0.1, off_centre(size) - _MORE_CENTRED):
            yield {"intrinsics_size": candidate}


def focal_lengths(size: Size, around: float, spread: float, count: int) -> Iterator[Correction]:
    """Yields ``count`` candidate intrinsics for a scene that has none, each with a centred principal point.

    The focal lengths run geometrically from ``around / spread`` to ``around * spread``.
    """
    for focal in np.round(around * np.geomspace(1 / spread, spread, count)).tolist():
        yield {"intrinsics": (focal, focal, (size.width - 1) / 2, (size.height - 1) / 2)}


def fault_names(convention: Convention, correction: Correction) -> list[str]:
    """Returns the names of the mistakes that a correction corrects, as they are shown to the user."""
    is_power_of_ten = math.log10(correction.get("pose_scale", 1)).is_integer()
    names = {
        "pose_direction": "inverted poses",
        "axes": "OpenGL axes" if correction.get("axes") == opengl(convention)["axes"] else "camera axes",
        "pose_scale": "pose unit" if is_power_of_ten else "pose or depth unit",
        "depth_scale": "depth unit",
        "depth_kind": "ray length",
        "intrinsics_size": "intrinsics of another resolution",
        "intrinsics": "focal length",
    }
    return [name for key, name in names.items() if key in correction]


def _off_centre(camera: Camera, size: Size) -> float:
    if min(size) < 1:
        return np.inf
    return max(abs((camera.cx + 0.5) / size.width - 0.5), abs((camera.cy + 0.5) / size.height - 0.5))
