"""The images and videos that a row names or holds."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from dali_mm.core.media import Blob, Clip, ImageRef
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.sources.clips import listed_clip, open_clip, trimmed
from dali_mm.storage.locations import Location, locate

MEDIA_KEYS = ("bytes", "image", "image_url", "video", "video_url", "url", "path")
"""Where an object keeps its file."""


@dataclass(frozen=True, slots=True)
class RowMedia:
    roots: Sequence[Location]
    frame_rate: float
    """Of frames that come as images."""

    def image(self, entry: Any) -> ImageRef:
        return probe(self._blob(_unwrapped(entry), "an image"), upright=True)

    def video(self, entry: Any) -> Clip:
        clip, given = self._whole_video(_unwrapped(entry)), entry if isinstance(entry, dict) else {}
        start, end = given.get("video_start"), given.get("video_end")
        return (
            clip
            if start is None and end is None
            else trimmed(clip, start or 0, math.inf if end is None else end)
        )

    def _whole_video(self, entry: Any) -> Clip:
        if isinstance(entry, list):
            return listed_clip(
                "a list of frames", len(entry), lambda i: self.image(entry[i]), self.frame_rate
            )
        return open_clip(self._blob(entry, "a video"), self.frame_rate)

    def _blob(self, entry: Any, what: str) -> Blob:
        if isinstance(entry, Blob):
            return entry
        if isinstance(entry, Image.Image):
            entry = _encoded(entry)
        elif isinstance(entry, Path):
            entry = str(entry)
        if isinstance(entry, bytes):
            return Blob(f"{what} inside the row", entry)
        if not isinstance(entry, str) or not entry:
            raise DataError(f"{what} must be a path or bytes, not {entry!r:.60}")
        if not entry.startswith("data:"):
            return Blob(locate(entry, self.roots))
        return decoded_blob(entry, what)


def decoded_blob(text: str, what: str) -> Blob:
    """From base64, bare or in a data URL."""
    try:
        return Blob(f"{what} inside the row", base64.b64decode(text.rpartition(";base64,")[2]))
    except ValueError as error:
        raise DataError(f"{what} is not valid base64: {error}") from None


def _unwrapped(entry: Any) -> Any:
    while isinstance(entry, dict):
        entry = next((entry[key] for key in MEDIA_KEYS if entry.get(key)), None)
    return entry


def _encoded(image: Image.Image) -> bytes:
    """A Pillow image, as a registered source may give it."""
    file = io.BytesIO()
    try:
        upright = ImageOps.exif_transpose(image)
        kept = upright if upright.mode in ("RGB", "RGBA", "L", "LA", "P", "I;16") else upright.convert("RGB")
        kept.save(file, "PNG", compress_level=0)
    except (OSError, ValueError) as error:
        raise DataError(f"an image inside the row is damaged: {error}", Reason.BAD_FILE) from None
    return file.getvalue()
