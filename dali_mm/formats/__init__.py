"""The batch formats, and the names that you need to write your own format for ``register_format``."""

from dali_mm.core.format import Capacity, Format, FormatOptions, LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.segments import PictureSegment, TextSegment
from dali_mm.formats.common.pictures import resized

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
