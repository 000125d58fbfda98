"""Qwen2-VL: pictures of any size as grids of merged patches, with RoPE positions on three axes.

The later Qwen families are subclasses that change only how videos are laid out.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, ClassVar

import numpy as np
import torch

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.readback import Integers, as_array
from dali_mm.core.render import CLIP, PICTURES, Patches, Render
from dali_mm.core.segments import Segment, TextSegment
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.family import Family
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.qwen_settings import visuals_of
from dali_mm.packer.sequence import Grid, GridSegment, length_of, place_segments, rope_positions
from dali_mm.packer.visuals import ClipRule, Visuals
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sections import ImageOptions, VideoOptions
from dali_mm.text.chat import Piece
from dali_mm.text.chatml import chatml_template
from dali_mm.text.tokenizer import CONTROL_TOKENS

VIDEOS = "videos"

_PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_TOKEN_TYPES = {PICTURES: 1, VIDEOS: 2}
_DEFAULT_TOKENS_PER_SECOND = 4

_log = logging.getLogger("dali_mm")


@dataclass(frozen=True, slots=True)
class Video:
    """The frames that were chosen from a video. Consecutive frames share their patches in groups."""

    frames: tuple[Render, ...]
    times: tuple[float, ...]
    grid: Grid
    seconds_per_group: float


@dataclass(frozen=True, slots=True)
class VideoSegment(GridSegment):
    opens: Video | None = None
    """A video may take several segments, and its first one describes all of it."""


class Qwen2VL(Family):
    model_names: ClassVar[tuple[str, ...]] = ("qwen2_vl", "Qwen2VLProcessor")
    defaults: ClassVar[Visuals] = Visuals(
        Patches(14), CLIP, ImageOptions(), VideoOptions(), ClipRule(100352, 602112, count_multiple=2)
    )
    max_video_tokens: ClassVar[int] = 128000

    def __init__(self, files: ModelFiles, recipe: Recipe, tokenizer: Tokenizer, options: Any) -> None:
        if "vision_config" in files.config and not files.image:
            message = "%s has no image processor, so default sizes apply; set format.processor"
            _log.warning(message, files.location)
        self.visuals = visuals_of(files, recipe, self.defaults, self.max_video_tokens)
        self.tokens_per_second = options.tokens_per_second or _saved_tokens_per_second(files)
        self.patches = self.visuals.patches
        self.markers = (tokenizer.controls.image_start, tokenizer.controls.image_end)
        self._pad_ids = {
            PICTURES: tokenizer.add_control(_PADS["image"]),
            VIDEOS: tokenizer.add_control(_PADS["video"]),
        }
        self.media_markers = {medium: f"<|vision_start|>{pad}<|vision_end|>" for medium, pad in _PADS.items()}
        self.structural_tokens = {*CONTROL_TOKENS, *_PADS.values()}
        self.default_template = chatml_template
        self.padding_id = tokenizer.controls.turn_end
        self.blank_picture = GridSegment(self.markers, Grid(1, 1, 1), PICTURES)
        self._pixel_type = pixel_type(recipe.outputs)

    def resume_key(self) -> dict[str, Any]:
        return self.visuals.resume_key() | {"tokens_per_second": self.tokens_per_second}

    def picture(self, image: ImageRef, scale: float) -> Segment:
        render = self.visuals.picture(image, scale)
        return GridSegment(self.markers, self.visuals.grid(render), PICTURES, (render,))

    def video(self, clip: Clip, random: Random, scale: float) -> Iterator[Piece | Segment]:
        frames, times = self.visuals.frames(clip, random, scale)
        group = self.patches.frames
        missing = -len(frames) % group  # The last frame is repeated to fill the last group.
        renders = [replace(f, output=VIDEOS, is_video_frame=True) for f in frames + frames[-1:] * missing]
        video = Video(
            frames=tuple(renders),
            times=tuple(times + times[-1:] * missing),
            grid=self.visuals.grid(renders[0], len(renders) // group),
            seconds_per_group=group * clip.duration / len(frames),
        )
        return self.video_parts(video)

    def video_parts(self, video: Video) -> Iterator[Piece | Segment]:
        yield VideoSegment(self.markers, video.grid, VIDEOS, video.frames, opens=video)

    def token_entries(self, samples: Sequence[Sequence[Segment]], sequences: int) -> dict[str, Integers]:
        placed = place_segments(samples)
        lengths = [length_of(sample) for sample in samples]
        ids, types = np.zeros((2, sum(lengths)), np.int64)
        for segment, start, _ in placed:
            stop = start + segment.length
            if isinstance(segment, GridSegment):
                ids[start], ids[stop - 1] = segment.markers
                ids[start + 1 : stop - 1] = self._pad_ids[segment.output]
                types[start + 1 : stop - 1] = _TOKEN_TYPES[segment.output]
            elif isinstance(segment, TextSegment):
                ids[start:stop] = segment.ids
        # The model finds the border between two samples where this first row of positions starts again.
        indexes_in_sample = np.concatenate([np.arange(length) for length in lengths])
        positions = np.vstack([indexes_in_sample, rope_positions(placed)])
        return {
            "input_ids": ids.reshape(sequences, -1),
            "position_ids": positions.reshape(4, sequences, -1),
            "mm_token_type_ids": types.reshape(sequences, -1),
        }

    def pixel_entries(
        self, segments: Sequence[Segment], pixels: Pixels, device: torch.device
    ) -> dict[str, Any]:
        entries = {}
        if pictures := [s for s in segments if isinstance(s, GridSegment) and s.output == PICTURES]:
            entries["pixel_values"] = self._with_blanks(pictures, pixels.get(PICTURES), device)
            entries["image_grid_thw"] = self._patch_grids([picture.grid for picture in pictures])
        if videos := [s.opens for s in segments if isinstance(s, VideoSegment) and s.opens]:
            entries |= self.video_entries(videos, pixels[VIDEOS])
        return entries

    def video_entries(self, videos: Sequence[Video], patches: torch.Tensor) -> dict[str, torch.Tensor]:
        grids = self._patch_grids([video.grid for video in videos])
        return {"pixel_values_videos": patches, "video_grid_thw": grids}

    def read_tokens(
        self, batch: Mapping[str, Any], sequence: int
    ) -> tuple[Integers, Integers, dict[str, Integers]]:
        indexes_in_sample, *axes = as_array(batch["position_ids"][:, sequence])
        kinds = as_array(batch["mm_token_type_ids"][sequence]).copy()  # TokenKind has the same numbers.
        return kinds, indexes_in_sample, dict(zip(("time", "row", "column"), axes, strict=True))

    def read_pixels(self, batch: Mapping[str, Any], output: str) -> list[torch.Tensor]:
        if output == VIDEOS:
            return [batch["pixel_values_videos"]]
        pictures = batch["pixel_values"].split(batch["image_grid_thw"].prod(1).tolist())
        return [picture for picture in pictures if picture.any()]

    def _patch_grids(self, grids: Sequence[Grid]) -> torch.Tensor:
        return torch.tensor(grids) * torch.tensor([1, self.patches.merge, self.patches.merge])

    def _with_blanks(
        self, pictures: Sequence[GridSegment], rendered: torch.Tensor | None, device: torch.device
    ) -> torch.Tensor:
        if rendered is not None and all(picture.renders for picture in pictures):
            return rendered
        patches_per_token = self.patches.merge**2
        blank = torch.zeros(patches_per_token, self.patches.row_length, dtype=self._pixel_type, device=device)
        counts = [patches_per_token * picture.grid.tokens for picture in pictures if picture.renders]
        real = iter(() if rendered is None else rendered.to(device).split(counts))
        return torch.cat([next(real) if picture.renders else blank for picture in pictures])


def _saved_tokens_per_second(files: ModelFiles) -> float | None:
    vision = files.config.get("vision_config")
    rate = None if vision is None else vision.get("tokens_per_second", _DEFAULT_TOKENS_PER_SECOND)
    if rate is not None and not (isinstance(rate, int | float) and 0 < rate <= 1000):
        raise RecipeError(f"{files.location}: tokens_per_second must be from 0 to 1000, not {rate!r:.40}")
    return rate
