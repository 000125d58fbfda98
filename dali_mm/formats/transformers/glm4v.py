"""GLM-4V: Qwen2-VL's grids of patches, with other markers, and a timestamp after each group of frames."""

import math
from collections.abc import Iterator
from random import Random
from typing import Literal

from pydantic import PositiveInt

from dali_mm.core.media import Clip
from dali_mm.core.render import PICTURES, Patches, Render
from dali_mm.core.segments import Segment
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.formats.common.processor_settings import PixelSettings
from dali_mm.formats.common.video_frames import ProcessorSampler
from dali_mm.formats.common.visuals import ClipRule, Visuals
from dali_mm.formats.transformers.family import VIDEOS
from dali_mm.formats.transformers.grid_family import GridFamily, GridTokens, Video
from dali_mm.formats.transformers.qwen_settings import within_recipe_limits
from dali_mm.text.pieces import Piece

_START, _SLOT, _END = "<|begin_of_image|>", "<|image|>", "<|end_of_image|>"
_VIDEO_START, _VIDEO_SLOT, _VIDEO_END = "<|begin_of_video|>", "<|video|>", "<|end_of_video|>"


class _Settings(PixelSettings):
    resample: Literal[3]
    patch_size: PositiveInt
    merge_size: PositiveInt
    temporal_patch_size: PositiveInt


class Glm4v(GridFamily):
    """The family of GLM-4.1V, GLM-4.5V, GLM-4.6V and GLM-OCR."""

    name = "glm4v"
    model_names = ("glm4v", "glm4v_moe", "glm46v", "glm_ocr", "glmga", "Glm4vProcessor", "Glm46VProcessor")
    grounding = "glm4v"
    needs_processor = True
    takes_mixed_batches = False  # It would fill the same slot token from both.

    def read_visuals(self) -> Visuals:
        """Returns the processor's settings. Its limits on pixels count every frame of a patch."""
        assert self.processor
        prefix = self.files.unusable_settings
        videos = self.processor.video_processor
        image = _Settings.parse(self.processor.image_settings, prefix)
        video = _Settings.parse(videos.to_dict(), prefix)
        self._frame_choice = ProcessorSampler(
            videos, self.recipe.videos, int(getattr(videos, "max_duration", 300) * videos.fps)
        )
        frames = image.temporal_patch_size
        least, most = (
            (limit or 0) // frames for limit in (image.size.shortest_edge, image.size.longest_edge)
        )
        return Visuals(
            Patches(image.patch_size, image.merge_size, frames),
            image.normalisation,
            within_recipe_limits(least, most, self.recipe, prefix),
            self._frame_choice.options,
            ClipRule(video.size.shortest_edge or 0, video.size.longest_edge or 0, is_budget_shared=True),
            grows_thin_pictures=True,
        )

    def read_markers(self, tokenizer: Tokenizer) -> GridTokens:
        """Returns GLM's markers. The frames of a video use the slot token of pictures."""
        self._video_markers = tokenizer.add_control(_VIDEO_START), tokenizer.add_control(_VIDEO_END)
        slot_id = tokenizer.add_control(_SLOT)
        roles = ("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
        return GridTokens(
            markers=(tokenizer.add_control(_START), tokenizer.add_control(_END)),
            slot_ids={PICTURES: slot_id, VIDEOS: slot_id},
            media_markers={"image": _START + _SLOT + _END, "video": _VIDEO_START + _VIDEO_SLOT + _VIDEO_END},
            structural={_START, _SLOT, _END, _VIDEO_START, _VIDEO_SLOT, _VIDEO_END, *roles},
        )

    def frames(self, clip: Clip, random: Random, scale: float) -> tuple[list[Render], list[float]]:
        """Returns the renders and times of the frames that the processor would take."""
        indexes = self._frame_choice.indexes(clip, random)
        kept = self._frame_choice.thinned(indexes, math.sqrt(scale))
        return self.visuals.frame_renders(clip, kept, len(indexes), scale), clip.times[kept].tolist()

    def video_parts(self, video: Video) -> Iterator[Piece | Segment]:
        """Yields a segment and then a timestamp for each group of frames, between the markers of a video."""
        assert self.processor
        yield Piece(self._video_markers[0], False)
        for segment, times in self.frame_groups(video):
            yield segment
            group_text = self.processor.hf.replace_frame_token_id(round(times[0], 6), num_image_tokens=0)
            yield Piece(group_text.partition(_END)[2], False)
        yield Piece(self._video_markers[1], False)
