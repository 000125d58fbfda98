"""Stacks or packs sequences of text ids and image codes, with any raw pictures and videos beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import numpy as np
import torch

from dali_mm.core.format import Capacity, Format, LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.readback import SequenceReadback, TokenKind, as_array
from dali_mm.core.render import Patches, Render
from dali_mm.core.sample import Part, Sample, Tokens
from dali_mm.core.segments import Segment
from dali_mm.core.step import Item, Sequences, Shape
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.formats.tokens.arrays import token_arrays, with_documents, with_rebuilt_mask, without_padding
from dali_mm.formats.tokens.fields import blank, one_wide, stacked_fields
from dali_mm.formats.tokens.options import ClipCrop, Crop, TokensOptions
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sections import MAX_TOKENS
from dali_mm.text.tokenizer import encode_with_controls

_PACKING_KEYS = ("packing.max_images", "packing.strategy", "packing.window", "packing.spare_bags")


@dataclass(frozen=True, slots=True)
class _TokenRun(Segment):
    """A run of tokens, or a raw picture or video with the placeholder ids for its codes.

    The tokens stay in NumPy arrays, because a store holds too many to convert them to Python integers.
    """

    tokens: Tokens | None
    renders: tuple[Render, ...] = ()

    @property
    def length(self) -> int:
        return len(self.tokens.ids) if self.tokens else 0

    @property
    def images(self) -> int:
        return int(bool(self.renders))


class TokenBatches(Format):
    """Builds batches of text ids and image codes from sources of kind ``tokens``."""

    options_type = TokensOptions
    options: TokensOptions
    source_kinds = ("tokens",)
    uses: tuple[str, ...] = (
        "tokenizer",
        "packing.max_tokens",
        "packing.max_sample_tokens",
        "packing.max_sample_images",
        "packing.max_pixels",
        "packing.rows",
        "outputs.pixels",
    )
    ignores = (
        "views",
        "colour",
        "outputs.omit",
        "videos",
        "images.min_pixels",
        "images.max_pixels",
        "packing.too_long",
    )
    has_blank_filler = True
    is_blank_filler_safe = False

    def __init__(self, recipe: ResolvedRecipe, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, tokenizer)
        options = self.options
        as_stored = {getattr(source, "as_stored", False) for source in recipe.source_options.values()}
        self._is_as_stored = True in as_stored
        if self._is_as_stored and (False in as_stored or options.pack or options.image or options.video):
            raise RecipeError("as_stored: set it on every source or none, and without pack, image or video")
        if self._is_as_stored and options.ragged:
            self.notices.append(
                Notice("unused format.ragged", "format.ragged: it has no effect on sources with as_stored.")
            )
        if options.pack:
            if recipe.packing.max_tokens is None:
                raise RecipeError(
                    "packing.max_tokens: format.pack needs this key, which sets the length of a sequence"
                )
            self.uses += _PACKING_KEYS
        self._max_tokens = recipe.packing.max_tokens
        given_ids = (options.bos_id, options.eos_id, options.pad_id)
        start, end, pad = (
            default if given is None else given
            for given, default in zip(given_ids, tokenizer.standard_ids, strict=True)
        )
        self._start_ids = [] if start is None else [start]
        self._end_ids = [] if end is None else [end]
        self._pad_id = next(id_ for id_ in (pad, end, 0) if id_ is not None)
        prefix, marker = options.prefix, options.image_marker
        self._prefix_ids = self._with_start_and_end(prefix) if isinstance(prefix, str) else list(prefix)
        self._marker_ids = list(
            encode_with_controls(tokenizer, marker) if isinstance(marker, str) else marker
        )
        crops = {"img": options.image, "cond_img": options.second_view, "video": options.video}
        self._crops: dict[str, Crop] = {key: crop for key, crop in crops.items() if crop}
        self.computes_with_pixels = bool(self._crops)
        self.capacity = Capacity.of(recipe.packing, MAX_TOKENS, is_packed=options.pack)

    @property
    def needs_tokenizer(self) -> bool:
        """Rows that are passed on as they are stored need none."""
        return not self._is_as_stored

    def lay_out(self, sample: Sample, context: LayoutContext) -> list[Segment]:
        """Returns a sample's runs of tokens, followed by its raw picture or video if it has one."""
        parts = sample.turns[0].parts if sample.turns else ()
        visual = parts[-1] if parts and isinstance(parts[-1], ImageRef | Clip) else None
        runs = [self._tokens(part) for part in parts if part is not visual]
        if self.options.remove_padding and len(runs) == 2:
            runs = self._joined_without_padding(*runs)
        if self.options.pack:
            runs = [run for run in map(without_padding, runs) if len(run.ids)]
        segments: list[Segment] = [_TokenRun(run) for run in runs]
        if visual is not None:
            segments.append(self._raw_segment(visual, runs, context.random()))
        if self.options.pack and not runs and not any(segment.length for segment in segments):
            raise DataError("the sample has no token to pack", Reason.FILTERED)
        return segments

    def collate(self, sequences: Sequences, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the token tensors, the fields that pass through, and the stacked raw pixels."""
        items = [item for sequence in sequences for item in sequence]
        batch = self._token_entries(
            [[_token_runs(item) for item in sequence] for sequence in sequences], device
        )
        batch |= self._field_entries([item.sample.fields or {} for item in items], device)
        for key in self._crops:
            has_pixels = [_has_output(item, key) for item in items]
            batch[key] = self._stacked_pixels(key, pixels.get(key), has_pixels, device)
        return batch

    def blank_filler(
        self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]
    ) -> dict[str, Any]:
        """Returns a batch with one padding id and a blank value for each field.

        That one token is unmasked, so that attention has something to attend to.
        """
        batch = self._token_entries([[[Tokens(np.array([self._pad_id]))]]], device)
        fields = {key: blank(value) for example in examples for key, value in (example.fields or {}).items()}
        batch |= self._field_entries([fields if self._is_as_stored else fields | {"idx": -1}], device)
        for key in self._crops:
            batch[key] = self._stacked_pixels(key, None, [False], device)
        return batch

    def plain_pipeline_patches(self) -> Patches | None:
        """Returns the patch layout of raw pictures, or None if the recipe has none."""
        if self.options.second_view or self.options.video:
            raise RecipeError("format: a plain pipeline gives neither second_view nor video")
        return self.options.image.squares.patches if self.options.image else None

    def read_sequences(self, batch: Mapping[str, Any], sequences: Sequences) -> list[SequenceReadback]:
        """Reads the batch's tokens back for a preview, or returns none if it has no attention mask."""
        if "attention_mask" not in batch:
            return []
        readbacks = []
        for number, readback in enumerate(super().read_sequences(batch, sequences)):
            if "modality" in batch:
                is_image = (as_array(batch["modality"][number]) == 1) & (readback.samples >= 0)
                readback.kinds[is_image] = TokenKind.PICTURE
            readbacks.append(replace(readback, blocks=np.ones_like(readback.ids)))  # Attention is not causal.
        return readbacks

    def read_pixels(self, batch: Mapping[str, Any], sequences: Sequences, output: str) -> list[torch.Tensor]:
        """Returns one output's pixels for a preview, without the zeros of samples that have none."""
        items = [item for sequence in sequences for item in sequence]
        return [
            values for values, item in zip(batch[output], items, strict=True) if _has_output(item, output)
        ]

    def _with_start_and_end(self, text: str, length: int | None = None) -> list[int]:
        max_text_tokens = None if length is None else length - len(self._start_ids) - len(self._end_ids)
        return [*self._start_ids, *self.tokenizer.encode(text)[:max_text_tokens], *self._end_ids]

    def _tokens(self, part: Part) -> Tokens:
        if isinstance(part, str):
            length = self.options.text_length
            ids = self._with_start_and_end(part, length)
            return Tokens(np.array(ids + [self._pad_id] * (length - len(ids))), np.arange(length) < len(ids))
        assert isinstance(part, Tokens)
        if part.is_sequence and part.mask is not None and not part.mask.any():
            part = with_rebuilt_mask(part, self._pad_id)
        if isinstance(part.sample_ids, str):
            if not self._start_ids:
                raise RecipeError(
                    "format.bos_id: `documents` needs this key, since the tokenizer has no start token"
                )
            return with_documents(part, self._start_ids[0])
        return part

    def _joined_without_padding(self, text: Tokens, codes: Tokens) -> list[Tokens]:
        """Returns the prefix, the unpadded caption, the image marker, the codes and the end token."""
        caption = text.ids if text.mask is None else text.ids[text.mask]
        if self._end_ids and caption[-1:].tolist() == self._end_ids:
            caption = caption[:-1]
        before = np.concatenate([self._prefix_ids, caption, self._marker_ids]).astype(np.int64)
        return [Tokens(before), codes, *(Tokens(np.array([end])) for end in self._end_ids)]

    def _raw_segment(self, visual: ImageRef | Clip, runs: Sequence[Tokens], random: Random) -> _TokenRun:
        """Returns the segment of a raw picture or video, with ids of -1 for the codes the trainer makes."""
        options = self.options
        if isinstance(visual, ImageRef) and options.image:
            renders = list(options.image.renders([visual], random, "img"))
            if options.second_view:
                renders += options.second_view.renders([visual], random, "cond_img")
        elif isinstance(visual, Clip) and options.video:
            renders = list(options.video.renders(options.video.window(visual, random), random, "video"))
        else:
            key = "video" if isinstance(visual, Clip) else "image"
            raise RecipeError(
                f"format.{key}: a source gives raw pixels, so set this key, as in `{key}: {{size: 256}}`"
            )
        count = options.image_length
        if count is None:
            count = max(0, (self._max_tokens or 0) - sum(len(run.ids) for run in runs))
        if any(np.any(run.modality == 1) for run in runs):
            count = 0  # The row already has tokens for its picture.
        return _TokenRun(Tokens(np.full(count, -1), modality=1) if count else None, tuple(renders))

    def _token_entries(
        self, sequences: Sequence[Sequence[Sequence[Tokens]]], device: torch.device
    ) -> dict[str, Any]:
        if self._is_as_stored:
            return {}
        lengths = [sum(len(run.ids) for sample in samples for run in sample) for samples in sequences]
        arrays = token_arrays(
            sequences, self._max_tokens or max(lengths), self._pad_id, self.options.img_token_shift
        )
        tensors = {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}
        if not self.options.ragged:
            return tensors
        return {
            key: [values[:length] for values, length in zip(tensor, lengths, strict=True)]
            for key, tensor in tensors.items()
        }

    def _field_entries(self, rows: Sequence[Mapping[str, Any]], device: torch.device) -> dict[str, Any]:
        """Stacks the fields that pass through. Every sample gets ``label`` and ``idx``, or none does."""
        if self._is_as_stored:
            return stacked_fields(rows, device)
        defaults = {}
        if self.options.labels or self._crops:
            defaults["label"] = 0
        if self._crops:
            defaults["idx"] = -1
        if not (defaults or any(rows)):
            return {}
        other_fields = [
            {key: value for key, value in row.items() if key not in ("label", "idx")} for row in rows
        ]
        label_and_idx = [
            {key: one_wide(row.get(key, default)) for key, default in defaults.items()} for row in rows
        ]
        return stacked_fields(other_fields, device) | stacked_fields(label_and_idx, device)

    def _stacked_pixels(
        self, key: str, rendered: torch.Tensor | None, has_pixels: Sequence[bool], device: torch.device
    ) -> torch.Tensor:
        """Returns an entry for each sample, which is zeros for a sample without such pixels."""
        crop = self._crops[key]
        frames = (crop.frames,) if isinstance(crop, ClipCrop) else ()
        real = crop.squares.stacked(rendered, pixel_type(self.recipe.outputs), device)
        real = real.view(sum(has_pixels), *frames, 3, crop.size, crop.size)
        if all(has_pixels):
            return real
        stacked = real.new_zeros(len(has_pixels), *real.shape[1:])
        stacked[torch.tensor(has_pixels, device=device)] = real
        return stacked


def _token_runs(item: Item) -> list[Tokens]:
    return [segment.tokens for segment in item.segments if isinstance(segment, _TokenRun) and segment.tokens]


def _has_output(item: Item, output: str) -> bool:
    return any(render.output == output for render in item.renders)
