"""Lists a video's candidate frames, which are one frame per second or its key frames.

The result is a ``Clip`` whose times are whole-number labels: roughly the second at which each frame appears.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dali_mm.core.media import Blob, Clip, FrameCache, ImageRef
from dali_mm.errors import DataError
from dali_mm.media.header import probe
from dali_mm.media.video import probe_video
from dali_mm.media.video_scan import FRAMES_VERSION
from dali_mm.sources.scenes.files.folder import IMAGE
from dali_mm.storage.folders import is_complete_folder
from dali_mm.storage.locations import Location, inside, kind_of, names_in, stamp_of
from dali_mm.util.seeds import digest

_SUFFIXES = {"1fps": "_frames", "key": "_keyframes"}
_LABELLED = re.compile(rf"(\d{{1,9}}){IMAGE}", re.IGNORECASE)


def candidate_frames(
    path: str, find_blob: Callable[[str], Blob], frame_choice: str, cache: Location | None, is_inline: bool
) -> Clip:
    """Returns the candidate frames of the video at ``path``. ``frame_choice`` is ``1fps`` or ``key``.

    The frames come from a folder that was extracted in advance beside the video, or else from ``cache``, or
    else from the video itself. ``is_inline`` means that ``path`` is the video's data in base64, so that
    neither a folder nor the cache is used.
    """
    try:
        blob = find_blob(path)
    except DataError:
        if not is_inline:
            with suppress(DataError):
                return _from_folder(find_blob(os.path.splitext(path)[0] + _SUFFIXES[frame_choice]).name)
        raise
    if not is_inline:
        with suppress(DataError):
            return _from_folder(os.path.splitext(blob.name)[0] + _SUFFIXES[frame_choice])
    folder = None
    if cache is not None and not is_inline:
        version = digest(blob.name, stamp_of(blob.name)[:2], FRAMES_VERSION)
        name = f"{os.path.basename(blob.name):.40}-{version:016x}"
        folder = str(inside(cache, name + _SUFFIXES[frame_choice]))
        if is_complete_folder(folder):
            return _from_folder(folder)
    video = probe_video(blob)
    if frame_choice == "key":  # If one second has several key frames, the last is kept.
        indexes_by_label = {int(video.times[index] + 1e-6): index for index in video.key_frames}
    else:
        stride = max(1, round(round(len(video.times) / video.duration, 6)))
        indexes_by_label = dict(enumerate(range(0, len(video.times), stride)))
    frames = [video.frame(index) for index in indexes_by_label.values()]
    if folder is not None:
        labels_by_timestamp = {
            frame.timestamp: label
            for frame, label in zip(frames, indexes_by_label, strict=True)
            if frame.timestamp
        }
        frame_cache = FrameCache(folder, labels_by_timestamp)
        frames = [replace(frame, frame_cache=frame_cache) for frame in frames]
    return _clip(blob.name, list(indexes_by_label), frames.__getitem__)


def _from_folder(folder: str) -> Clip:
    names = names_in(folder) if kind_of(folder) == "directory" else []
    labelled = []
    for name in names:
        if match := _LABELLED.fullmatch(name):
            labelled.append((int(match[1]), name))
    labelled.sort()
    if not labelled:
        raise DataError(f"{folder}: holds no frames")
    return _clip(
        folder,
        [label for label, _ in labelled],
        lambda index: probe(Blob(str(inside(folder, labelled[index][1])))),
    )


def _clip(name: str, labels: list[int], frame_at: Callable[[int], ImageRef]) -> Clip:
    return Clip(name, frame_at(0).size, np.array(labels, np.float64), labels[-1] + 1, frame_at)
