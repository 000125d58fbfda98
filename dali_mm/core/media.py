"""References to pixels that have not been read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dali_mm.geometry.camera import Camera, Floats, Size


class Extent(NamedTuple):
    """A run of a file's bytes, and their CRC-32 if it is known."""

    file: str
    start: int
    length: int
    crc: int | None = None


@dataclass(frozen=True, slots=True)
class Blob:
    """Encoded bytes: the file or URL at ``name``, ``data`` that came inside a row, or a member of a tar."""

    name: str
    data: bytes | None = field(default=None, repr=False)
    extent: Extent | None = None


@dataclass(frozen=True, slots=True)
class Annotation:
    """A disc at (x, y) or a box at (left, top, right, bottom), in thousandths of the image's sides."""

    kind: Literal["point", "bbox"]
    colour: str
    at: tuple[float, ...]
    label: str = ""
    """Text that is printed beside it."""
    has_plate: bool = False
    """Whether a box's label is white on a plate of the box's colour. Other labels are green."""


class FrameTimestamp(NamedTuple):
    """A frame of a video file: its timestamp, and that of the key frame from which it decodes.

    In a file without usable timestamps, ``at`` is the frame's number and ``key`` is None.
    """

    at: int
    key: int | None


@dataclass(frozen=True, slots=True, eq=False)
class FrameCache:
    """The folder in which a video's candidate frames are to be kept as JPEGs, each named by its label."""

    folder: str
    labels: Mapping[FrameTimestamp, int]


@dataclass(frozen=True, slots=True)
class ImageRef:
    """A colour image. ``upright`` says whether EXIF orientation applies, to ``size`` and pixels alike.

    With a ``timestamp`` it is a frame of a video, which is brought to ``size`` as it is read.
    """

    blob: Blob
    size: Size
    upright: bool = False
    annotations: tuple[Annotation, ...] = ()
    timestamp: FrameTimestamp | None = None
    frame_cache: FrameCache | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Clip:
    """Frames to choose from, of a video file or a list of images."""

    name: str
    size: Size
    times: Floats
    """When each frame is shown, in seconds after its file's first."""
    duration: float
    frame: Callable[[int], ImageRef]
    key_frames: Sequence[int] = ()


DepthForm = Literal["plain", "packed_float", "half"]
"""Numbers as the file's format has them; float32 in the bytes B, G, R, A; or float16 in 16 bits."""


@dataclass(frozen=True, slots=True)
class DepthCoding:
    """How stored values become metres, and which of them count."""

    scale: float = 1000.0
    """Stored units in a metre."""
    invalid: tuple[float, ...] = ()
    """Stored values that mean no depth, beside 0 and those that are negative or not finite."""
    far: float = float("inf")
    """Metres from which depth is masked."""
    percentile: float | None = None
    """Values above this percentile of a frame's positive values mean no depth."""
    form: DepthForm = "plain"
    masks_keep: bool = True
    """Whether a mask is light where depth counts, or where it does not."""


@dataclass(frozen=True, slots=True)
class DepthRef:
    """A depth map."""

    blob: Blob
    size: Size
    coding: DepthCoding
    masks: tuple[Blob, ...] = ()
    rays: Camera | None = None
    """If its values are lengths along the rays of this camera, and not z."""
    witness: tuple[int, int, int] | None = None
    """The top, left and side of a square of valid depth, in a 16-bit TIFF whose values need no mending.

    It shows that a view has depth without decoding it, which can then be left to the graph.
    """
