"""References to pixels that have not been read."""

from dataclasses import dataclass, field
from typing import Literal

from dali_mm.geometry.camera import Size


@dataclass(frozen=True, slots=True)
class Blob:
    """Encoded bytes: the file at ``name``, or ``data`` that came inside a row."""

    name: str
    data: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Mark:
    """A disc at (x, y) or a box at (left, top, right, bottom), in thousandths of the image's sides."""

    kind: Literal["point", "bbox"]
    colour: str
    at: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class ImageRef:
    """A colour image. ``upright`` says whether EXIF orientation applies, to ``size`` and pixels alike."""

    blob: Blob
    size: Size
    upright: bool = False
    marks: tuple[Mark, ...] = ()


@dataclass(frozen=True, slots=True)
class DepthCoding:
    """How stored values become metres, and which of them count."""

    scale: float = 1000.0
    """Stored units in a metre."""
    invalid: tuple[int, ...] = ()
    """Stored values that mean no depth, beside 0."""
    far: float = float("inf")
    """Metres from which depth is masked."""
    percentile: float | None = None
    """Values above this percentile of a frame's positive values mean no depth."""


@dataclass(frozen=True, slots=True)
class DepthRef:
    """A 16-bit depth image."""

    blob: Blob
    size: Size
    coding: DepthCoding
