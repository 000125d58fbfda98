"""The Renders of a picture, and of the frames chosen from a clip."""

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

_MOST_OVERSIZE = 3
"""A video's frame waits for its step at this many times its final sides at most, which bounds memory."""


@dataclass(frozen=True, slots=True)
class ClipRule:
    """How a model's own processor treats a video."""

    min_pixels: int
    max_pixels: int
    is_budget_shared: bool = False
    """Whether those limits cover all frames together."""
    count_multiple: int = 1
    ends_on_last: bool = False
    """Whether even sampling runs from the first frame to the last, or starts each of equal periods."""
    token_cap: int | None = None
    """The processor's ``max_video_tokens``, if it caps a frame's pixels by that."""


@dataclass(frozen=True, slots=True)
class Visuals:
    patches: Patches
    normalisation: Normalisation
    images: ImageOptions
    videos: VideoOptions
    rule: ClipRule

    @property
    def block(self) -> int:
        return self.patches.side * self.patches.merge

    def resume_key(self) -> dict[str, Any]:
        """These settings as saved states hold them. The keys are part of the state format."""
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
        return Grid(frames, render.view.size.height // self.block, render.view.size.width // self.block)

    def picture(self, image: ImageRef, scale: float) -> Render:
        return self._render(image, picture_size(image.blob.name, image.size, self.images, self.block, scale))

    def frames(self, clip: Clip, random: Random, scale: float) -> tuple[list[Render], list[float]]:
        """The frames and their times. A smaller scale takes equally from their number and area."""
        usual = self._count(clip, random)
        fewer = self._rounded(max(min(usual, self.videos.frames[0]), usual * math.sqrt(scale)))
        count = usual if scale >= 1 else fewer
        sides = Size(*self.images.size[::-1]) if self.images.size else clip.size
        size = self._frame_size(clip, usual)
        size = shrunk(sides, size, self.block, scale * usual / count, self.images.min_pixels)
        chosen = self._choose(clip, count, random)
        renders = [self._render(bounded(clip.frame(index), size), size) for index in chosen]
        return renders, clip.times[chosen].tolist()

    def _render(self, image: ImageRef, size: Size) -> Render:
        return Render(
            image, ViewMap.whole(image.size, size), "cubic", self.normalisation, patches=self.patches
        )

    def _count(self, clip: Clip, random: Random) -> int:
        (least, most), fps = self.videos.frames, self.videos.fps
        wanted = random.randint(least, most) if fps is None else clip.duration * fps + 1e-9
        wanted = min(max(wanted, least), most)
        return len(clip.times) if wanted >= len(clip.times) else self._rounded(wanted)

    def _rounded(self, count: float) -> int:
        return max(1, int(count) // self.rule.count_multiple * self.rule.count_multiple)

    def _choose(self, clip: Clip, count: int, random: Random) -> list[int]:
        """By time, so that a varying frame rate does not bend the spacing."""
        total, first = len(clip.times), clip.times[0]
        if count == total:
            return list(range(total))
        to_last = self.rule.ends_on_last and self.videos.sampling == "even"
        wanted = np.linspace(
            first, clip.times[-1] if to_last else first + clip.duration, count, endpoint=to_last
        )
        places = np.interp(wanted, clip.times, np.arange(total)).round(6)
        starts: list[int] = (places.round() if to_last else places).astype(int).tolist()
        if self.videos.sampling == "even":
            return starts
        return [random.randrange(start, max(start + 1, stop)) for start, stop in pairwise([*starts, total])]

    def _frame_size(self, clip: Clip, count: int) -> Size:
        if self.images.size:
            return picture_size(clip.name, clip.size, self.images, self.block)
        rule, sides, frames = self.rule, clip.size, 1
        least, most = rule.min_pixels, rule.max_pixels
        if rule.is_budget_shared:
            frames = math.ceil(count / self.patches.frames) * self.patches.frames
            if min(sides) < self.block:
                sides = Size(*(int(side * (self.block / min(sides))) for side in sides))
        if rule.token_cap is not None:
            cap = rule.token_cap * self.block**2
            share = (
                min(cap, most // count) if rule.is_budget_shared else min(most, int(0.9 * cap) * 2 // count)
            )
            most = max(share, int(1.05 * least)) * (count if rule.is_budget_shared else 1)
        if self.videos.max_pixels:
            most = frames * self.videos.max_pixels
        least = frames * self.videos.min_pixels if self.videos.min_pixels else min(least, most)
        return fit_area(clip.name, sides, self.block, least, max(least, most), frames)


def bounded(frame: ImageRef, size: Size) -> ImageRef:
    if frame.timestamp is None or frame.frame_cache:
        return frame
    width, height = (min(own, _MOST_OVERSIZE * final) for own, final in zip(frame.size, size, strict=True))
    return replace(frame, size=Size(width, height))
