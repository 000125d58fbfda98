"""What a row names as a video: a file, a folder of frames or a list of them."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from dali_mm.core.media import Blob, Clip, ImageRef
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.media.video import probe_video
from dali_mm.storage.files import list_folder

_IMAGE_NAME = re.compile(r".*\.(jpe?g|png|webp|bmp|tiff?)", re.IGNORECASE | re.DOTALL)


def names_frames(entries: Sequence[object]) -> bool:
    return all(isinstance(entry, str) and _IMAGE_NAME.fullmatch(entry) for entry in entries)


def open_clip(blob: Blob, frame_rate: float) -> Clip:
    """A video file, or a folder whose images are the frames in the order of the numbers in their names."""
    if blob.data is not None or not os.path.isdir(blob.name):
        return probe_video(blob)
    paths = sorted((e.path for e in list_folder(Path(blob.name)) if names_frames([e.name])), key=_by_numbers)
    return listed_clip(
        blob.name, len(paths), lambda index: probe(Blob(paths[index]), upright=True), frame_rate
    )


def listed_clip(name: str, count: int, frame: Callable[[int], ImageRef], frame_rate: float) -> Clip:
    """Only the first frame, and later those that are chosen, are opened."""
    if not count:
        raise DataError(f"{name}: holds no frames", Reason.MISSING_FILE)
    return Clip(name, frame(0).size, np.arange(count) / frame_rate, count / frame_rate, frame)


def _by_numbers(path: str) -> list[str | int]:
    return [int(run) if place % 2 else run for place, run in enumerate(re.split(r"(\d+)", path))]
