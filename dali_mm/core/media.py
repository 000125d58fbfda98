"""References to images, videos and depth maps whose pixels have not been read yet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dali_mm.geometry.camera import Camera, Floats, Size


class Extent(NamedTuple):
    """A range of bytes in a file, with their CRC-32 if it is known."""

    file: str
    start: int
    length: int
    crc: int | None = None


@dataclass(frozen=True, slots=True)
class Blob:
    """The encoded bytes of a file.

    They are ``data`` if they came inside a row, or ``extent`` if they are a member of a tar archive.
    Otherwise they are read from the path or URL in ``name``.
    """

    name: str
    data: bytes | None = field(default=None, repr=False)
    extent: Extent | None = None


@dataclass(frozen=True, slots=True)
class Annotation:
    """A disc or a box that is drawn on an image.

    ``at`` is (x, y) for a disc and (left, top, right, bottom) for a box, in thousandths of the image's width
    and height.
    """

    kind: Literal["point", "bbox"]
    colour: str
    at: tuple[float, ...]
    label: str = ""
    """The text that is printed next to the disc or box."""
    has_plate: bool = False
    """Whether a box's label is white on a background of the box's colour. Other labels are green."""


class FrameTimestamp(NamedTuple):
    """The timestamp of a video frame, and that of the key frame at which decoding must start.

    In a file without usable timestamps, ``at`` is the frame's number and ``key`` is None.
    """

    at: int
    key: int | None


@dataclass(frozen=True, slots=True, eq=False)
class FrameCache:
    """The folder in which a video's candidate frames are cached as JPEG files, each named after its label."""

    folder: str
    labels: Mapping[FrameTimestamp, int]


@dataclass(frozen=True, slots=True)
class ImageRef:
    """A reference to a colour image.

    ``upright`` says whether the EXIF orientation is applied, both to ``size`` and to the pixels. With a
    ``timestamp``, the image is a frame of a video, and is resized to ``size`` as it is read.
    """

    blob: Blob
    size: Size
    upright: bool = False
    annotations: tuple[Annotation, ...] = ()
    timestamp: FrameTimestamp | None = None
    frame_cache: FrameCache | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Clip:
    """A video file or a list of images, from which frames are chosen."""

    name: str
    size: Size
    times: Floats
    """The time of each frame, in seconds after the first frame of its file."""
    duration: float
    frame: Callable[[int], ImageRef]
    key_frames: Sequence[int] = ()


DepthForm = Literal["plain", "packed_float", "half"]
"""How a depth file stores its numbers.

``plain`` uses the file format's own number type, ``packed_float`` holds a float32 in the bytes B, G, R and A,
and ``half`` holds a float16 in a 16-bit integer.
"""


@dataclass(frozen=True, slots=True)
class DepthCoding:
    """How the stored values of a depth map are converted to metres, and which of them are valid."""

    scale: float = 1000.0
    """The number of stored units in one metre."""
    invalid: tuple[float, ...] = ()
    """Stored values that mean no depth, in addition to 0, negative and non-finite values."""
    far: float = float("inf")
    """The distance in metres from which depth is masked out."""
    percentile: float | None = None
    """Values above this percentile of a frame's positive values mean no depth."""
    form: DepthForm = "plain"
    masks_keep: bool = True
    """Whether the light pixels of a mask mark valid depth. If not, they mark invalid depth."""


@dataclass(frozen=True, slots=True)
class DepthRef:
    """A reference to a depth map."""

    blob: Blob
    size: Size
    coding: DepthCoding
    masks: tuple[Blob, ...] = ()
    rays: Camera | None = None
    """If the values are distances along a camera's rays instead of z, this is that camera."""
    valid_square: tuple[int, int, int] | None = None
    """The top, left and side of a square of valid depth, in a 16-bit TIFF whose values need no correction.

    The square can prove that a view has valid depth without decoding the file. Decoding can then be left to
    the DALI graph.
    """
