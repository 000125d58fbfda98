"""What a row names as a video: a file, a folder of frames or a list of them."""

from collections.abc import Callable, Sequence

import numpy as np

from dali_mm.core.media import Blob, Clip, ImageRef
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.media.video import probe_video
from dali_mm.sources.scenes.folder import IMAGE_SUFFIXES, by_numbers
from dali_mm.storage.locations import inside, kind_of, names_in
from dali_mm.util.limits import Limit


def names_frames(entries: Sequence[object]) -> bool:
    names = (entry.name if isinstance(entry, Blob) else entry for entry in entries)
    return all(isinstance(name, str) and name.lower().endswith(IMAGE_SUFFIXES) for name in names)


def open_clip(blob: Blob, frame_rate: float) -> Clip:
    """A video file, or a folder whose images are the frames in the order of the numbers in their names."""
    if blob.data is not None or kind_of(blob.name) != "directory":
        return probe_video(blob)
    names = sorted((name for name in names_in(blob.name) if names_frames([name])), key=by_numbers)
    paths = [str(inside(blob.name, name)) for name in names]
    return listed_clip(
        blob.name, len(paths), lambda index: probe(Blob(paths[index]), upright=True), frame_rate
    )


def listed_clip(name: str, count: int, frame: Callable[[int], ImageRef], frame_rate: float) -> Clip:
    """Only the first frame, and later those that are chosen, are opened."""
    if not count:
        raise DataError(f"{name}: holds no frames", Reason.MISSING_FILE)
    Limit.FRAMES.check(count, name, "frames")
    return Clip(name, frame(0).size, np.arange(count) / frame_rate, count / frame_rate, frame)


def trimmed(clip: Clip, start: object, end: object) -> Clip:
    """Its frames from ``start`` to ``end``, in seconds. They keep their times."""
    if not (isinstance(start, int | float) and isinstance(end, int | float) and abs(start) < 1e12):
        raise DataError(f"{clip.name}: video_start and video_end must be seconds, not {start!r} and {end!r}")
    kept = np.flatnonzero((clip.times >= start - 1e-6) & (clip.times <= max(-1, min(end, 1e12)) + 1e-6))
    if not len(kept):
        raise DataError(
            f"{clip.name}: it lasts {clip.duration:.1f} s, and has no frame from {start} to {end}"
        )
    times, until = clip.times[kept], [*clip.times, clip.times[0] + clip.duration][kept[-1] + 1]
    return Clip(clip.name, clip.size, times, until - times[0], lambda index: clip.frame(int(kept[index])))
