"""The formats of batches, and what you need in order to write one of your own with ``register_format``."""

from dali_mm.core.format import Capacity, Format, FormatOptions, LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.segments import PictureSegment, TextSegment
from dali_mm.packer.pictures import resized

__all__ = [
    "Capacity",
    "Clip",
    "Format",
    "FormatOptions",
    "ImageRef",
    "LayoutContext",
    "PictureSegment",
    "TextSegment",
    "resized",
]
