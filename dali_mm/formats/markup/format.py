"""One markup row in each sequence, with square pictures, and video frames that the model pools in time.

A unit is a run of tokens that stands for one picture, or for several frames that are pooled into one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from pydantic import model_validator
from typing_extensions import Self

from dali_mm.core.format import Capacity, Format, FormatOptions, LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.readback import SequenceReadback, TokenKind
from dali_mm.core.render import CLIP, PICTURES, Patches, Render
from dali_mm.core.sample import Sample
from dali_mm.core.segments import IGNORED, Segment, TextSegment
from dali_mm.core.step import Item, Sequences, Shape
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.common.sequence import text_segment
from dali_mm.formats.common.squares import Squares
from dali_mm.formats.common.video_frames import spread
from dali_mm.formats.markup.patterns import Pattern, unit_tokens
from dali_mm.formats.markup.processors import squares_of
from dali_mm.geometry.camera import Size
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sections import Count, Length, Side
from dali_mm.text.tokenizer import encode_with_controls

_PICTURE_ID = -1
_DEFAULT_TOKENS = 32768
_DEFAULT_SIDE = 336


class PaddedOptions(FormatOptions):
    """The recipe keys of ``format: padded``."""

    processor: Any = None
    """Pictures are resized and normalised as by this Hugging Face image processor, which must make square
    pictures. Give its folder, its name or the object itself."""
    size: Side | None = None
    """Without a `processor`, pictures are resized and cropped as in CLIP, to a square of this many pixels on
    each side. The default is 336."""
    image_tokens: Length = 576
    """The image encoder gives this many tokens for a picture, before `spatial_pooling`."""
    spatial_pooling: Count | None = None
    """The model's projector pools each square block of tokens into one token, and this is the block's side in
    tokens. By default there is no pooling."""
    max_frames: Count | None = None
    """A video keeps at most this many frames, which are spread evenly. By default it keeps all."""
    max_units: Count = 64
    """A video with more frames than this has its frames pooled in time, into this many groups at most."""
    image_pattern: str = "<image>"
    """This text is written for each picture. `<image>` stands for the picture's tokens, and `{}` for its
    number among the row's pictures and videos, counted from 0."""
    frame_pattern: str = "<frame>"
    """This text is written for each video frame. `<frame>` stands for the frame's tokens, `{}` for its number
    counted from 0, `<TIMEIDX>` for its time in whole seconds, and `<TIMESTAMP>` for its time as HH:MM:SS."""
    padding_side: Literal["left", "right"] = "right"
    """Shorter sequences are padded on this side."""
    compact_id: int | None = None
    """Adds the batch keys `compact_input_ids` and `compact_labels`, in which one token with this id stands
    for all tokens of a picture or of a group of frames. It also adds `frame_number` and `tokens_per_unit`."""
    eos_id: int | None = None
    """This id is used as the end token. By default the tokenizer's end token is used."""
    pad_id: int | None = None
    """This id is used for padding. By default the tokenizer's padding token is used, or else the end
    token."""
    blank_size: Side | None = None
    """A batch without pictures gets one picture of zeros, and `batch_image_size` reports this many pixels as
    its original width and height. The default is the side of the square pictures."""

    @model_validator(mode="after")
    def _each_pattern_has_its_placeholder(self) -> Self:
        for key, placeholder in (("image_pattern", "<image>"), ("frame_pattern", "<frame>")):
            if getattr(self, key).count(placeholder) != 1:
                raise ValueError(f"{key} must hold {placeholder} once, not {getattr(self, key)!r}")
        if self.processor is not None and self.size:
            raise ValueError("give processor or size, not both")
        return self


@dataclass(frozen=True, slots=True)
class _Picture(Segment):
    """A picture or a video frame.

    If it has tokens, it starts a unit. If it has none, it is pooled into the preceding unit.
    """

    renders: tuple[Render, ...] = ()
    length: int = 0
    video_frames: int | None = None
    """For the first frame of a video, the number of frames that the video keeps."""

    @property
    def images(self) -> int:
        return int(self.length > 0)


class Padded(Format):
    """Puts each markup row into its own sequence, and pads the sequences to the longest.

    With ``for_prompts``, batches have neither labels nor an end token. With ``control_tokens``, text that
    spells a control token stands for that token.
    """

    options_type = PaddedOptions
    options: PaddedOptions
    keeps_whole_text = True
    source_kinds = ("markup",)
    uses = (
        "tokenizer",
        "packing.max_tokens",
        "packing.max_sample_tokens",
        "packing.max_sample_images",
        "packing.max_pixels",
        "packing.rows",
        "packing.too_long",
        "outputs.pixels",
    )
    ignores = ("views", "colour", "outputs.omit", "videos", "images.min_pixels", "images.max_pixels")
    computes_with_pixels = False
    has_blank_filler = True
    is_blank_filler_safe = False

    def __init__(
        self,
        recipe: ResolvedRecipe,
        tokenizer: Tokenizer,
        *,
        for_prompts: bool = False,
        control_tokens: bool = False,
    ) -> None:
        super().__init__(recipe, tokenizer)
        options = self.options
        self._for_prompts, self._control_tokens = for_prompts, control_tokens
        end_id = tokenizer.standard_ids.end if options.eos_id is None else options.eos_id
        if end_id is None:
            raise RecipeError("format.eos_id: this key must be set, since the tokenizer has no end token")
        self._end_id = end_id
        self._pad_id = next(
            id_ for id_ in (options.pad_id, tokenizer.standard_ids.pad, end_id) if id_ is not None
        )
        if options.processor is None:
            side = options.size or _DEFAULT_SIDE
            self._squares = Squares(side, "cubic", CLIP, side)
        else:
            self._squares = squares_of(options.processor, recipe.folder)
        self._unit_tokens = unit_tokens(options.image_tokens, options.spatial_pooling)
        is_plain = (options.image_pattern, options.frame_pattern) == ("<image>", "<frame>")
        self._image_pattern = Pattern.of(options.image_pattern, "<image>", line_break=is_plain)
        self._frame_pattern = Pattern.of(options.frame_pattern, "<frame>", line_break=is_plain)
        self.capacity = Capacity.of(recipe.packing, _DEFAULT_TOKENS, is_packed=False, can_shrink=True)

    def resume_key(self) -> dict[str, Any]:
        """Returns the options, with the processor replaced by the picture settings that it gave."""
        settings = self.options.model_dump(exclude={"name", "processor"})
        return settings | {"pictures": self._squares.resume_key()}

    def lay_out(self, sample: Sample, context: LayoutContext) -> list[Segment]:
        """Returns a row's segments, with each picture and frame inside the text of its pattern."""
        segments: list[Segment] = []
        element_number = 0
        for turn in sample.turns:
            for part in turn.parts:
                if isinstance(part, str):
                    segments.append(text_segment(self._encode(part), turn.loss))
                    continue
                if isinstance(part, ImageRef):
                    picture = _Picture((self._squares.render(part),), self._unit_tokens)
                    segments += self._between(
                        picture, *self._image_pattern.filled(element_number, element_number)
                    )
                elif isinstance(part, Clip):
                    segments += self._frames(part, context.scale)
                element_number += 1
        if not self._for_prompts:
            segments.append(text_segment((self._end_id,), has_loss=True))
        return segments

    def collate(self, sequences: Sequences, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the padded token tensors, the stacked pictures and the entries that describe those."""
        items = [item for (item,) in sequences]
        return self._entries([item.segments for item in items], items, pixels, device)

    def blank_filler(
        self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]
    ) -> dict[str, Any]:
        """Returns a batch with one end token, one picture of zeros and no loss."""
        return self._entries([[TextSegment((self._end_id,))]], (), {}, device)

    def plain_pipeline_patches(self) -> Patches:
        """Returns the patch layout, in which each square picture is a single patch."""
        return self._squares.patches

    def read_sequences(self, batch: Mapping[str, Any], sequences: Sequences) -> list[SequenceReadback]:
        """Reads the batch's tokens back for a preview. An id of -1 is a picture's token."""
        readbacks = super().read_sequences(batch, sequences)
        for readback in readbacks:
            readback.kinds[(readback.ids == _PICTURE_ID) & (readback.samples >= 0)] = TokenKind.PICTURE
        return readbacks

    def read_pixels(self, batch: Mapping[str, Any], sequences: Sequences, output: str) -> list[torch.Tensor]:
        """Returns the batch's stacked pictures and frames for a preview."""
        return [batch["images"]]

    def _encode(self, text: str) -> tuple[int, ...]:
        if self._control_tokens:
            return encode_with_controls(self.tokenizer, text)
        return self.tokenizer.encode(text)

    def _frames(self, clip: Clip, scale: float) -> Iterator[Segment]:
        full_count = min(len(clip.times), self.options.max_frames or len(clip.times))
        kept = spread(range(len(clip.times)), max(1, int(full_count * scale)), ends_on_last=True)
        frames_per_unit = math.ceil(len(kept) / self.options.max_units)
        for number, index in enumerate(kept):
            opens_unit = number % frames_per_unit == 0
            frame = _Picture(
                renders=(self._squares.render(clip.frame(index)),),
                length=self._unit_tokens if opens_unit else 0,
                video_frames=len(kept) if number == 0 else None,
            )
            texts = self._frame_pattern.filled(number, int(clip.times[index]), has_tokens=opens_unit)
            yield from self._between(frame, *texts)

    def _between(self, picture: _Picture, before: str, after: str) -> list[Segment]:
        """Returns the picture between the segments of the two texts."""
        first, last = (TextSegment(encode_with_controls(self.tokenizer, text)) for text in (before, after))
        return [first, picture, last]

    def _entries(
        self,
        samples: Sequence[Sequence[Segment]],
        items: Sequence[Item],
        pixels: Pixels,
        device: torch.device,
    ) -> dict[str, Any]:
        ids, labels = self._token_tensors(samples, _PICTURE_ID, None, device)
        pictures = [segment for sample in samples for segment in sample if isinstance(segment, _Picture)]
        kinds = ["I" if picture.length else "VI" for picture in pictures] or ["I"]
        elements = [list(_elements(item)) for item in items] or [[]]
        blank_side = self.options.blank_size or self._squares.side
        sizes = [size for sample in elements for _, element_sizes in sample for size in element_sizes]
        lengths = [sum(segment.length for segment in sample) for sample in samples]
        dtype = pixel_type(self.recipe.outputs)
        batch = {
            "input_ids": ids,
            "labels": labels,
            "attention_mask": self._padded([[1] * length for length in lengths], 0, device).bool(),
            "images": self._squares.stacked(pixels.get(PICTURES), dtype, device, blanks=1),
            "batch_image_patch": torch.ones(len(kinds), 2, dtype=torch.int64, device=device),
            "batch_image_size": torch.tensor(sizes or [Size(blank_side, blank_side)], device=device),
            "batch_mm_obj_type": kinds,
            "batch_mm_obj_image_aspect_ratio": ["square"] * len(kinds),
            "img_attention_mask_list": [],
        }
        if self.options.compact_id is None:
            return batch
        compact_ids, compact_labels = self._token_tensors(samples, self.options.compact_id, 1, device)
        return batch | {
            "compact_input_ids": compact_ids,
            "compact_labels": compact_labels,
            "frame_number": [[frames for frames, _ in sample] for sample in elements],
            "tokens_per_unit": [
                [segment.length for segment in sample if segment.images] for sample in samples
            ],
        }

    def _token_tensors(
        self,
        samples: Sequence[Sequence[Segment]],
        unit_id: int,
        unit_length: int | None,
        device: torch.device,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the padded ids and labels. The labels are None for prompts.

        Each unit is written as ``unit_id``, repeated ``unit_length`` times, or else once for each of its
        tokens.
        """
        all_ids, all_labels = [], []
        for sample in samples:
            ids: list[int] = []
            labels: list[int] = []
            for segment in sample:
                if isinstance(segment, TextSegment):
                    ids += segment.ids
                elif segment.length:
                    ids += [unit_id] * (unit_length or segment.length)
                labels += segment.labels or [IGNORED] * (len(ids) - len(labels))
            all_ids.append(ids)
            all_labels.append(labels)
        padded_labels = None if self._for_prompts else self._padded(all_labels, IGNORED, device)
        return self._padded(all_ids, self._pad_id, device), padded_labels

    def _padded(self, sequences: Sequence[Sequence[int]], fill: int, device: torch.device) -> torch.Tensor:
        padded = np.full((len(sequences), max(map(len, sequences))), fill, np.int64)
        for padded_sequence, values in zip(padded, sequences, strict=True):
            first = len(padded_sequence) - len(values) if self.options.padding_side == "left" else 0
            padded_sequence[first : first + len(values)] = values
        return torch.from_numpy(padded).to(device)


def _elements(item: Item) -> Iterator[tuple[int | None, list[Size]]]:
    """Yields, for each picture or video, its number of kept frames and their sizes before resizing.

    The number of frames is None for a picture.
    """
    pictures = (segment for segment in item.segments if isinstance(segment, _Picture))
    for turn in item.sample.turns:
        for part in turn.parts:
            if isinstance(part, ImageRef | Clip):
                first = next(pictures)
                others = [next(pictures) for _ in range((first.video_frames or 1) - 1)]
                images = [picture.renders[0].image for picture in (first, *others)]
                yield first.video_frames, [part.size if image.timestamp else image.size for image in images]
