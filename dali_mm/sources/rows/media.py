"""Opens the images and videos that a row names or holds."""

import base64
import io
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dali_mm.core.media import Blob, Clip, ImageRef
from dali_mm.errors import DataError, Reason
from dali_mm.media.colour import as_ppm, to_rgb_on_white
from dali_mm.media.header import UPRIGHT, orientation, probe
from dali_mm.media.video import probe_video
from dali_mm.sources.scenes.files.folder import IMAGE_SUFFIXES, natural_sort_key
from dali_mm.storage.locations import Location, inside, kind_of, locate, names_in
from dali_mm.util.limits import Limit

MEDIA_KEYS = ("bytes", "image", "image_url", "video", "video_url", "url", "path")
"""The keys under which an object in a row may hold its file, in the order in which they are tried."""
_MAY_BE_ANIMATED = (".png", ".webp", ".avif", ".gif")
_BASE64_START = re.compile(r"[\w+/-]{32}", re.ASCII)
FILE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF|BM....\0\0\0\0|II\*\0|MM\0\*|P[56]\s"
    rb"|....ftyp|....jP  |\x1a\x45\xdf\xa3",
    re.DOTALL,
)
"""The first bytes of the usual files of pictures and videos."""


@dataclass(frozen=True, slots=True)
class RowMedia:
    """Opens the images and videos of rows. Relative paths are looked for under each of ``roots`` in turn."""

    roots: Sequence[Location]
    frame_rate: float
    """The frames per second of videos that are given as a folder or a list of images."""

    def image(self, entry: Any) -> ImageRef:
        """Reads the header of an image, and returns a reference to the image.

        ``entry`` is a path, bytes, base64, a data URL, a Pillow image, or an object that holds one of these.
        """
        return probe(self._blob(_unwrapped(entry), "an image"), upright=True)

    def video(self, entry: Any) -> Clip:
        """Opens a video file, a folder of frames or a list of frames.

        If ``entry`` is an object with ``video_start`` or ``video_end``, in seconds, the clip is trimmed to
        them.
        """
        clip = self._whole_video(_unwrapped(entry))
        fields = entry if isinstance(entry, dict) else {}
        start, end = fields.get("video_start"), fields.get("video_end")
        if start is None and end is None:
            return clip
        return trimmed(clip, start or 0, math.inf if end is None else end)

    def is_frames(self, entry: Any) -> bool:
        """Returns whether a video is given as a list or a folder of frames."""
        if isinstance(entry, list):
            return True
        blob = self._blob(entry, "a video")
        return blob.data is None and kind_of(blob.name) == "directory"

    def _whole_video(self, entry: Any) -> Clip:
        if isinstance(entry, list):
            if len(entry) == 1 and str(getattr(entry[0], "name", entry[0])).lower().endswith(
                _MAY_BE_ANIMATED
            ):
                with suppress(DataError):  # A picture that cannot be opened is reported below.
                    if (
                        len((animation := open_clip(self._blob(entry[0], "a video"), self.frame_rate)).times)
                        > 1
                    ):
                        return animation
            return listed_clip(
                "a list of frames", len(entry), lambda index: self.image(entry[index]), self.frame_rate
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
        if not (entry.startswith("data:") or is_bare_base64(entry)):
            return Blob(locate(entry, self.roots))
        return decoded_blob(entry, what)


def is_bare_base64(text: str) -> bool:
    """Returns whether a text is not a path, but the base64 of a picture or a video."""
    start = _BASE64_START.match(text)
    return bool(start and "." not in text and FILE_SIGNATURE.match(base64.b64decode(start[0], b"-_")))


def decoded_blob(text: str, what: str) -> Blob:
    """Decodes bare base64 or a base64 data URL. ``what`` names the data in messages, as in "an image"."""
    try:
        return Blob(f"{what} inside the row", base64.b64decode(text.rpartition(";base64,")[2], b"-_"))
    except ValueError as error:
        raise DataError(f"{what} is not valid base64: {error}") from None


def _unwrapped(entry: Any) -> Any:
    while isinstance(entry, dict):
        entry = next((entry[key] for key in MEDIA_KEYS if entry.get(key)), None)
    return entry


def _encoded(image: Image.Image) -> bytes:
    """Returns a Pillow image as an upright PPM, whose pixels are later used where they lie."""
    file = io.BytesIO()
    try:
        image.load()  # This turns a TIFF upright, and removes its orientation.
        if (transpose := UPRIGHT.get(orientation(image))) is not None:
            image = image.transpose(transpose)
        if image.mode != "RGB" or image.has_transparency_data:
            image = to_rgb_on_white(image)
        file.seek(len(as_ppm(image.size, b"")) + 3 * image.width * image.height - 1)
        file.write(b"\0")  # A buffer that grows as it is written would be copied many times.
        file.seek(0)
        image.save(file, "PPM")
    except (OSError, ValueError) as error:
        raise DataError(f"an image inside the row is damaged: {error}", Reason.BAD_FILE) from None
    return file.getvalue()


def are_image_names(entries: Sequence[object]) -> bool:
    """Returns whether every entry is a path or a ``Blob`` whose name has the suffix of an image file."""
    names = (entry.name if isinstance(entry, Blob) else entry for entry in entries)
    return all(isinstance(name, str) and name.lower().endswith(IMAGE_SUFFIXES) for name in names)


def open_clip(blob: Blob, frame_rate: float) -> Clip:
    """Opens a video file or a folder of frames. The frames are ordered by the numbers in their names."""
    if blob.data is not None or kind_of(blob.name) != "directory":
        return probe_video(blob)
    names = sorted((name for name in names_in(blob.name) if are_image_names([name])), key=natural_sort_key)
    paths = [str(inside(blob.name, name)) for name in names]
    return listed_clip(
        blob.name, len(paths), lambda index: probe(Blob(paths[index]), upright=True), frame_rate
    )


def listed_clip(name: str, count: int, frame_at: Callable[[int], ImageRef], frame_rate: float) -> Clip:
    """Returns a clip of ``count`` frames, which ``frame_at`` opens by index.

    Only the first frame is opened now. Any other frame is opened later, and only if it is chosen.
    """
    if not count:
        raise DataError(f"{name}: holds no frames", Reason.MISSING_FILE)
    Limit.FRAMES.check(count, name, "frames")
    return Clip(name, frame_at(0).size, np.arange(count) / frame_rate, count / frame_rate, frame_at)


def trimmed(clip: Clip, start: object, end: object) -> Clip:
    """Returns the part of ``clip`` from ``start`` to ``end``, in seconds. The frames keep their times."""
    if not (isinstance(start, int | float) and isinstance(end, int | float) and abs(start) < 1e12):
        raise DataError(f"{clip.name}: video_start and video_end must be seconds, not {start!r} and {end!r}")
    kept = np.flatnonzero((clip.times >= start - 1e-6) & (clip.times <= max(-1, min(end, 1e12)) + 1e-6))
    if not len(kept):
        raise DataError(
            f"{clip.name}: the video lasts {clip.duration:.1f} s, and has no frame from {start} to {end}"
        )
    times = clip.times[kept]
    frame_boundaries = [*clip.times, clip.times[0] + clip.duration]
    end_time = frame_boundaries[kept[-1] + 1]
    return Clip(clip.name, clip.size, times, end_time - times[0], lambda index: clip.frame(int(kept[index])))
