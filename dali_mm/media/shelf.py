"""A video's frames kept as JPEGs. The first use of a video extracts all that could ever be chosen."""

import logging
from collections.abc import Collection, Iterator, Sequence
from functools import cache

import cv2

from dali_mm.core.media import Blob, ImageRef, Moment, Shelf
from dali_mm.errors import StorageError
from dali_mm.geometry.camera import Size
from dali_mm.media.colour import read_colour
from dali_mm.media.video import decode_frames, resized
from dali_mm.storage.folders import is_whole_folder, write_folder
from dali_mm.storage.places import inside

_QUALITY = 95

_log = logging.getLogger("dali_mm")


def read_shelved(refs: Sequence[ImageRef]) -> list[bytes]:
    """The same JPEGs whether they were there, are made now, or cannot be kept."""
    video, size, shelf = refs[0].blob, refs[0].size, refs[0].shelf
    assert shelf is not None
    names = [f"{shelf.labels[ref.moment]}.jpg" for ref in refs if ref.moment]
    if not is_whole_folder(shelf.folder):
        try:
            write_folder(shelf.folder, _jpegs(video, size, shelf, shelf.labels.keys()))
        except (OSError, StorageError) as error:
            _warn_once(type(error).__name__, shelf.folder.rpartition("/")[0])
            made = dict(_jpegs(video, size, shelf, {ref.moment for ref in refs if ref.moment}))
            return [made[name] for name in names]
    return [bytes(read_colour(ImageRef(Blob(str(inside(shelf.folder, name))), size))) for name in names]


def _jpegs(video: Blob, size: Size, shelf: Shelf, moments: Collection[Moment]) -> Iterator[tuple[str, bytes]]:
    for moment, pixels in decode_frames(video, moments):
        _, encoded = cv2.imencode(
            ".jpg", resized(pixels, size)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, _QUALITY]
        )
        yield f"{shelf.labels[moment]}.jpg", encoded.tobytes()


@cache
def _warn_once(cause: str, root: str) -> None:
    _log.warning("%s: frames cannot be cached here (%s), so videos are decoded each time", root, cause)
