"""One picture to make: all that the graph needs to know."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from dali_mm.core.media import DepthCoding, DepthRef, ImageRef
from dali_mm.geometry.camera import Camera, Pose
from dali_mm.geometry.view_map import ViewMap

VIEWS, PICTURES = "views", "pictures"
"""The names of the pixels of views, and the usual name for those of pictures."""

Filter = Literal["linear", "cubic", "lanczos"]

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
    JPEG = 7


Jitter = tuple[tuple[Adjust, float], ...]
"""Adjustments in order, on RGB in [0, 1] and clamped after each.

Each occurs once at most. The order is BLUR (its sigma), GAMMA, the first four in any order, GREY and JPEG
(its quality). In a recipe with JPEG artefacts, BLUR comes last instead, as it does in Pi3.
"""


def blur_window(sigma: float) -> int:
    return 2 * math.ceil(3 * sigma) + 1


@dataclass(frozen=True, slots=True)
class Normalisation:
    """``(x - mean) / std`` on RGB in [0, 1]."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


UNIT = Normalisation((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
LEVELS = Normalisation((0.0, 0.0, 0.0), (1 / 255, 1 / 255, 1 / 255))
"""From 0 to 255. Whatever a Render says, uint8 pixels are made with this."""
IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CLIP = Normalisation((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))


@dataclass(frozen=True, slots=True)
class Patches:
    """A row per patch, patches in ``merge`` x ``merge`` blocks.

    A row holds channel, frame, y, x; a still image fills every frame. With one frame and no merging, the
    patches are tiles, and a square image is a single one.
    """

    side: int = 14
    merge: int = 2
    frames: int = 2
    channels_last: bool = False
    """Whether a row holds y, x, channel instead. Only with one frame and no merging."""

    @property
    def row_length(self) -> int:
        return 3 * self.frames * self.side**2


@dataclass(frozen=True, slots=True)
class Geometry:
    """A view's depth, with the camera and pose of the finished view."""

    depth: DepthRef | None
    view: ViewMap
    camera: Camera
    pose: Pose

    @property
    def coding(self) -> DepthCoding:
        return self.depth.coding if self.depth else DepthCoding()


@dataclass(frozen=True, slots=True)
class Render:
    """A view, which is planar and has ``geometry``, or a picture or a clip's frame, which have ``patches``.

    A picture fills all frames of its patches. A clip's consecutive frames fill one each.
    """

    image: ImageRef
    view: ViewMap
    filter: Filter
    normalisation: Normalisation
    jitter: Jitter = ()
    geometry: Geometry | None = None
    patches: Patches | None = None
    output: str = PICTURES
    """The name under which the format gets its pixels. All renders of one output have the same patches."""
    is_video_frame: bool = False
    """Whether it fills only one frame of its patches, and the following renders fill the others."""
    name: str = ""

    def __hash__(self) -> int:
        """Of what tells a step's Renders apart, at a tenth of the cost of all fields."""
        image, view = self.image, self.view
        return hash(
            (image.blob.name, image.blob.data, image.blob.extent, image.timestamp, view.left, view.top)
        )

    @property
    def together(self) -> int:
        """How many consecutive Renders share their patches."""
        return self.patches.frames if self.patches and self.is_video_frame else 1
