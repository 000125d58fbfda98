"""The usual ways to misread a scene, each as the recipe keys that would mend it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dali_mm.core.sample import Frame
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.conventions import NAMED_AXES, Convention

USUAL_DEPTH_SCALES = (1, 10, 100, 256, 512, 1000, 4000, 5000, 6553.5, 10000)

_USUAL_DIGITS = (1, 2, 2.5, 2.56, 4, 5, 5.12, 6.5535, 10)
_USUAL_SIZES = ((256, 192), (320, 240), (640, 480), (1280, 720), (1296, 968), (1920, 1080), (1920, 1440))
_MORE_CENTRED = 0.03
_Y_AND_Z_TURNED = str.maketrans("RLDUFB", "LRUDBF")

Mend = dict[str, Any]


def usual_scale(scale: float) -> float | None:
    """The unit that people use which is within noise of this one, if any."""
    power = 10.0 ** math.floor(math.log10(scale))
    distance, usual = min((abs(math.log(digits * power / scale)), digits * power) for digits in _USUAL_DIGITS)
    return plain_number(usual, 5) if distance < 0.04 else None


def plain_number(value: float, digits: int) -> float:
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() else rounded


def inverted(convention: Convention) -> Mend:
    is_usual = convention.pose_direction == "camera_to_world"
    return {"pose_direction": "world_to_camera" if is_usual else "camera_to_world"}


def opengl(convention: Convention) -> Mend:
    """OpenGL's axes for OpenCV's, or the reverse."""
    letters = NAMED_AXES.get(convention.axes, convention.axes)
    turned = "".join(one if one in "RL" else one.translate(_Y_AND_Z_TURNED) for one in letters)
    return {"axes": next((name for name, own in NAMED_AXES.items() if own == turned), turned)}


def other_kind(convention: Convention) -> Mend:
    return {"depth_kind": "ray" if convention.depth_kind == "z" else "z"}


def pose_readings(convention: Convention) -> Iterator[Mend]:
    """The likelier first."""
    for axes in dict.fromkeys([convention.axes, opengl(convention)["axes"], *NAMED_AXES, "RUF", "FLU"]):
        yield {"pose_direction": convention.pose_direction, "axes": axes}
        yield inverted(convention) | {"axes": axes}


def other_resolutions(frame: Frame) -> Iterator[Mend]:
    """Sizes in whose middle the principal point would lie more nearly. The one that it suggests is last."""
    size = frame.convention.intrinsics_size or frame.depth_camera.size
    camera = frame.depth_camera.resized(size)
    scaled = [(round(size.width * by), round(size.height * by)) for n in (2, 3, 4, 8) for by in (n, 1 / n)]
    suggested = round(2 * camera.cx + 1), round(2 * camera.cy + 1)
    usual = [Size(*one) for one in (frame.colour.size, frame.depth_camera.size, *scaled, *_USUAL_SIZES)]
    off_centre = partial(_off_centre, camera)
    for other in dict.fromkeys([*sorted(usual, key=off_centre), Size(*suggested)]):
        if off_centre(other) < min(0.1, off_centre(size) - _MORE_CENTRED):
            yield {"intrinsics_size": other}


def focal_lengths(size: Size, around: float, spread: float, count: int) -> Iterator[Mend]:
    """For a scene that has no intrinsics at all."""
    for focal in np.round(around * np.geomspace(1 / spread, spread, count)).tolist():
        yield {"intrinsics": (focal, focal, (size.width - 1) / 2, (size.height - 1) / 2)}


def fault_names(convention: Convention, mend: Mend) -> list[str]:
    names = {
        "pose_direction": "inverted poses",
        "axes": "OpenGL axes" if mend.get("axes") == opengl(convention)["axes"] else "camera axes",
        "pose_scale": "pose unit"
        if math.log10(mend.get("pose_scale", 1)).is_integer()
        else "pose or depth unit",
        "depth_scale": "depth unit",
        "depth_kind": "ray length",
        "intrinsics_size": "intrinsics of another resolution",
        "intrinsics": "focal length",
    }
    return [name for key, name in names.items() if key in mend]


def _off_centre(camera: Camera, size: Size) -> float:
    if min(size) < 1:
        return np.inf
    return max(abs((camera.cx + 0.5) / size.width - 0.5), abs((camera.cy + 0.5) / size.height - 0.5))
