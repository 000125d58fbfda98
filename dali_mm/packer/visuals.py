"""Chooses the frames of a video and the sizes of pictures and frames, and builds their renders."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random
from typing import Any

import numpy as np

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.render import Normalisation, Patches, Render
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.packer.pictures import fit_area, picture_size, shrunk
from dali_mm.packer.sequence import Grid
from dali_mm.recipe.sections import ImageOptions, VideoOptions

_MAX_OVERSIZE = 3
"""A decoded video frame is held until its step at no more than this many times its final width and height,
which bounds memory use."""


@dataclass(frozen=True, slots=True)
class ClipRule:
    """How a model's own processor samples and resizes the frames of a video."""

    min_pixels: int
    max_pixels: int
    is_budget_shared: bool = False
    """Whether ``min_pixels`` and ``max_pixels`` apply to all frames together, rather than to each frame."""
    count_multiple: int = 1
    """The number of sampled frames is rounded down to a multiple of this."""
    ends_on_last: bool = False
    """Whether even sampling runs from the first frame to the last. Otherwise the video is divided into equal
    periods, and the frame at the start of each is taken."""
    token_cap: int | None = None
    """The processor's ``max_video_tokens`` if it uses that to limit the pixels of a frame, or else None."""


@dataclass(frozen=True, slots=True)
class Visuals:
    """The settings that turn pictures and videos into patches for a Qwen-VL vision encoder."""

    patches: Patches
    normalisation: Normalisation
    images: ImageOptions
    videos: VideoOptions
    rule: ClipRule

    @property
    def block(self) -> int:
        """The side, in pixels, of the square of merged patches that becomes one token."""
        return self.patches.side * self.patches.merge

    def resume_key(self) -> dict[str, Any]:
        """Returns these settings as a saved state stores them. The keys are part of the state format."""
        return {
            "patches.side": self.patches.side,
            "patches.merge": self.patches.merge,
            "patches.frames": self.patches.frames,
            "patches.channels_last": self.patches.channels_last,
            "normalisation.mean": self.normalisation.mean,
            "normalisation.std": self.normalisation.std,
            "images": self.images.model_dump(),
            "videos": self.videos.model_dump(),
            "rule.min_pixels": self.rule.min_pixels,
            "rule.max_pixels": self.rule.max_pixels,
            "rule.is_budget_shared": self.rule.is_budget_shared,
            "rule.count_multiple": self.rule.count_multiple,
            "rule.ends_on_last": self.rule.ends_on_last,
            "rule.token_cap": self.rule.token_cap,
        }

    def grid(self, render: Render, frames: int = 1) -> Grid:
        """Returns the token grid of a render, with ``frames`` steps along the time axis."""
        return Grid(frames, render.view.size.height // self.block, render.view.size.width // self.block)

    def picture(self, image: ImageRef, scale: float) -> Render:
        """Returns the render of a picture, with about ``scale`` times its usual area."""
        return self._render(image, picture_size(image.blob.name, image.size, self.images, self.block, scale))

    def frames(self, clip: Clip, random: Random, scale: float) -> tuple[list[Render], list[float]]:
        """Samples frames from a video, and returns their renders and their times in seconds.

        A ``scale`` below 1 reduces the number of frames and the area of each by about the same factor.
        """
        full_count = self._count(clip, random)
        reduced_count = self._rounded(
            max(min(full_count, self.videos.frames[0]), full_count * math.sqrt(scale))
        )
        count = full_count if scale >= 1 else reduced_count
        sides = Size(*self.images.size[::-1]) if self.images.size else clip.size
        size = self._frame_size(clip, full_count)
        size = shrunk(sides, size, self.block, scale * full_count / count, self.images.min_pixels)
        indexes = self._choose(clip, count, random)
        renders = [self._render(bounded(clip.frame(index), size), size) for index in indexes]
        return renders, clip.times[indexes].tolist()

    def _render(self, image: ImageRef, size: Size) -> Render:
        return Render(
            image, ViewMap.whole(image.size, size), "cubic", self.normalisation, patches=self.patches
        )

    def _count(self, clip: Clip, random: Random) -> int:
        """Returns the number of frames to sample from a video that is not being shrunk."""
        min_frames, max_frames = self.videos.frames
        fps = self.videos.fps
        wanted = random.randint(min_frames, max_frames) if fps is None else clip.duration * fps + 1e-9
        wanted = min(max(wanted, min_frames), max_frames)
        return len(clip.times) if wanted >= len(clip.times) else self._rounded(wanted)

    def _rounded(self, count: float) -> int:
        return max(1, int(count) // self.rule.count_multiple * self.rule.count_multiple)

    def _choose(self, clip: Clip, count: int, random: Random) -> list[int]:
        """Returns the indexes of ``count`` frames.

        The frames are spaced by time, so that a variable frame rate does not distort the spacing.
        """
        total, first_time = len(clip.times), clip.times[0]
        if count == total:
            return list(range(total))
        ends_on_last = self.rule.ends_on_last and self.videos.sampling == "even"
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

    def _frame_size(self, clip: Clip, count: int) -> Size:
        if self.images.size:
            return picture_size(clip.name, clip.size, self.images, self.block)
        rule, sides, frames = self.rule, clip.size, 1
        min_pixels, max_pixels = rule.min_pixels, rule.max_pixels
        if rule.is_budget_shared:
            frames = math.ceil(count / self.patches.frames) * self.patches.frames
            if min(sides) < self.block:
                sides = Size(*(int(side * (self.block / min(sides))) for side in sides))
        if rule.token_cap is not None:
            cap = rule.token_cap * self.block**2
            if rule.is_budget_shared:
                frame_pixels = min(cap, max_pixels // count)
                max_pixels = max(frame_pixels, int(1.05 * min_pixels)) * count
            else:
                frame_pixels = min(max_pixels, int(0.9 * cap) * 2 // count)
                max_pixels = max(frame_pixels, int(1.05 * min_pixels))
        if self.videos.max_pixels:
            max_pixels = frames * self.videos.max_pixels
        min_pixels = (
            frames * self.videos.min_pixels if self.videos.min_pixels else min(min_pixels, max_pixels)
        )
        return fit_area(clip.name, sides, self.block, min_pixels, max(min_pixels, max_pixels), frames)


def bounded(frame: ImageRef, size: Size) -> ImageRef:
    """Returns a video frame with its sides limited to ``_MAX_OVERSIZE`` times those of the final ``size``.

    Still pictures and frames that use a frame cache are returned unchanged.
    """
    if frame.timestamp is None or frame.frame_cache:
        return frame
    width, height = (
        min(side, _MAX_OVERSIZE * final_side) for side, final_side in zip(frame.size, size, strict=True)
    )
    return replace(frame, size=Size(width, height))
