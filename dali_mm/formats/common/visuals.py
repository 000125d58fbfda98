"""Chooses the frames of a video and the sizes of pictures and frames, and builds their renders."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from random import Random
from typing import Any

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.overrides import Overrides
from dali_mm.core.render import Normalisation, Patches, Render
from dali_mm.formats.common.pictures import fit_area, picture_size, shrunk
from dali_mm.formats.common.sequence import Grid
from dali_mm.formats.common.video_frames import FrameSampler
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.recipe.sections import ImageOptions, VideoOptions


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
    """Whether even sampling runs from the first frame to the last."""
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
    grows_thin_pictures: bool = False
    """Whether a picture is first scaled up until its shorter side is as long as that of one token."""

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
        return _grid(frames, render.view.size, self.block)

    def picture(self, image: ImageRef, scale: float) -> Render:
        """Returns the render of a picture, with about ``scale`` times its usual area."""
        options = self._with(image.overrides).images
        sides = self._at_least_one_block(image.size) if self.grows_thin_pictures else image.size
        return self._render(image, picture_size(image.blob.name, sides, options, self.block, scale))

    def frames(self, clip: Clip, random: Random, scale: float) -> tuple[list[Render], list[float]]:
        """Samples frames from a video, and returns their renders and their times in seconds.

        A ``scale`` below 1 reduces the number of frames and the area of each by about the same factor.
        """
        videos = self._with(clip.overrides).videos
        sampler = FrameSampler(videos, self.rule.count_multiple, self.rule.ends_on_last)
        full_count = sampler.count(clip, random)
        indexes = sampler.choose(clip, sampler.reduced(full_count, math.sqrt(scale)), random)
        return self.frame_renders(clip, indexes, full_count, scale), clip.times[indexes].tolist()

    def seconds_per_group(self, clip: Clip, count: int) -> float:
        """Returns the time that the frames of one patch span, if ``count`` frames are sampled."""
        return self.patches.frames * clip.duration / count

    def frame_renders(
        self, clip: Clip, indexes: Sequence[int], full_count: int, scale: float
    ) -> list[Render]:
        """Returns the renders of some frames, with ``scale`` times the area of ``full_count`` usual ones."""
        settings = self._with(clip.overrides)
        images = settings.images
        sides = Size(*images.size[::-1]) if images.size else clip.size
        size = settings._frame_size(clip, full_count)
        size = shrunk(sides, size, self.block, scale * full_count / len(indexes), images.min_pixels)
        return [self._render(clip.frame(index), size) for index in indexes]

    def _with(self, overrides: Overrides | None) -> "Visuals":
        """Returns these settings with the values that a row gives for one picture or video."""
        if overrides is None:
            return self
        return replace(self, images=overrides.images(self.images), videos=overrides.videos(self.videos))

    def _at_least_one_block(self, sides: Size) -> Size:
        if min(sides) >= self.block:
            return sides
        return Size(*(int(side * (self.block / min(sides))) for side in sides))

    def _render(self, image: ImageRef, size: Size) -> Render:
        return Render(
            image, ViewMap.whole(image.size, size), "cubic", self.normalisation, patches=self.patches
        )

    def _frame_size(self, clip: Clip, count: int) -> Size:
        if self.images.size:
            return picture_size(clip.name, clip.size, self.images, self.block)
        rule, sides, frames = self.rule, clip.size, 1
        min_pixels, max_pixels = rule.min_pixels, rule.max_pixels
        if rule.is_budget_shared:
            frames = math.ceil(count / self.patches.frames) * self.patches.frames
            sides = self._at_least_one_block(sides)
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
        if clip.overrides and clip.overrides.total_pixels:  # Two frames count as one, as they do for Qwen-VL.
            max_pixels = min(max_pixels, frames * 2 * clip.overrides.total_pixels // count)
        min_pixels = (
            frames * self.videos.min_pixels if self.videos.min_pixels else min(min_pixels, max_pixels)
        )
        return fit_area(clip.name, sides, self.block, min_pixels, max(min_pixels, max_pixels), frames)


@lru_cache(1024)
def _grid(frames: int, size: Size, block: int) -> Grid:
    """Samples share it, since each object of theirs brings the next full garbage collection nearer."""
    return Grid(frames, size.height // block, size.width // block)
