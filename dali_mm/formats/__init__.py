"""The batch formats, and the names that you need to write your own format for ``register_format``."""

from dali_mm.core.format import Capacity, Format, FormatOptions, LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.scene import Scene, Views
from dali_mm.core.segments import PictureSegment, TextSegment, ViewSegment, ViewsPlaceholder
from dali_mm.formats.common.pictures import resized
from dali_mm.formats.common.video_frames import video_frames
from dali_mm.formats.common.views import view_cameras

__all__ = [
    "Capacity",
    "Clip",
    "Format",
    "FormatOptions",
    "ImageRef",
    "LayoutContext",
    "PictureSegment",
    "Scene",
    "TextSegment",
    "ViewSegment",
    "Views",
    "ViewsPlaceholder",
    "resized",
    "video_frames",
    "view_cameras",
]
