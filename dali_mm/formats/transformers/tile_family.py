"""What the families share whose pictures are squares of one size, and whose tokens have plain positions."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from random import Random
from typing import Any, ClassVar

import numpy as np
import torch

from dali_mm.core.format import LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.readback import Integers, TokenKind, as_array
from dali_mm.core.render import PICTURES, Patches, Render
from dali_mm.core.segments import Segment, TextSegment
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.common.fitting import Fit, stretched
from dali_mm.formats.common.processor_settings import PixelSettings
from dali_mm.formats.common.sequence import indexes_in_samples, joined, length_of
from dali_mm.formats.common.video_frames import ProcessorSampler
from dali_mm.formats.transformers.family import Family, SegmentLists
from dali_mm.formats.transformers.media_text import MediaText, MediaTokens
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.tiles import Layout, TileSegment, shape_only_array, tile_segments
from dali_mm.geometry.camera import Size
from dali_mm.recipe.options import unknown
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.text.pieces import Piece
from dali_mm.util.overriding import replaced

_CACHED_LAYOUTS = 1024
_SMALLEST_SCALE, _SMALLEST_LIMITED_SCALE, _SCALE_STEP = 1e-6, 1e-3, 0.9


class TileFamily(Family):
    """A family that takes its settings, its chat template and its tokens from the model's own processor.

    A subclass says how a picture of a given size is cut into tiles. The processor then writes the tokens that
    stand for those tiles, without seeing any pixel.
    """

    takes_video = False
    settings_type: ClassVar[type[PixelSettings]] = PixelSettings
    """The settings of the image processor that the family follows."""

    def __init__(self, files: ModelFiles, recipe: ResolvedRecipe, tokenizer: Tokenizer, options: Any) -> None:
        super().__init__(files, recipe, tokenizer, options)
        for key in options.image_processor:
            if key not in self.settings_type.model_fields:
                known = sorted(self.settings_type.model_fields)
                raise RecipeError(f"format.image_processor: {unknown('setting', key, known)}")
        self.processor = processor = self.load_processor()
        self.settings: Any = self.settings_type.parse(processor.image_settings, files.unusable_settings)
        self.takes_video = self.takes_video and processor.video_processor is not None
        self.side = self.tile_side()
        self.patches = Patches(self.side, merge=1, frames=1)
        self.media_markers = {"image": processor.hf.image_token}
        if self.takes_video:
            self.media_markers["video"] = processor.hf.video_token
            self.frame_choice = self.new_frame_choice(processor.video_processor)
            where = f"{files.location}: its video processor's settings cannot be used"
            self.video_settings = PixelSettings.parse(processor.video_processor.to_dict(), where)
        self.slot_ids = [tokenizer.add_control(token) for token in self.slot_tokens()]
        self.media_text = MediaText(processor.hf.tokenizer, self.slot_tokens(), tuple(tokenizer.specials))
        self._pixel_type = pixel_type(recipe.outputs)
        self._cached_layout = lru_cache(_CACHED_LAYOUTS)(self._layout_and_tokens)
        blank, tokens = self._cached_layout(Size(2 * self.side, self.side), _SMALLEST_SCALE, True)
        self.blank_picture = TileSegment(tokens.ids, (), self._tile_count(blank), blank)
        large, large_tokens = self._cached_layout(Size(4 * self.side, 4 * self.side), 1, True)
        self._varies_size = (
            self._cached_layout(Size(4 * self.side, 4 * self.side), _SMALLEST_SCALE, True)[0].resized
            != large.resized
        )
        self._refuse_unused_keys(options)
        self._max_pixels = recipe.images.max_pixels if recipe.images.model_fields_set else None
        marker_ids = {*tokens.ids, *large_tokens.ids}
        self.structural_tokens = {token for token, id_ in tokenizer.specials.items() if id_ in marker_ids} | {
            *self.media_markers.values(),
            *re.findall(self.media_text.controls, self.chat_template or ""),
        }

    def tile_side(self) -> int:
        """Returns the side of a tile in pixels."""
        return int(self.settings.size.square_side)

    @abstractmethod
    def layout(self, size: Size, scale: float, is_alone: bool) -> Layout:
        """Returns the layout of a picture, with about ``scale`` times its usual tiles if the model allows it.

        ``is_alone`` says whether it is the only picture of its sample.
        """

    def slot_tokens(self) -> tuple[str, ...]:
        """Returns the token that the model replaces by a picture's features, and any other for a video's."""
        return (self.processor.hf.image_token,)

    def new_frame_choice(self, video_processor: Any) -> ProcessorSampler:
        """Returns what chooses the frames of videos."""
        return ProcessorSampler(video_processor, self.recipe.videos)

    def require_patch_size(self) -> None:
        """Raises ``RecipeError`` if the processor was saved without the key from which it counts tokens."""
        if self.processor.hf.patch_size is None:
            raise RecipeError(
                f"{self.files.location}: its processor_config.json has no patch_size, so the number of a "
                "picture's tokens is unknown"
            )

    def resume_key(self) -> dict[str, Any]:
        """Returns the settings for pictures and videos, and the number of tokens of the smallest picture."""
        return {
            "image_processor": self.settings.resume_key(),
            "tokens of a picture": self.blank_picture.length,
            **({"max_pixels": self._max_pixels} if self._max_pixels else {}),
            "videos": self.frame_choice.options.model_dump() if self.takes_video else None,
        }

    def parts(self, pieces: Sequence[Piece], context: LayoutContext) -> list[Piece | Segment]:
        """Returns the conversation's parts, and reports any size that the row gives for one of its media."""
        for piece in pieces:
            overrides = piece.value.overrides if isinstance(piece.value, ImageRef | Clip) else None
            if overrides and self._varies_size and isinstance(piece.value, ImageRef):
                overrides = overrides._replace(max_pixels=None)
            if overrides and any(overrides._replace(fps=None, min_frames=None, max_frames=None)):
                message = f"the row gives a size for a picture or video, which {self.name} cannot follow"
                context.notices.append(Notice("a part's own size", message))
                break
        if self.takes_video and any(isinstance(piece.value, Clip) for piece in pieces):
            side = self.video_settings.size.square_side
            if side not in (None, self.side):
                message = (
                    f"the video processor's size is {side}, but frames get the model's {self.side} pixels"
                )
                context.notices.append(Notice("the video processor's size", message))
        return super().parts(pieces, context)

    def picture_parts(self, image: ImageRef, scale: float, pictures: int) -> Iterable[Piece | Segment]:
        """Returns the segment of a picture, and the text that the processor puts around it."""
        layout, tokens = self._limited_layout(image, scale, pictures == 1)
        renders = tuple([self.render(image, placement, self.settings) for placement in layout.placements])
        return tokens.around(TileSegment(tokens.ids, renders, self._tile_count(layout), layout, pictures))

    def picture_size(self, image: ImageRef, scale: float) -> Size:
        """Returns the size to which the whole picture is resized, before any cropping, padding or tiling."""
        return self._limited_layout(image, scale, True)[0].resized

    def render(
        self, image: ImageRef, placement: Fit, settings: PixelSettings, output: str = PICTURES
    ) -> Render:
        """Returns the render that places a picture or a frame, and cuts the result into tiles."""
        return Render(
            image,
            placement.view,
            settings.filter,
            settings.normalisation,
            patches=self.patches,
            output=output,
            canvas=placement.canvas,
            via=placement.via,
        )

    def video(self, clip: Clip, random: Random, scale: float) -> Iterable[Piece | Segment]:
        """Returns the segment of a video, with about ``scale`` times its usual frames."""
        return self.frame_tiles(
            clip, self.frame_choice.thinned(self.frame_choice.indexes(clip, random), scale)
        )

    def frame_tiles(self, clip: Clip, indexes: list[int], output: str = PICTURES) -> list[Piece | Segment]:
        """Returns the segment that has a tile for each of the frames, and the text around it."""
        text = self.processor.hf.replace_video_token(self.video_inputs(clip, indexes), 0)
        tokens = self.media_text.tokens(text)
        frames = [clip.frame(index) for index in indexes]
        renders = tuple(
            self.render(frame, self.frame_placement(clip, frame.size), self.video_settings, output)
            for frame in frames
        )
        return tokens.around(TileSegment(tokens.ids, renders, len(renders), output=output))

    def frame_placement(self, clip: Clip, size: Size) -> Fit:
        """Returns how a frame, which is read at ``size``, becomes a tile."""
        return stretched(size, Size(self.side, self.side))

    def video_inputs(self, clip: Clip, indexes: list[int]) -> dict[str, Any]:
        """Returns those outputs of the video processor from which the processor derives a video's tokens."""
        return {"pixel_values_videos": shape_only_array(1, len(indexes), 3, self.side, self.side)}

    def token_entries(self, samples: SegmentLists, sequences: int) -> dict[str, Integers]:
        """Returns ``input_ids``, and ``position_ids`` that restart at 0 in each sample."""
        with_ids = TextSegment, TileSegment
        ids = joined([part.ids for sample in samples for part in sample if isinstance(part, with_ids)])
        positions = indexes_in_samples([*map(length_of, samples)])
        return {"input_ids": ids.reshape(sequences, -1), "position_ids": positions.reshape(sequences, -1)}

    def media_entries(self, sequences: SegmentLists, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the entries that ``tile_entries`` makes of the tiles in the output ``PICTURES``."""
        in_sequences = [tile_segments([segments]) for segments in sequences]
        segments = tile_segments(sequences)
        if not segments:
            return {}
        shape = 3, self.side, self.side
        if all(segment.renders for segment in segments):
            return self.tile_entries(pixels[PICTURES].view(-1, *shape), in_sequences)
        counts = [segment.tiles for segment in segments if segment.renders]
        real = iter(pixels[PICTURES].to(device).view(-1, *shape).split(counts) if counts else ())
        # Blank tiles hold ones, because Idefics3 takes a tile of zeros for padding and leaves it out.
        blank = torch.ones(1, *shape, dtype=self._pixel_type, device=device)
        tiles = [next(real) if part.renders else blank.expand(part.tiles, *shape) for part in segments]
        return self.tile_entries(torch.cat(tiles), in_sequences)

    def tile_entries(self, tiles: torch.Tensor, sequences: list[list[TileSegment]]) -> dict[str, Any]:
        """Returns the batch entries for the tiles [tiles, 3, side, side] of each sequence's segments."""
        return {"pixel_values": tiles}

    def read_tiles(self, batch: Mapping[str, Any], sequences: list[list[TileSegment]]) -> list[torch.Tensor]:
        """Undoes ``tile_entries``: returns the tiles of each segment."""
        return list(batch["pixel_values"].split([segment.tiles for segment in tile_segments(sequences)]))

    def read_media(
        self, batch: Mapping[str, Any], sequences: SegmentLists, output: str
    ) -> list[torch.Tensor]:
        """Returns the tiles of each picture and video for a preview, without any blank pictures."""
        in_sequences = [tile_segments([segments], output) for segments in sequences]
        tiles = zip(tile_segments(sequences, output), self.read_tiles(batch, in_sequences), strict=True)
        return [segment_tiles for segment, segment_tiles in tiles if segment.renders]

    def token_kinds(self, batch: Mapping[str, Any], sequence: int) -> Integers:
        """Tells the kind of each token by its id."""
        ids = as_array(batch["input_ids"][sequence])
        kinds = np.full_like(ids, TokenKind.TEXT)
        for slot_id, kind in zip(self.slot_ids, (TokenKind.PICTURE, TokenKind.VIDEO), strict=False):
            kinds[ids == slot_id] = kind
        return kinds

    def plain_pipeline_patches(self) -> Patches:
        """Raises ``RecipeError``, since pictures differ in their number of tiles."""
        raise RecipeError(
            f"format: the family {self.name} tiles or pads pictures according to their size, but a plain "
            "pipeline needs them all to have one shape"
        )

    def processor_inputs(self, messages: list[dict[str, Any]], size: Size) -> Mapping[str, Any]:
        """Returns what the processor makes of the conversation, which knows nothing of ``images``."""
        return self.processor.inputs(messages)

    def check(self, compare: Callable[[str], None]) -> None:
        """Compares with the processor, without the recipe's limit on pixels."""
        with replaced(self, _max_pixels=None):
            super().check(compare)

    def _limited_layout(self, image: ImageRef, scale: float, is_alone: bool) -> tuple[Layout, MediaTokens]:
        """Returns the largest layout within the limit on pixels, or else the smallest that the model has."""
        most = (image.overrides and image.overrides.max_pixels) or self._max_pixels
        layout, tokens = self._cached_layout(image.size, scale, is_alone)
        while most and math.prod(layout.resized) > most and scale > _SMALLEST_LIMITED_SCALE:
            scale *= _SCALE_STEP
            layout, tokens = self._cached_layout(image.size, scale, is_alone)
        return layout, tokens

    def _layout_and_tokens(self, size: Size, scale: float, is_alone: bool) -> tuple[Layout, MediaTokens]:
        layout = self.layout(size, scale, is_alone)
        return layout, self.media_text.tokens(self.processor.hf.replace_image_token(layout.image_inputs, 0))

    def _tile_count(self, layout: Layout) -> int:
        sizes = [canvas.size if canvas else view.size for view, canvas, _ in layout.placements]
        return sum([size.width * size.height for size in sizes]) // self.side**2

    def _refuse_unused_keys(self, options: Any) -> None:
        unused = [
            f"images.{key}"
            for key in sorted(self.recipe.images.model_fields_set)
            if key != "max_pixels" or not self._varies_size
        ]
        sampling_keys = {"sampling", "fps", "frames"} if self.takes_video else {"sampling"}
        unused += [f"videos.{key}" for key in sorted(self.recipe.videos.model_fields_set - sampling_keys)]
        if not self.takes_video and self.recipe.videos.sampling != "even":
            unused.append("videos.sampling")
        if options.tokens_per_second:
            unused.append("format.tokens_per_second")
        if unused:
            raise RecipeError(
                f"{unused[0]}: the family {self.name} has no use for it, so remove it; the sizes of its "
                "pictures are set under format.image_processor"
            )
