"""Qwen2.5-VL: like Qwen2-VL, but a video's positions on the time axis follow its real time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dali_mm.core.segments import Segment
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.family import VIDEOS
from dali_mm.formats.transformers.grid_family import Video, VideoSegment
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.qwen2_vl import Qwen2VL
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.text.pieces import Piece

_MISSING_RATE_MESSAGE = (
    "format.tokens_per_second: Qwen2.5-VL's videos need this key; see the model's config.json"
)


class Qwen25VL(Qwen2VL):
    """The Qwen2.5-VL family."""

    name = "qwen2_5_vl"
    uses_tokens_per_second = True
    grounding = "qwen2_5_vl"
    model_names = ("qwen2_5_vl", "Qwen2_5_VLProcessor")

    def __init__(self, files: ModelFiles, recipe: ResolvedRecipe, tokenizer: Tokenizer, options: Any) -> None:
        super().__init__(files, recipe, tokenizer, options)
        if self.tokens_per_second is None:
            self.report(
                "no tokens_per_second",
                f"{_MISSING_RATE_MESSAGE}; until it is set, a video will stop the run.",
            )

    def video_parts(self, video: Video) -> Iterator[Piece | Segment]:
        """Yields one segment whose time positions advance by ``tokens_per_second`` for each second."""
        if self.tokens_per_second is None:
            raise RecipeError(_MISSING_RATE_MESSAGE)
        # The model computes these in float32, and its rounding decides the positions.
        interval = np.float32(self.tokens_per_second) * np.float32(video.seconds_per_group)
        times = (np.arange(video.grid.frames, dtype=np.float32) * interval).astype(int).tolist()
        yield VideoSegment(
            self.tokens.markers, video.grid, VIDEOS, video.frames, times=tuple(times), video=video
        )

    def video_entries(self, videos: Sequence[Video], patches: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns Qwen2-VL's video entries, and the seconds that each video's groups of frames span."""
        seconds = torch.tensor([video.seconds_per_group for video in videos], dtype=torch.float32)
        return super().video_entries(videos, patches) | {"second_per_grid_ts": seconds}
