"""Caches a video's frames as JPEGs. The first use of a video extracts all frames that could be chosen."""

import logging
import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import repeat

import cv2
import numpy as np

from dali_mm.core.media import Blob, FrameCache, FrameTimestamp, ImageRef
from dali_mm.errors import DataError, StorageError
from dali_mm.geometry.camera import Size
from dali_mm.media.colour import read_colour
from dali_mm.media.video import decode_frames, resized
from dali_mm.storage.folders import is_complete_folder, write_folder
from dali_mm.storage.locations import inside

_JPEG_QUALITY = 95

_log = logging.getLogger("dali_mm")


@dataclass(slots=True)
class _State:
    """What this process knows about one video's cache."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    was_complete: bool = False
    is_damaged: bool = False
    """Whether some frame does not decode, so that the others are decoded each time."""


class FrameLabels(Mapping[FrameTimestamp, int]):
    """The labels of a ``FrameCache`` as arrays, which are cheap to keep and to send to another process."""

    def __init__(self, timestamps: Sequence[FrameTimestamp], labels: Sequence[int]) -> None:
        """The timestamps must increase."""
        self._ats, self._labels = np.array([at for at, _ in timestamps]), np.array(labels)
        self._keys = None if timestamps[0].key is None else np.array([key for _, key in timestamps])

    def __getitem__(self, timestamp: FrameTimestamp) -> int:
        index = int(self._ats.searchsorted(timestamp.at))
        if index == len(self) or self._ats[index] != timestamp.at:
            raise KeyError(timestamp)
        return int(self._labels[index])

    def __iter__(self) -> Iterator[FrameTimestamp]:
        keys = repeat(None) if self._keys is None else self._keys.tolist()
        return map(FrameTimestamp, self._ats.tolist(), keys)

    def __len__(self) -> int:
        return len(self._ats)


def read_cached_frames(refs: Sequence[ImageRef]) -> list[bytes]:
    """Returns a JPEG for each of these frames of one video, and fills the video's cache if it is missing.

    The JPEGs are the same whether they were already cached, are cached now, or cannot be cached.
    """
    video, size, frame_cache = refs[0].blob, refs[0].size, refs[0].frame_cache
    assert frame_cache is not None
    names = [f"{frame_cache.labels[ref.timestamp]}.jpg" for ref in refs if ref.timestamp]
    files = [ImageRef(Blob(str(inside(frame_cache.folder, name))), size) for name in names]
    state = _state_of(os.getpid(), frame_cache.folder)
    if state.was_complete:  # To test a folder again would take a look at each of its files.
        with suppress(DataError):
            return [bytes(read_colour(file)) for file in files]
    with state.lock:  # Several samples of a step may need the same video.
        state.was_complete = not state.is_damaged and _fill(video, size, frame_cache, state)
    if state.was_complete:
        return [bytes(read_colour(file)) for file in files]
    timestamps = {ref.timestamp for ref in refs if ref.timestamp}
    jpegs_by_name = dict(_extract_jpegs(video, size, frame_cache, timestamps))
    return [jpegs_by_name[name] for name in names]


def _fill(video: Blob, size: Size, frame_cache: FrameCache, state: _State) -> bool:
    """Extracts the video's frames unless they are cached, and returns whether they are cached now."""
    try:
        if not is_complete_folder(frame_cache.folder):
            write_folder(frame_cache.folder, _extract_jpegs(video, size, frame_cache, frame_cache.labels))
    except (OSError, StorageError) as error:
        _warn_once(type(error).__name__, frame_cache.folder.rpartition("/")[0])
        return False
    except DataError:
        state.is_damaged = True
        return False
    return True


@lru_cache(maxsize=1 << 16)
def _state_of(process: int, folder: str) -> _State:
    """A fork has states of its own, since it may have copied a lock that was held."""
    return _State()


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
