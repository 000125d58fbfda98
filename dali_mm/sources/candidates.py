"""A video's frames at one a second or at its key frames, as a Clip whose times are whole-number labels."""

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
from dali_mm.sources.scenes.folder import IMAGE
from dali_mm.storage.folders import is_whole_folder
from dali_mm.storage.locations import Location, inside, kind_of, names_in, stamp_of
from dali_mm.util.seeds import digest

_SUFFIXES = {"1fps": "_frames", "key": "_keyframes"}
_LABELLED = re.compile(rf"(\d{{1,9}}){IMAGE}", re.IGNORECASE)


def candidate_frames(
    path: str, find: Callable[[str], Blob], way: str, cache: Location | None, is_data: bool
) -> Clip:
    """From a folder extracted in advance beside the video, else from the cache, else from the video."""
    try:
        blob = find(path)
    except DataError:
        if not is_data:
            with suppress(DataError):
                return _from_folder(find(os.path.splitext(path)[0] + _SUFFIXES[way]).name)
        raise
    if not is_data:
        with suppress(DataError):
            return _from_folder(os.path.splitext(blob.name)[0] + _SUFFIXES[way])
    folder = None
    if cache is not None and not is_data:
        name = f"{os.path.basename(blob.name):.40}-{digest(blob.name, stamp_of(blob.name)[:2]):016x}"
        if is_whole_folder(folder := str(inside(cache, name + _SUFFIXES[way]))):
            return _from_folder(folder)
    video = probe_video(blob)
    if way == "key":  # Of several in one second, the last stays.
        labelled = {int(video.times[index] + 1e-6): index for index in video.key_frames}
    else:
        stride = max(1, round(round(len(video.times) / video.duration, 6)))
        labelled = dict(enumerate(range(0, len(video.times), stride)))
    frames = [video.frame(index) for index in labelled.values()]
    if folder is not None:
        moments = {
            frame.timestamp: label for frame, label in zip(frames, labelled, strict=True) if frame.timestamp
        }
        frame_cache = FrameCache(folder, moments)
        frames = [replace(frame, frame_cache=frame_cache) for frame in frames]
    return _clip(blob.name, list(labelled), frames.__getitem__)


def _from_folder(folder: str) -> Clip:
    names = names_in(folder) if kind_of(folder) == "directory" else []
    labelled = sorted((int(match[1]), name) for name in names if (match := _LABELLED.fullmatch(name)))
    if not labelled:
        raise DataError(f"{folder}: holds no frames")
    return _clip(
        folder, [label for label, _ in labelled], lambda i: probe(Blob(str(inside(folder, labelled[i][1]))))
    )


def _clip(name: str, labels: list[int], frame: Callable[[int], ImageRef]) -> Clip:
    return Clip(name, frame(0).size, np.array(labels, np.float64), labels[-1] + 1, frame)
