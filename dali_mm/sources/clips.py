"""Opens the video that a row names: a video file, a folder of frames or a list of frames."""

from collections.abc import Callable, Sequence

import numpy as np

from dali_mm.core.media import Blob, Clip, ImageRef
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.media.video import probe_video
from dali_mm.sources.scenes.folder import IMAGE_SUFFIXES, natural_sort_key
from dali_mm.storage.locations import inside, kind_of, names_in
from dali_mm.util.limits import Limit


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
