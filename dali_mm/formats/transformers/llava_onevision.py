"""LLaVA-OneVision: like LLaVA-NeXT for one picture, but one tile for each of several pictures or frames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch

from dali_mm.core.format import LayoutContext
from dali_mm.core.media import Clip
from dali_mm.core.notice import Notice
from dali_mm.core.pixels import Pixels
from dali_mm.core.segments import Segment
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.common.fitting import padded_to_square
from dali_mm.formats.common.video_frames import ProcessorSampler, spread
from dali_mm.formats.transformers.family import VIDEOS, SegmentLists
from dali_mm.formats.transformers.llava_next import LlavaNext
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.tiles import Layout, TileSegment, shape_only_array, tile_segments
from dali_mm.geometry.camera import Size
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.text.pieces import Piece


class LlavaOnevision(LlavaNext):
    """The LLaVA-OneVision family. Its model takes a batch's videos as one tensor, so they have one length."""

    name = "llava_onevision"
    model_names = ("llava_onevision", "LlavaOnevisionProcessor")
    takes_video = True

    def __init__(self, files: ModelFiles, recipe: ResolvedRecipe, tokenizer: Tokenizer, options: Any) -> None:
        super().__init__(files, recipe, tokenizer, options)
        if self.takes_video:
            inputs = {"pixel_values_videos": shape_only_array(1, 1, 3, self.side, self.side)}
            tokens = self.media_text.tokens(self.processor.hf.replace_video_token(inputs, 0))
            self.blank_video = TileSegment(tokens.ids, output=VIDEOS)

    def new_frame_choice(self, video_processor: Any) -> ProcessorSampler:
        """Returns what chooses frames. Raises ``RecipeError`` unless all videos get the same number."""
        choice = super().new_frame_choice(video_processor)
        least, self._frames = choice.options.frames
        if "fps" in self.recipe.videos.model_fields_set and self.recipe.videos.fps:
            raise RecipeError(f"videos.fps: the family {self.name} has no use for it, so set videos.frames")
        if least != self._frames:
            raise RecipeError(
                f"videos.frames: the family {self.name} needs all videos to have the same number of frames, "
                "so set this key to one number"
            )
        return choice

    def slot_tokens(self) -> tuple[str, ...]:
        """Returns the tokens that the model replaces by the features of pictures and of videos."""
        return self.processor.hf.image_token, self.processor.hf.video_token

    def layout(self, size: Size, scale: float, is_alone: bool) -> Layout:
        """Returns LLaVA-NeXT's layout for a sample's only picture, and else one padded square."""
        if is_alone:
            return super().layout(size, scale, is_alone)
        placement = padded_to_square(size, self.side, self.settings.mean_colour)
        return Layout((placement,), placement.view.size, self.image_inputs(size, 2))

    def parts(self, pieces: Sequence[Piece], context: LayoutContext) -> list[Piece | Segment]:
        """Returns the conversation's parts, and reports any frame rate or count that the row gives."""
        own = [piece.value.overrides for piece in pieces if isinstance(piece.value, Clip)]
        if any(video and (video.fps or video.min_frames or video.max_frames) for video in own):
            message = f"the row says how to sample a video, but every video gets {self._frames} frames"
            context.notices.append(Notice("a part's own size", message))
        return super().parts(pieces, context)

    def video(self, clip: Clip, random: Random, scale: float) -> Iterable[Piece | Segment]:
        """Returns the segment of a video, whatever the scale. A video with too few frames repeats some."""
        indexes = self.frame_choice.indexes(replace(clip, overrides=None), random)
        return self.frame_tiles(clip, spread(indexes, self._frames), VIDEOS)

    def media_entries(self, sequences: SegmentLists, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the entries for pictures, and ``pixel_values_videos`` [videos, frames, 3, side, side]."""
        entries = super().media_entries(sequences, pixels, device)
        if VIDEOS in pixels:
            entries["pixel_values_videos"] = pixels[VIDEOS].view(-1, self._frames, 3, self.side, self.side)
        elif blanks := tile_segments(sequences, VIDEOS):
            shape = len(blanks), 1, 3, self.side, self.side
            entries["pixel_values_videos"] = torch.zeros(shape, dtype=self._pixel_type, device=device)
        return entries

    def tile_entries(self, tiles: torch.Tensor, sequences: list[list[TileSegment]]) -> dict[str, Any]:
        """Returns LLaVA-NeXT's entries, and the number of pictures in each sample that has any."""
        pictures = tile_segments(sequences)
        counts, first = [], 0
        while first < len(pictures):
            counts.append(pictures[first].sample_pictures)
            first += counts[-1]
        return super().tile_entries(tiles, sequences) | {"batch_num_images": torch.tensor(counts)}

    def read_media(
        self, batch: Mapping[str, Any], sequences: SegmentLists, output: str
    ) -> list[torch.Tensor]:
        """Returns the tiles of the videos, or those of each picture, for a preview."""
        if output == VIDEOS:
            return [batch["pixel_values_videos"]]
        return super().read_media(batch, sequences, output)
