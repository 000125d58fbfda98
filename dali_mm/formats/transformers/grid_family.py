"""What the families share whose pictures are grids of merged patches, with RoPE positions on three axes."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.readback import Integers, as_array
from dali_mm.core.render import PICTURES, Patches, Render
from dali_mm.core.segments import Segment, TextSegment
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.formats.common.pictures import require_one_size
from dali_mm.formats.common.sequence import (
    Grid,
    GridSegment,
    as_indexes,
    indexes_in_samples,
    length_of,
    place_segments,
    rope_positions,
)
from dali_mm.formats.common.visuals import Visuals
from dali_mm.formats.transformers.family import VIDEOS, Family, SegmentLists, segments_in
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.processor import Processor, saved_image_processor, wrap_processor_errors
from dali_mm.geometry.camera import Size
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.text.pieces import Piece

_TOKEN_TYPES = {PICTURES: 1, VIDEOS: 2}


class GridTokens(NamedTuple):
    """The tokens with which a model marks its pictures and videos."""

    markers: tuple[int, int]
    """The ids that open and close a grid."""
    slot_ids: Mapping[str, int]
    """The id that fills a grid, by the output that holds its pixels."""
    media_markers: Mapping[str, str]
    structural: Collection[str]


@dataclass(frozen=True, slots=True)
class Video:
    """The frames sampled from a video. Each group of consecutive frames shares one set of patches."""

    frames: tuple[Render, ...]
    times: tuple[float, ...]
    grid: Grid
    seconds_per_group: float


@dataclass(frozen=True, slots=True)
class VideoSegment(GridSegment):
    """A grid of tokens for a whole video, or for some of its frames."""

    video: Video | None = None
    """The whole video if this is its first segment, and None in any later segment."""


class GridFamily(Family):
    """A family whose batches hold flat patches and the sizes of their grids."""

    needs_processor: ClassVar[bool] = False
    blank_picture: GridSegment

    uses_tokens_per_second = False
    takes_mixed_batches: ClassVar[bool] = True
    """Whether the model can take pictures and videos in one batch."""

    def __init__(self, files: ModelFiles, recipe: ResolvedRecipe, tokenizer: Tokenizer, options: Any) -> None:
        super().__init__(files, recipe, tokenizer, options)
        if options.tokens_per_second and not self.uses_tokens_per_second:
            self.report(
                "unused format.tokens_per_second",
                f"format.tokens_per_second: it has no effect on the family {self.name}.",
            )
        if options.image_processor:
            raise RecipeError(
                f"format.image_processor: the family {self.name} takes its sizes from the section images"
            )
        self.tokens = self.read_markers(tokenizer)
        self.media_markers, self.structural_tokens = self.tokens.media_markers, self.tokens.structural
        self.processor = self.load_processor() if self.needs_processor else None
        if not self.processor:
            self.padding_id = tokenizer.controls.turn_end
        self.visuals = self.read_visuals()
        self.patches = self.visuals.patches
        self.blank_picture = GridSegment(self.tokens.markers, Grid(1, 1, 1), PICTURES)
        self._pixel_type = pixel_type(recipe.outputs)

    @abstractmethod
    def read_visuals(self) -> Visuals:
        """Returns the settings for pictures and videos."""

    @abstractmethod
    def read_markers(self, tokenizer: Tokenizer) -> GridTokens:
        """Returns the tokens that mark pictures and videos."""

    def resume_key(self) -> dict[str, Any]:
        """Returns the picture and video settings that a saved state must agree with."""
        return self.visuals.resume_key()

    def picture_parts(self, image: ImageRef, scale: float, pictures: int) -> list[Piece | Segment]:
        """Returns the grid segment of a picture, with about ``scale`` times its usual number of tokens."""
        render = self.visuals.picture(image, scale)
        return [GridSegment(self.tokens.markers, self.visuals.grid(render), PICTURES, (render,))]

    def picture_size(self, image: ImageRef, scale: float) -> Size:
        """Returns the size to which the picture is resized."""
        return self.visuals.picture(image, scale).view.size

    def plain_pipeline_patches(self) -> Patches:
        """Returns the patch layout. Raises ``RecipeError`` unless the recipe gives pictures one size."""
        require_one_size(self.recipe)
        return self.patches

    def require_video(self) -> None:
        """Raises ``DataError`` if the model's processor would not treat frames as it treats pictures."""
        if key := self.files.video_conflict:
            message = (
                f"the row has a video, but the video and image processors of {self.files.location} differ in"
            )
            raise DataError(f"{message} {key}", Reason.UNSUPPORTED)

    def frames(self, clip: Clip, random: Random, scale: float) -> tuple[list[Render], list[float]]:
        """Samples frames from a video, and returns their renders and their times in seconds."""
        return self.visuals.frames(clip, random, scale)

    def video(self, clip: Clip, random: Random, scale: float) -> Iterator[Piece | Segment]:
        """Samples a video's frames, groups them, and returns the parts that ``video_parts`` makes."""
        frames, times = self.frames(clip, random, scale)
        group_size = self.patches.frames
        missing = -len(frames) % group_size  # The last frame is repeated to fill the last group.
        renders = [
            replace(frame, output=VIDEOS, is_video_frame=True) for frame in frames + frames[-1:] * missing
        ]
        video = Video(
            frames=tuple(renders),
            times=tuple(times + times[-1:] * missing),
            grid=self.visuals.grid(renders[0], len(renders) // group_size),
            seconds_per_group=self.visuals.seconds_per_group(clip, len(frames)),
        )
        return self.video_parts(video)

    def video_parts(self, video: Video) -> Iterator[Piece | Segment]:
        """Yields one segment for the whole video. Some families override this method."""
        yield VideoSegment(self.tokens.markers, video.grid, VIDEOS, video.frames, video=video)

    def frame_groups(self, video: Video) -> Iterator[tuple[VideoSegment, tuple[float, ...]]]:
        """Yields a segment for each group of a video's frames, with the times of those frames."""
        grid = video.grid._replace(frames=1)
        for first in range(0, len(video.frames), self.patches.frames):
            group = slice(first, first + self.patches.frames)
            whole = video if first == 0 else None
            yield (
                VideoSegment(self.tokens.markers, grid, VIDEOS, video.frames[group], video=whole),
                video.times[group],
            )

    def in_one_call(
        self, sequences: Sequence[SegmentLists], pixels: Pixels, *, is_required: bool
    ) -> tuple[Sequence[SegmentLists], Pixels]:
        """Turns the videos of a batch that also has pictures into pictures of several frames.

        The model encodes both alike, and the grids keep their positions, so the logits stay the same.
        """
        if VIDEOS not in pixels or (self.takes_mixed_batches and not is_required):
            return sequences, pixels
        grids = segments_in([sample for samples in sequences for sample in samples], GridSegment)
        if all(grid.output == VIDEOS for grid in grids):
            return sequences, pixels
        rendered = [grid for grid in grids if grid.renders]
        parts = {
            output: iter(
                patches.split([self._patch_count(grid) for grid in rendered if grid.output == output])
            )
            for output, patches in pixels.items()
        }
        joined = torch.cat([next(parts[grid.output]) for grid in rendered])
        return [[[*map(_as_picture, sample)] for sample in samples] for samples in sequences], {
            PICTURES: joined
        }

    def copies_pixels(self, sequences: int) -> bool:
        """Returns whether the patches of pictures and videos must be joined even on one rank."""
        return not self.takes_mixed_batches

    def token_entries(self, samples: SegmentLists, sequences: int) -> dict[str, Integers]:
        """Returns ``input_ids``, ``mm_token_type_ids`` and ``position_ids`` [4, sequences, length]."""
        placed = place_segments(samples)
        lengths = [length_of(sample) for sample in samples]
        ids, types = np.zeros((2, sum(lengths)), np.int64)
        for segment, start, _ in placed:
            stop = start + segment.length
            if isinstance(segment, GridSegment):
                ids[start], ids[stop - 1] = segment.markers
                ids[start + 1 : stop - 1] = self.tokens.slot_ids[segment.output]
                types[start + 1 : stop - 1] = _TOKEN_TYPES[segment.output]
            elif isinstance(segment, TextSegment):
                ids[start:stop] = as_indexes(segment.ids)
        # The model finds the boundary between two samples where this first row of positions restarts at 0.
        indexes_in_sample = indexes_in_samples(lengths)
        positions = np.vstack([indexes_in_sample, rope_positions(placed)])
        return {
            "input_ids": ids.reshape(sequences, -1),
            "position_ids": positions.reshape(4, sequences, -1),
            "mm_token_type_ids": types.reshape(sequences, -1),
        }

    def media_entries(self, sequences: SegmentLists, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the patches and grid sizes of the pictures and videos among the segments."""
        entries = {}
        pictures = [segment for segment in segments_in(sequences, GridSegment) if segment.output == PICTURES]
        if pictures:
            entries["pixel_values"] = self._with_blanks(pictures, pixels.get(PICTURES), device)
            entries["image_grid_thw"] = self.patch_grids([picture.grid for picture in pictures])
        videos = [segment.video for segment in segments_in(sequences, VideoSegment) if segment.video]
        if videos:
            entries |= self.video_entries(videos, pixels[VIDEOS])
        return entries

    def video_entries(self, videos: Sequence[Video], patches: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns ``pixel_values_videos`` and ``video_grid_thw``."""
        grids = self.patch_grids([video.grid for video in videos])
        return {"pixel_values_videos": patches, "video_grid_thw": grids}

    def token_kinds(self, batch: Mapping[str, Any], sequence: int) -> Integers:
        """Tells the kind of each token by its id. The numbers of ``TokenKind`` are the model's own."""
        ids, slots = as_array(batch["input_ids"][sequence]), self.tokens.slot_ids
        return np.select([ids == slots[output] for output in _TOKEN_TYPES], [*_TOKEN_TYPES.values()])

    def read_media(
        self, batch: Mapping[str, Any], sequences: SegmentLists, output: str
    ) -> list[torch.Tensor]:
        """Reads one output's patches back for a preview, without any blank pictures."""
        if output == VIDEOS and "pixel_values_videos" in batch:
            return [batch["pixel_values_videos"]]
        grids = segments_in(sequences, GridSegment)
        if "pixel_values_videos" in batch:
            grids = [grid for grid in grids if grid.output == PICTURES]
        parts = zip(grids, batch["pixel_values"].split([*map(self._patch_count, grids)]), strict=True)
        return [patches for grid, patches in parts if grid.renders and grid.output == output]

    def processor_inputs(self, messages: list[dict[str, Any]], size: Size) -> Mapping[str, Any]:
        """Returns what the processor makes of the conversation, or at least of its picture.

        A listed model that needs no processor may have the tokenizer and the template of another, so only its
        picture is compared. A picture whose size the recipe sets is resized before the processor gets it.
        """
        part, settings = messages[0]["content"][0], {}
        if self.recipe.images.model_fields_set:
            part["image"], settings = (
                part["image"].resize(size, Image.Resampling.BICUBIC),
                {"do_resize": False},
            )
        if self.processor:
            return self.processor.inputs(messages, **settings)
        if not self.files.image:
            return {}
        try:
            with wrap_processor_errors(self.files, self.name):
                if self.is_listed or self.recipe.tokenizer == "bytes":
                    return dict(
                        saved_image_processor(self.files)(part["image"], return_tensors="pt", **settings)
                    )
                return Processor(self.files, self.name, self.options).inputs(messages, **settings)
        except RecipeError as error:
            self.report("no self-check", f"The batches are not compared with the processor's: {error}")
            return {}

    def patch_grids(self, grids: Sequence[Grid]) -> torch.Tensor:
        """Returns the sizes of the grids in patches, as [grids, 3]."""
        return torch.tensor(grids) * torch.tensor([1, self.patches.merge, self.patches.merge])

    def _with_blanks(
        self, pictures: Sequence[GridSegment], rendered: torch.Tensor | None, device: torch.device
    ) -> torch.Tensor:
        """Returns the patches of all pictures in order, with zeros inserted for each blank picture."""
        if rendered is not None and all(picture.renders for picture in pictures):
            return rendered
        shape = self._patch_count(self.blank_picture), self.patches.values_per_patch
        blank = torch.zeros(shape, dtype=self._pixel_type, device=device)
        counts = [self._patch_count(picture) for picture in pictures if picture.renders]
        real = iter(() if rendered is None else rendered.to(device).split(counts))
        return torch.cat([next(real) if picture.renders else blank for picture in pictures])

    def _patch_count(self, segment: GridSegment) -> int:
        return segment.grid.tokens * self.patches.merge**2


def _as_picture(segment: Segment) -> Segment:
    return replace(segment, output=PICTURES, video=None) if isinstance(segment, VideoSegment) else segment
