"""``Render``, which holds everything that a renderer needs to make one output image."""

from dataclasses import dataclass, replace
from typing import Literal

from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.jitter import Jitter
from dali_mm.core.media import ImageRef
from dali_mm.core.raster import RasterRef
from dali_mm.geometry.camera import Camera, Pose, Size
from dali_mm.geometry.view_map import ViewMap

VIEWS, PICTURES = "views", "pictures"
"""The name under which a format gets the pixels of views, and the default name for those of pictures."""

Filter = Literal["linear", "cubic", "lanczos"]
"""The interpolation filter with which an image is resized."""


@dataclass(frozen=True, slots=True)
class Normalisation:
    """The mean and standard deviation for ``(x - mean) / std``, where ``x`` is RGB in [0, 1]."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


UNIT = Normalisation((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
"""Leaves pixels in the range from 0 to 1."""
LEVELS = Normalisation((0.0, 0.0, 0.0), (1 / 255, 1 / 255, 1 / 255))
"""Scales pixels to the range from 0 to 255. uint8 pixels always use this, whatever their ``Render`` says."""
SIGNED = Normalisation((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
"""Gives pixels from -1 to 1."""
IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
"""The mean and standard deviation of ImageNet."""
CLIP = Normalisation((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
"""The mean and standard deviation of OpenAI's CLIP."""


@dataclass(frozen=True, slots=True)
class Patches:
    """How an image is cut into patches.

    The output tensor has one row for each patch, and the patches are ordered in blocks of ``merge`` x
    ``merge``. A row's values are ordered by channel, frame, y and x. A still image is repeated in every
    frame. With one frame and no merging the patches are plain tiles, so a square image of ``side`` pixels is
    a single tile.
    """

    side: int = 14
    merge: int = 2
    frames: int = 2
    channels_last: bool = False
    """Whether a row's values are ordered by y, x and channel instead. This needs one frame and no merging."""

    @property
    def values_per_patch(self) -> int:
        """The number of values in one patch."""
        return 3 * self.frames * self.side**2


@dataclass(frozen=True, slots=True)
class Canvas:
    """A background of one colour, on which a resized picture is placed before it is normalised.

    The picture's top left corner lies at ``left`` and ``top``, and all of it must lie on the canvas.
    """

    size: Size
    left: int = 0
    top: int = 0
    fill: tuple[int, int, int] = (0, 0, 0)
    """The red, green and blue levels of the background, from 0 to 255."""


@dataclass(frozen=True, slots=True)
class Geometry:
    """The depth map of a view, with the camera and pose of the finished view."""

    depth: DepthRef | None
    view: ViewMap
    camera: Camera
    pose: Pose
    rasters: tuple[tuple[str, RasterRef | None], ...] = ()
    """The name of each raster of the batch, with its file if the frame has one. They all follow ``view``."""
    source_size: Size = Size(1, 1)  # noqa: RUF009
    """The size of the depth camera's image, in whose pixels ``view`` is given."""
    needs_depth: bool = True
    """Whether a depth map without any valid pixel in the view is a fault."""

    @property
    def coding(self) -> DepthCoding:
        """The coding of the depth map, or the default coding if the view has no depth map."""
        return self.depth.coding if self.depth else DepthCoding()


@dataclass(frozen=True, slots=True)
class Render:
    """The instructions for making one output image.

    A view has the output ``VIEWS``, and ``geometry`` if it shows a scene's frame. It is delivered in planar
    (CHW) layout. A picture or a video frame has ``patches``. A picture fills all frames of its patches,
    whereas consecutive video frames fill one frame each.
    """

    image: ImageRef
    view: ViewMap
    filter: Filter
    normalisation: Normalisation
    jitter: Jitter = ()
    geometry: Geometry | None = None
    patches: Patches | None = None
    output: str = PICTURES
    """The name under which the format gets these pixels. All renders of one output have the same patches."""
    is_video_frame: bool = False
    """Whether the image fills only one frame of its patches, while the following renders fill the others."""
    name: str = ""
    canvas: Canvas | None = None
    """The background that pads a picture. Views cannot have one."""
    via: Size | None = None
    """A size to which a picture is resized first, for processors that resize twice. Views cannot have one."""

    def __hash__(self) -> int:
        """Hashes only the fields that tell a step's renders apart, at a tenth of the cost of all fields."""
        image, view = self.image, self.view
        return hash((image.blob, image.timestamp, view.left, view.top))

    @property
    def size(self) -> Size:
        """The size of the output image."""
        return self.canvas.size if self.canvas else self.view.turned_size

    @property
    def first_view(self) -> ViewMap:
        """The map of the first resize, which is the only one unless the render has a ``via``."""
        return replace(self.view, size=self.via) if self.via else self.view

    @property
    def adjustments(self) -> Jitter:
        """The colour adjustments of a view, or those of a picture's image."""
        return self.jitter or self.image.jitter

    @property
    def renders_per_patch(self) -> int:
        """The number of consecutive renders that fill the same patches."""
        return self.patches.frames if self.patches and self.is_video_frame else 1
