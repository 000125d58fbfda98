"""``format: tokens``: rows of text and image codes, stacked or packed, with any raw pixels beside them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from random import Random
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, model_validator
from typing_extensions import Self

from dali_mm.core.evaluation import EvaluationRecipe, without_augmentation
from dali_mm.core.format import Capacity, Format
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.options import Options
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.recipe import MAX_TOKENS, Chance, Count, Recipe, Side
from dali_mm.core.render import UNIT, Encoder, Render
from dali_mm.core.sample import Part, Sample, Tokens
from dali_mm.core.seeds import Key, draws
from dali_mm.core.step import Segment, Shape, Step
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.packer import token_rows
from dali_mm.packer.fields import blank, one_wide, stacked_fields
from dali_mm.packer.squares import Squares
from dali_mm.sources import contents, source_options
from dali_mm.text.tokenizer import Tokenizer, encode_with_controls

_PIXEL_KEYS: dict[Encoder, str] = {"pictures": "img", "second_views": "cond_img", "clips": "video"}
_PREFIX = "You are a highly intelligent multimodal AI with the ability to analyze and generate images."


class Crop(Options):
    size: Side = 256
    """The square's side."""
    crop: Literal["centre", "random"] = "centre"
    """Where it lies along the longer side."""
    flip: Chance = 0.0
    """The chance of a mirror image."""

    in_evaluation: ClassVar = {"crop": "centre", "flip": 0.0}

    @property
    def squares(self) -> Squares:
        return Squares(self.size, "linear", UNIT, self.size)

    def renders(self, images: Sequence[ImageRef], random: Random, encoder: Encoder) -> Iterator[Render]:
        """One crop and one flip for all of them."""
        along, mirrored = random.random(), random.random() < self.flip

        def offset(spare: int) -> int:
            return int(along * (spare + 1)) if self.crop == "random" else round(spare / 2)

        return (self.squares.render(image, offset, mirrored=mirrored, encoder=encoder) for image in images)


class ClipCrop(Crop):
    frames: Annotated[int, Field(ge=1, le=4096)] = 16
    """In a clip's window."""
    stride: Count = 1
    """Between them."""

    def window(self, clip: Clip, random: Random) -> list[ImageRef]:
        """A short clip is taken at a smaller stride, and one shorter still repeats its last frame."""
        total = len(clip.times)
        stride = max(1, min(self.stride, (total - 1) // max(1, self.frames - 1)))
        first = random.randrange(max(1, total - (self.frames - 1) * stride))
        return [clip.frame(min(first + step * stride, total - 1)) for step in range(self.frames)]


class TokensOptions(Options):
    name: str
    img_token_shift: NonNegativeInt = 0
    """Added to an image's codes."""
    pack: bool = False
    """Several samples in a row."""
    ragged: bool = False
    """Lists of rows, without padding."""
    remove_padding: bool = False
    """Joins a caption and its codes closely."""
    prefix: str | tuple[int, ...] = _PREFIX
    """With that: text or ids before the caption."""
    image_marker: str | tuple[int, ...] = "<image>"
    """And between the two."""
    text_length: Annotated[int, Field(ge=3, le=MAX_TOKENS)] = 128
    """Raw text is cut or padded to this."""
    image_length: Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None = None
    """The slots of a raw picture or clip. By default up to `max_tokens`, or none."""
    labels: bool = False
    """Gives `label` also without raw pixels."""
    image: Crop | None = None
    """How raw pictures are cut."""
    second_view: Crop | None = None
    """A second cut of each, as `cond_img`."""
    video: ClipCrop | None = None
    """How clips are cut."""
    bos_id: int | None = None
    """By default the tokenizer's."""
    eos_id: int | None = None
    """Likewise."""
    pad_id: int | None = None
    """Likewise."""

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.second_view and not self.image:
            raise ValueError("second_view needs image")
        if self.pack and (self.image or self.video) and self.image_length is None:
            raise ValueError("pack needs image_length, the slots of a raw image or clip")
        return self._only_with(self.remove_padding, "remove_padding", "prefix", "image_marker")


class TokenBatches(Format):
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        options = TokensOptions.parse(dict(recipe.format), "format")
        if isinstance(recipe, EvaluationRecipe):
            options = without_augmentation(options)
        self._options = options
        self.refuses = ("packing.attention", "images.size", "dropout.text", "dropout.images")
        self.refuses += () if options.pack else ("packing.strategy", "packing.max_images")
        self.ignores = ("views", "colour", "outputs.omit", "videos", "images", "packing.too_long")
        contents(recipe, taken=("tokens",))
        as_stored = {getattr(source, "as_stored", False) for source in source_options(recipe)}
        self._is_joined = True not in as_stored
        if not self._is_joined and (False in as_stored or options.pack or options.image or options.video):
            raise RecipeError("as_stored: set it on every source or none, and without pack, image or video")
        if options.pack and recipe.packing.max_tokens is None:
            raise RecipeError("packing.max_tokens: format.pack needs it, as the length of a row")
        self._tokenizer, self._length = tokenizer, recipe.packing.max_tokens
        given = (options.bos_id, options.eos_id, options.pad_id)
        start, end, pad = (
            usual if own is None else own for own, usual in zip(given, tokenizer.usual, strict=True)
        )
        self._start, self._end = [start] * (start is not None), [end] * (end is not None)
        self._pad: int = next(id_ for id_ in (pad, end, 0) if id_ is not None)
        self._prefix = (
            self._framed(options.prefix) if isinstance(options.prefix, str) else list(options.prefix)
        )
        marker = options.image_marker
        self._marker = list(encode_with_controls(tokenizer, marker) if isinstance(marker, str) else marker)
        self._pixel_type = pixel_type(recipe.outputs)
        self._crops = {"pictures": options.image, "second_views": options.second_view, "clips": options.video}
        self.patches = (options.image or Crop()).squares.patches
        self.limits = Capacity.of(recipe.packing, MAX_TOKENS, is_packed=options.pack)
        self.facts = options.model_dump(exclude={"name"})

    def has_uniform_pictures(self) -> bool:
        if self._options.second_view or self._options.video:
            raise RecipeError("format: a plain pipeline gives neither second_view nor video")
        return self._options.image is not None

    def lay_out(self, sample: Sample, key: Key = (), allowance: float = 1.0) -> tuple[Segment, ...]:
        parts = sample.turns[0].parts if sample.turns else ()
        visual = parts[-1] if parts and isinstance(parts[-1], ImageRef | Clip) else None
        runs = [self._tokens(part) for part in parts if part is not visual]
        if self._options.remove_padding and len(runs) == 2:
            runs = self._joined_closely(*runs)
        if self._options.pack:
            runs = [run for run in map(token_rows.without_padding, runs) if len(run.ids)]
        segments = [Segment(tokens=run) for run in runs]
        if visual is not None:
            segments.append(self._raw(visual, runs, draws(*key)))
        if self._options.pack and not runs and not any(segment.length for segment in segments):
            raise DataError("it has no token to pack", Reason.FILTERED)
        return tuple(segments)

    def waits_for_pixels(self, step: Step) -> bool:
        return any(self._crops.values())

    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        rows = [
            [[segment.tokens for segment in item.segments if segment.tokens] for item in own]
            for _, own in groupby(step.items, lambda item: item.row)
        ]
        batch = self._token_entries(rows, device)
        batch |= self._field_entries([item.sample.fields or {} for item in step.items], device)
        for encoder in _PIXEL_KEYS:
            if self._crops[encoder]:
                present = [any(render.encoder == encoder for render in item.renders) for item in step.items]
                batch |= self._pixel_entry(encoder, getattr(pixels, encoder), present, device)
        return batch

    def filler(self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]) -> dict[str, Any]:
        """One real token, so that attention has something to attend to, and a blank of each field."""
        batch = self._token_entries([[[Tokens(np.array([self._pad]))]]], device)
        fields = {key: blank(value) for example in examples for key, value in (example.fields or {}).items()}
        batch |= self._field_entries([fields | {"idx": -1} if self._is_joined else fields], device)
        for encoder in _PIXEL_KEYS:
            batch |= self._pixel_entry(encoder, None, [False], device)
        return batch

    def _framed(self, text: str, length: int | None = None) -> list[Any]:
        room = None if length is None else length - len(self._start) - len(self._end)
        return [*self._start, *self._tokenizer.encode(text)[:room], *self._end]

    def _tokens(self, part: Part) -> Tokens:
        if isinstance(part, str):
            ids, length = self._framed(part, self._options.text_length), self._options.text_length
            return Tokens(np.array(ids + [self._pad] * (length - len(ids))), np.arange(length) < len(ids))
        assert isinstance(part, Tokens)
        if part.is_sequence and part.mask is not None and not part.mask.any():
            part = token_rows.with_rebuilt_mask(part, self._pad)
        if isinstance(part.sample_ids, str):
            if not self._start:
                raise RecipeError(
                    "format.bos_id: needed for `documents`, since the tokenizer has no start token"
                )
            return token_rows.with_documents(part, int(self._start[0] or 0))
        return part

    def _joined_closely(self, text: Tokens, codes: Tokens) -> list[Tokens]:
        caption = text.ids if text.mask is None else text.ids[text.mask]
        caption = caption[:-1] if self._end and caption[-1:].tolist() == self._end else caption
        before = np.concatenate([self._prefix, caption, self._marker]).astype(np.int64)
        return [Tokens(before), codes, *(Tokens(np.array([end])) for end in self._end)]

    def _raw(self, visual: ImageRef | Clip, runs: Sequence[Tokens], random: Random) -> Segment:
        """Its Renders, and slots of -1 for the codes that training will make of them."""
        options = self._options
        if isinstance(visual, ImageRef) and options.image:
            renders = [*options.image.renders([visual], random, "pictures")]
            renders += (
                options.second_view.renders([visual], random, "second_views") if options.second_view else ()
            )
        elif isinstance(visual, Clip) and options.video:
            renders = [*options.video.renders(options.video.window(visual, random), random, "clips")]
        else:
            key = "video" if isinstance(visual, Clip) else "image"
            raise RecipeError(
                f"format.{key}: a source gives raw pixels, so set it, as in `{key}: {{size: 256}}`"
            )
        count = options.image_length
        if count is None:
            count = max(0, (self._length or 0) - sum(len(run.ids) for run in runs))
        if any(np.any(run.modality == 1) for run in runs):
            count = 0  # The row has laid its slots out itself.
        slots = Tokens(np.full(count, -1), modality=1) if count else None
        return Segment(encoder="pictures", renders=tuple(renders), tokens=slots)

    def _token_entries(
        self, rows: Sequence[Sequence[Sequence[Tokens]]], device: torch.device
    ) -> dict[str, Any]:
        if not self._is_joined:
            return {}
        lengths = [sum(len(part.ids) for sample in row for part in sample) for row in rows]
        arrays = token_rows.token_arrays(
            rows, self._length or max(lengths), self._pad, self._options.img_token_shift
        )
        tensors = {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}
        if not self._options.ragged:
            return tensors
        return {
            key: [row[:n] for row, n in zip(value, lengths, strict=True)] for key, value in tensors.items()
        }

    def _field_entries(self, rows: Sequence[Mapping[str, Any]], device: torch.device) -> dict[str, Any]:
        """Rows as stored keep all. Otherwise label and index are there for every sample or for none."""
        if not self._is_joined:
            return stacked_fields(rows, device)
        has_pixels = any(self._crops.values())
        wanted = {"label": 0} if self._options.labels or has_pixels else {}
        wanted |= {"idx": -1} if has_pixels else {}
        if not (wanted or any(rows)):
            return {}
        others = [{key: value for key, value in row.items() if key not in ("label", "idx")} for row in rows]
        usual = [{key: one_wide(row.get(key, absent)) for key, absent in wanted.items()} for row in rows]
        return stacked_fields(others, device) | stacked_fields(usual, device)

    def _pixel_entry(
        self, encoder: Encoder, made: torch.Tensor | None, present: Sequence[bool], device: torch.device
    ) -> dict[str, Any]:
        """One for each sample: zeros for those without."""
        if (crop := self._crops[encoder]) is None:
            return {}
        frames = (crop.frames,) if isinstance(crop, ClipCrop) else ()
        images = crop.squares.stacked(made, self._pixel_type, device).view(
            sum(present), *frames, 3, crop.size, crop.size
        )
        if not all(present):
            images, own = images.new_zeros(len(present), *images.shape[1:]), images
            images[torch.tensor(present, device=device)] = own
        return {_PIXEL_KEYS[encoder]: images}
