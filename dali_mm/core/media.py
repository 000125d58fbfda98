"""References to images and videos whose pixels have not been read yet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dali_mm.core.jitter import Jitter
from dali_mm.core.overrides import Overrides
from dali_mm.geometry.camera import Floats, Size
from dali_mm.geometry.turns import QuarterTurn, turn_size
from dali_mm.geometry.undistortion import Undistortion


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

    def __hash__(self) -> int:
        """Hashes only some of the bytes, since all of a large picture would take milliseconds."""
        return hash((self.name, self.data and self.data[:: 1 + len(self.data) // 64], self.extent))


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


class Crop(NamedTuple):
    """The place of a rectangle in a whole image."""

    left: int
    top: int
    whole: Size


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
    undistortion: Undistortion | None = None
    """The removal of lens distortion that is applied as the image is read."""
    overrides: Overrides | None = None
    """The size limits that the row gives for this picture."""
    exposure_mask: Blob | None = None
    """For an HDR image, a file whose negative pixels are left out when the exposure is chosen."""
    crop: Crop | None = None
    """If set, the image is only a rectangle of its file, and ``size`` is that of the rectangle."""
    jitter: Jitter = ()
    """The colour augmentation of every picture that is made of the image."""
    turn: QuarterTurn = QuarterTurn.NONE
    """The rotation that makes a scene's frame upright. ``size`` and ``crop`` are those after it."""

    @property
    def whole(self) -> "ImageRef":
        """The image without its crop."""
        return replace(self, size=self.crop.whole, crop=None) if self.crop else self

    @property
    def stored(self) -> "ImageRef":
        """The image without its crop and its turn."""
        whole = self.whole
        return (
            replace(whole, size=turn_size(whole.size, self.turn), turn=QuarterTurn.NONE)
            if self.turn
            else whole
        )

    @property
    def identity(self) -> tuple[Blob, FrameTimestamp | None]:
        """What the image shares with every crop, turn and marked copy of it."""
        return self.blob, self.timestamp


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
    overrides: Overrides | None = None
    """The size limits and the frame rate that the row gives for this video."""
