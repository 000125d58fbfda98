"""One picture to make: all that the graph needs to know."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from dali_mm.core.media import DepthRef, ImageRef
from dali_mm.geometry.camera import Camera, Pose
from dali_mm.geometry.view_map import ViewMap

Encoder = Literal["views", "pictures", "clips"]

GREY = (0.2989, 0.587, 0.114)
"""The weights of red, green and blue in a pixel's grey."""


class Adjust(IntEnum):
    BRIGHTNESS = 0
    CONTRAST = 1
    SATURATION = 2
    HUE = 3
    GREY = 4
    BLUR = 5
    GAMMA = 6


Jitter = tuple[tuple[Adjust, float], ...]
"""Adjustments in order, on RGB in [0, 1] and clamped after each.

Each occurs once at most: BLUR (its sigma) and GAMMA first, in that order, and GREY last.
"""


def blur_window(sigma: float) -> int:
    return 2 * math.ceil(3 * sigma) + 1


@dataclass(frozen=True, slots=True)
class Normalisation:
    """``(x - mean) / std`` on RGB in [0, 1]."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


UNIT = Normalisation((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CLIP = Normalisation((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


@dataclass(frozen=True, slots=True)
class Patches:
    """Qwen-VL's arrangement: a row per patch, patches in ``merge`` x ``merge`` blocks.

    A row holds channel, frame, y, x; a still image fills every frame.
    """

    side: int = 14
    merge: int = 2
    frames: int = 2

    @property
    def row_length(self) -> int:
        return 3 * self.frames * self.side**2


@dataclass(frozen=True, slots=True)
class Geometry:
    """A view's depth, with the camera and pose of the finished view."""

    depth: DepthRef
    view: ViewMap
    camera: Camera
    pose: Pose


@dataclass(frozen=True, slots=True)
class Render:
    """A view, which is planar and has ``geometry``, or a picture or a clip's frame, which have ``patches``.

    A picture fills all frames of its patches. A clip's consecutive frames fill one each.
    """

    image: ImageRef
    view: ViewMap
    filter: Literal["cubic", "lanczos"]
    normalisation: Normalisation
    jitter: Jitter = ()
    geometry: Geometry | None = None
    patches: Patches | None = None
    in_clip: bool = False
    name: str = ""

    @property
    def encoder(self) -> Encoder:
        return "views" if self.geometry else "clips" if self.in_clip else "pictures"
