"""``format: padded``: a markup row in each row of the batch, with square pictures and pooled video frames."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from pydantic import model_validator
from typing_extensions import Self

from dali_mm.core.format import Capacity, Format
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.options import Options
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.recipe import Count, Length, Recipe, Side
from dali_mm.core.render import CLIP
from dali_mm.core.sample import Sample
from dali_mm.core.seeds import Key
from dali_mm.core.step import ClipStart, Grid, Item, Segment, Shape, Step
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.packer.patterns import Pattern, kept_frames, unit_tokens
from dali_mm.packer.sequence import IGNORED
from dali_mm.packer.square_processors import squares_of
from dali_mm.packer.squares import Squares
from dali_mm.sources import contents
from dali_mm.text.tokenizer import Tokenizer, encode_with_controls

_SLOT = -1
_DEFAULT_TOKENS = 32768
_DEFAULT_SIDE = 336


class PaddedOptions(Options):
    name: str
    processor: Any = None
    """An image processor that makes squares: its folder, name or object."""
    size: Side | None = None
    """Without one, the side of CLIP's resize and crop. By default 336."""
    image_tokens: Length = 576
    """Slots for each unit."""
    spatial_pooling: Count | None = None
    """The side of the projector's kernel."""
    max_frames: Count | None = None
    """Of a video."""
    max_units: Count = 64
    """Frames beyond this count are pooled in time."""
    image_pattern: str = "<image>"
    """Text around a picture, with `{}` for its number."""
    frame_pattern: str = "<frame>"
    """Likewise, also with `<TIMEIDX>` and `<TIMESTAMP>`."""
    padding_side: Literal["left", "right"] = "right"
    """Of shorter rows."""
    compact_id: int | None = None
    """Adds keys in which this one id stands for each unit."""
    eos_id: int | None = None
    """By default the tokenizer's."""
    pad_id: int | None = None
    """Likewise."""
    blank_size: Side | None = None
    """The side of the picture of zeros in a batch without any."""

    @model_validator(mode="after")
    def _each_pattern_has_its_slot(self) -> Self:
        for key, slot in (("image_pattern", "<image>"), ("frame_pattern", "<frame>")):
            if getattr(self, key).count(slot) != 1:
                raise ValueError(f"{key} must hold {slot} once, not {getattr(self, key)!r}")
        if self.processor is not None and self.size:
            raise ValueError("give processor or size, not both")
        return self


class Padded(Format):
    """For prompts it gives no labels and no end token, and may recognise control tokens in their text."""

    def __init__(
        self, recipe: Recipe, tokenizer: Tokenizer, *, for_prompts: bool = False, control_tokens: bool = False
    ) -> None:
        self._options = options = PaddedOptions.parse(dict(recipe.format), "format")
        self.refuses = (
            "packing.attention",
            "packing.strategy",
            "packing.max_images",
            "images.size",
            "dropout.text",
            "dropout.images",
        )
        self.ignores = ("views", "colour", "outputs.omit", "videos", "images")
        contents(recipe, taken=("markup",))
        self._tokenizer, self._for_prompts, self._control_tokens = tokenizer, for_prompts, control_tokens
        end = tokenizer.usual.end if options.eos_id is None else options.eos_id
        if end is None:
            raise RecipeError("format.eos_id: needed, since the tokenizer has no end token")
        self._end, self._pad = (
            end,
            next(i for i in (options.pad_id, tokenizer.usual.pad, end) if i is not None),
        )
        side = options.size or _DEFAULT_SIDE
        self._squares = Squares(side, "cubic", CLIP, side)
        if options.processor is not None:
            self._squares = squares_of(options.processor, recipe.folder)
        self._pixel_type = pixel_type(recipe.outputs)
        self._unit = Grid(1, 1, unit_tokens(options.image_tokens, options.spatial_pooling))
        is_plain = (options.image_pattern, options.frame_pattern) == ("<image>", "<frame>")
        self._image_pattern = Pattern.of(options.image_pattern, "<image>", line_break=is_plain)
        self._frame_pattern = Pattern.of(options.frame_pattern, "<frame>", line_break=is_plain)
        self.patches, self.limits = (
            self._squares.patches,
            Capacity.of(recipe.packing, _DEFAULT_TOKENS, is_packed=False),
        )
        self.facts = {
            **options.model_dump(exclude={"name", "processor"}),
            "pictures": self._squares.resume_key(),
        }

    def has_uniform_pictures(self) -> bool:
        return True

    def lay_out(self, sample: Sample, key: Key = (), allowance: float = 1.0) -> tuple[Segment, ...]:
        """A picture with slots opens a unit. One without is a frame that the model pools into that unit."""
        segments, number = [], 0
        for turn in sample.turns:
            for part in turn.parts:
                if isinstance(part, str):
                    ids = (
                        encode_with_controls(self._tokenizer, part)
                        if self._control_tokens
                        else self._tokenizer.encode(part)
                    )
                    segments.append(Segment(ids, labels=ids if turn.loss else ()))
                elif isinstance(part, ImageRef):
                    segments += self._around(self._picture(part), *self._image_pattern.filled(number, number))
                elif isinstance(part, Clip):
                    segments += self._frames(part, allowance)
                number += not isinstance(part, str)
        return (
            tuple(segments) if self._for_prompts else (*segments, Segment((self._end,), labels=(self._end,)))
        )

    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        return self._entries([item.segments for item in step.items], step.items, pixels, device)

    def filler(self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]) -> dict[str, Any]:
        return self._entries([[Segment((self._end,))]], (), Pixels(), device)

    def _picture(self, image: ImageRef) -> Segment:
        return Segment(grid=self._unit, encoder="pictures", renders=(self._squares.render(image),))

    def _frames(self, clip: Clip, allowance: float) -> Iterator[Segment]:
        usual = min(len(clip.times), self._options.max_frames or len(clip.times))
        kept = kept_frames(len(clip.times), max(1, int(usual * allowance)))
        per_unit = math.ceil(len(kept) / self._options.max_units)
        for number, index in enumerate(kept):
            picture, opens_unit = self._picture(clip.frame(index)), number % per_unit == 0
            if not opens_unit:
                picture = Segment(renders=picture.renders)
            if not number:
                picture = replace(picture, opens_clip=ClipStart(self._unit._replace(frames=len(kept)), 0))
            yield from self._around(
                picture, *self._frame_pattern.filled(number, int(clip.times[index]), has_slots=opens_unit)
            )

    def _around(self, picture: Segment, before: str, after: str) -> list[Segment]:
        first, last = (Segment(encode_with_controls(self._tokenizer, text)) for text in (before, after))
        return [first, picture, last]

    def _entries(
        self, rows: Sequence[Sequence[Segment]], items: Sequence[Item], pixels: Pixels, device: torch.device
    ) -> dict[str, Any]:
        ids = [[i for s in row for i in s.ids or (_SLOT,) * s.length] for row in rows]
        labels = [[i for s in row for i in s.labels or (IGNORED,) * s.length] for row in rows]
        kinds = ["I" if s.grid else "VI" for row in rows for s in row if s.renders] or ["I"]
        elements = [list(_elements(item)) for item in items] or [[]]
        blank = self._options.blank_size or self._squares.side
        sizes = [size for row in elements for _, own in row for size in own] or [Size(blank, blank)]
        batch = {
            "input_ids": self._stacked(ids, self._pad, device),
            "labels": None if self._for_prompts else self._stacked(labels, IGNORED, device),
            "attention_mask": self._stacked([[1] * len(row) for row in ids], 0, device).bool(),
            "images": self._squares.stacked(pixels.pictures, self._pixel_type, device, blanks=1),
            "batch_image_patch": torch.ones(len(kinds), 2, dtype=torch.int64, device=device),
            "batch_image_size": torch.tensor(sizes, device=device),
            "batch_mm_obj_type": kinds,
            "batch_mm_obj_image_aspect_ratio": ["square"] * len(kinds),
            "img_attention_mask_list": [],
        }
        if (unit := self._options.compact_id) is None:
            return batch
        compact = [[i for s in row for i in ((unit,) if s.grid else s.ids)] for row in rows]
        labels = [
            [i for s in row for i in s.labels or (IGNORED,) * (1 if s.grid else s.length)] for row in rows
        ]
        return batch | {
            "compact_input_ids": self._stacked(compact, self._pad, device),
            "compact_labels": None if self._for_prompts else self._stacked(labels, IGNORED, device),
            "frame_number": [[frames for frames, _ in row] for row in elements],
            "tokens_per_unit": [[s.length for s in row if s.grid] for row in rows],
        }

    def _stacked(self, rows: Sequence[Sequence[int]], fill: int, device: torch.device) -> torch.Tensor:
        out = np.full((len(rows), max(map(len, rows))), fill, np.int64)
        for line, row in zip(out, rows, strict=True):
            first = len(line) - len(row) if self._options.padding_side == "left" else 0
            line[first : first + len(row)] = row
        return torch.from_numpy(out).to(device)


def _elements(item: Item) -> Iterator[tuple[int | None, list[Size]]]:
    """For each image or video: how many frames are kept, and the size of each picture as it was stored."""
    pictures = (segment for segment in item.segments if segment.renders)
    for part in (
        part for turn in item.sample.turns for part in turn.parts if isinstance(part, ImageRef | Clip)
    ):
        first = next(pictures)
        frames = first.opens_clip.grid.frames if first.opens_clip else None
        images = [
            one.renders[0].image for one in (first, *(next(pictures) for _ in range((frames or 1) - 1)))
        ]
        yield frames, [part.size if image.moment else image.size for image in images]
