"""Chooses the frames of a video that a model sees.

``FrameSampler`` follows a recipe, and ``ProcessorSampler`` a model's own processor wherever the recipe leaves
it the choice. ``spread`` thins out frames that are chosen already.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from itertools import pairwise
from random import Random
from typing import Any

import numpy as np

from dali_mm.core.media import Clip, ImageRef
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.sections import VideoOptions

_DEFAULT_FRAMES = 8
"""The number of frames for a processor that has saved neither a number nor a rate, and would take all."""


@dataclass(frozen=True, slots=True)
class FrameSampler:
    """Samples frames as a recipe's ``videos`` section says."""

    videos: VideoOptions
    count_multiple: int = 1
    """The number of sampled frames is rounded down to a multiple of this."""
    ends_on_last: bool = False
    """Whether even sampling runs from the first frame to the last. Otherwise the video is divided into equal
    periods, and the frame at the start of each is taken."""

    def count(self, clip: Clip, random: Random) -> int:
        """Returns the number of frames to sample from a video that is not being shrunk."""
        min_frames, max_frames = self.videos.frames
        fps = self.videos.fps
        wanted = random.randint(min_frames, max_frames) if fps is None else clip.duration * fps + 1e-9
        wanted = min(max(wanted, min_frames), max_frames)
        return len(clip.times) if wanted >= len(clip.times) else self._rounded(wanted)

    def reduced(self, count: int, scale: float) -> int:
        """Returns the number of frames for a video that is shrunk to ``scale`` times ``count`` frames."""
        return self._rounded(max(min(count, self.videos.frames[0]), count * scale)) if scale < 1 else count

    def _rounded(self, count: float) -> int:
        return max(1, int(count) // self.count_multiple * self.count_multiple)

    def choose(self, clip: Clip, count: int, random: Random) -> list[int]:
        """Returns the indexes of ``count`` frames.

        The frames are spaced by time, so that a variable frame rate does not distort the spacing.
        """
        total, first_time = len(clip.times), clip.times[0]
        if count == total:
            return list(range(total))
        ends_on_last = self.ends_on_last and self.videos.sampling == "even"
        target_times = np.linspace(
            first_time,
            clip.times[-1] if ends_on_last else first_time + clip.duration,
            count,
            endpoint=ends_on_last,
        )
        fractional_indexes = np.interp(target_times, clip.times, np.arange(total)).round(6)
        starts: list[int] = (
            (fractional_indexes.round() if ends_on_last else fractional_indexes).astype(int).tolist()
        )
        if self.videos.sampling == "even":
            return starts
        return [random.randrange(start, max(start + 1, stop)) for start, stop in pairwise([*starts, total])]


class ProcessorSampler:
    """Takes the frames that the video processor would, unless the recipe or the row samples otherwise."""

    def __init__(self, video_processor: Any, videos: VideoOptions, max_frames: int | None = None) -> None:
        """Lays the keys that the recipe's ``videos`` section sets over the processor's settings.

        ``max_frames`` is given for a processor that samples at a rate up to a limit of its own. Any other
        takes a number of frames.
        """
        names = signature(video_processor.sample_frames).parameters.keys() - {"fps", "num_frames"}
        settings = {name: getattr(video_processor, name) for name in names if hasattr(video_processor, name)}
        self._sample_frames = partial(video_processor.sample_frames, **settings)
        self._recipe_keys = videos.model_dump(exclude_unset=True)
        fps, count = video_processor.fps, video_processor.num_frames
        self._follows_rate = max_frames is not None
        if max_frames is not None:
            self._own = VideoOptions(fps=fps, frames=(1, max_frames))
        elif fps and not count:
            self._own = VideoOptions(fps=fps, frames=(1, VideoOptions().frames[1]))
        else:
            self._own = VideoOptions(fps=None, frames=(count or _DEFAULT_FRAMES,) * 2)
        self.options = self._options(bool(self._recipe_keys.get("fps")))

    @classmethod
    def of(cls, video_processor: Any, videos: VideoOptions) -> "ProcessorSampler":
        """Returns the sampler for a processor of which nothing else is known."""
        limits = (getattr(video_processor, name, None) for name in ("max_frames", "num_frames"))
        most = next(filter(None, limits), VideoOptions().frames[1])
        sampler = cls(video_processor, videos, most if video_processor.fps else None)
        if video_processor.fps:
            rate = {"fps": video_processor.fps, "num_frames": video_processor.num_frames}
            sampler._sample_frames = partial(sampler._sample_frames, **rate)
        return sampler

    def indexes(self, clip: Clip, random: Random) -> list[int]:
        """Returns the indexes of the frames, in order."""
        options = self.options
        if clip.overrides:
            options = clip.overrides.videos(self._options(bool(clip.overrides.fps or options.fps)))
        sampler = FrameSampler(options)
        if self._follows_rate:
            if (options.fps, options.frames, options.sampling) == (self._own.fps, self._own.frames, "even"):
                return self._by_processor(clip)
            return sampler.choose(clip, sampler.count(clip, random), random)
        count = sampler.count(clip, random)
        if options.sampling == "even":
            # Rounding can make a processor's range of frames one too long.
            return self._by_processor(clip, num_frames=count)[:count]
        return sampler.choose(clip, count, random)

    def thinned(self, indexes: list[int], scale: float) -> list[int]:
        """Returns about ``scale`` times as many frames, spread evenly over ``indexes``."""
        return spread(indexes, max(1, int(len(indexes) * min(scale, 1))))

    def _options(self, has_rate: bool) -> VideoOptions:
        own = self._own.model_dump()
        if has_rate and self._own.fps is None:  # The processor's one number of frames would undo the rate.
            own["frames"] = (1, VideoOptions().frames[1])
        return VideoOptions.parse(own | self._recipe_keys, "videos")

    def _by_processor(self, clip: Clip, **sampling: int) -> list[int]:
        from transformers.video_utils import VideoMetadata

        total = len(clip.times)
        rate, duration = round(total / clip.duration, 6), round(clip.duration, 6)
        metadata = VideoMetadata(total_num_frames=total, fps=rate, duration=duration)
        try:
            return [min(int(index), total - 1) for index in self._sample_frames(metadata, **sampling)]
        except ValueError as error:
            raise DataError(
                f"the model's processor takes no frames of the video: {error}", Reason.UNSUPPORTED
            ) from error


def video_frames(clip: Clip, videos: VideoOptions, random: Random) -> list[tuple[float, ImageRef]]:
    """Returns the time in seconds and the image of each frame that a recipe takes of a video.

    Args:
        clip: A video among a sample's parts.
        videos: The recipe's ``videos`` section. The row's own settings replace its keys.
        random: The generator that ``LayoutContext.random`` has given.
    """
    sampler = FrameSampler(clip.overrides.videos(videos) if clip.overrides else videos)
    indexes = sampler.choose(clip, sampler.count(clip, random), random)
    return [(float(clip.times[index]), clip.frame(index)) for index in indexes]


def spread(indexes: Sequence[int], count: int, *, ends_on_last: bool = False) -> list[int]:
    """Returns ``count`` of the indexes at even steps. If there are fewer, some are repeated.

    The steps are those of equal periods, or with ``ends_on_last`` they lead from the first index to the last.
    """
    if ends_on_last:
        return [indexes[step] for step in np.linspace(0, len(indexes) - 1, count, dtype=int)]
    return [indexes[step * len(indexes) // count] for step in range(count)]
