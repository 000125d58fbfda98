"""Qwen3-VL: like Qwen2-VL, but each group of a video's frames follows a timestamp that is written as text."""

from collections.abc import Iterator
from typing import ClassVar

from dali_mm.core.render import SIGNED, Patches
from dali_mm.core.segments import Segment
from dali_mm.formats.common.visuals import ClipRule, Visuals
from dali_mm.formats.transformers.grid_family import Video
from dali_mm.formats.transformers.qwen2_vl import Qwen2VL
from dali_mm.recipe.sections import ImageOptions, VideoOptions
from dali_mm.text.pieces import Piece


class Qwen3VL(Qwen2VL):
    """The Qwen3-VL family."""

    name = "qwen3_vl"
    grounding = "qwen3_vl"
    model_names: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe", "Qwen3VLProcessor")
    defaults = Visuals(
        Patches(16),
        SIGNED,
        ImageOptions(),
        VideoOptions(),
        ClipRule(131072, 786432, is_budget_shared=True, ends_on_last=True),
    )
    max_video_tokens = 768

    def video_parts(self, video: Video) -> Iterator[Piece | Segment]:
        """Yields a timestamp as text and then a segment, for each group of frames."""
        for segment, times in self.frame_groups(video):
            yield Piece(f"<{(times[0] + times[-1]) / 2:.1f} seconds>", False)
            yield segment
