"""Caches a video's frames as JPEGs. The first use of a video extracts all frames that could be chosen."""

import logging
from collections.abc import Collection, Iterator, Sequence
from functools import cache

import cv2

from dali_mm.core.media import Blob, FrameCache, FrameTimestamp, ImageRef
from dali_mm.errors import StorageError
from dali_mm.geometry.camera import Size
from dali_mm.media.colour import read_colour
from dali_mm.media.video import decode_frames, resized
from dali_mm.storage.folders import is_complete_folder, write_folder
from dali_mm.storage.locations import inside

_JPEG_QUALITY = 95

_log = logging.getLogger("dali_mm")


def read_cached_frames(refs: Sequence[ImageRef]) -> list[bytes]:
    """Returns a JPEG for each of these frames of one video, and fills the video's cache if it is missing.

    The JPEGs are the same whether they were already cached, are cached now, or cannot be cached.
    """
    video, size, frame_cache = refs[0].blob, refs[0].size, refs[0].frame_cache
    assert frame_cache is not None
    names = [f"{frame_cache.labels[ref.timestamp]}.jpg" for ref in refs if ref.timestamp]
    if not is_complete_folder(frame_cache.folder):
        try:
            write_folder(
                frame_cache.folder, _extract_jpegs(video, size, frame_cache, frame_cache.labels.keys())
            )
        except (OSError, StorageError) as error:
            _warn_once(type(error).__name__, frame_cache.folder.rpartition("/")[0])
            jpegs_by_name = dict(
                _extract_jpegs(video, size, frame_cache, {ref.timestamp for ref in refs if ref.timestamp})
            )
            return [jpegs_by_name[name] for name in names]
    files = (ImageRef(Blob(str(inside(frame_cache.folder, name))), size) for name in names)
    return [bytes(read_colour(file)) for file in files]


def _extract_jpegs(
    video: Blob, size: Size, frame_cache: FrameCache, timestamps: Collection[FrameTimestamp]
) -> Iterator[tuple[str, bytes]]:
    """Yields the file name and the JPEG bytes of the frame at each timestamp."""
    for timestamp, pixels in decode_frames(video, timestamps):
        _, encoded = cv2.imencode(
            ".jpg", resized(pixels, size)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY]
        )
        yield f"{frame_cache.labels[timestamp]}.jpg", encoded.tobytes()


@cache
def _warn_once(cause: str, root: str) -> None:
    _log.warning("%s: frames cannot be cached here (%s), so videos are decoded each time", root, cause)
