"""Packed sequences that a vision-language model of transformers takes as ``model(**batch)``."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from dali_mm.core.format import Capacity, Format, FormatOptions, LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.pixels import Pixels
from dali_mm.core.readback import SequenceReadback, TokenKind, as_array
from dali_mm.core.render import Patches
from dali_mm.core.sample import Sample
from dali_mm.core.segments import IGNORED, Segment, TextSegment
from dali_mm.core.step import Sequences, Shape
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.families import FAMILIES, family_name
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.packer.pictures import require_one_size
from dali_mm.packer.sequence import labels_of, length_of, tokenised
from dali_mm.recipe.recipe import Recipe
from dali_mm.text.chat import Chat, Piece
from dali_mm.util.seeds import digest
from dali_mm.util.versions import require_transformers

_DEFAULT_TOKENS = 36864

_Samples = list[Sequence[Segment]]


class TransformersOptions(FormatOptions):
    """The recipe keys of ``format: transformers``."""

    family: Literal[tuple(FAMILIES)] | None = None  # type: ignore[valid-type]
    """Selects the model family whose inputs the batch holds. By default the family is read from the model's
    files, and without those it is `qwen2_vl`."""
    processor: str | Path | None = None
    """The model's `config.json` and its processor's settings are read from this folder or Hugging Face name.
    By default they are read from the tokenizer's location, even if the tokenizer is given as an object."""
    tokens_per_second: Annotated[float, Field(gt=0, le=1000)] | None = None
    """Qwen2.5-VL advances a video's position ids on the time axis by this much for each second of video. By
    default the value is read from `config.json`."""
    always_image: bool = False
    """Adds a blank picture of 3 tokens, without loss, to each sequence that has no picture, so that DDP finds
    a gradient for the vision tower."""
    tokens_in_text: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Where a row's text spells one of these control tokens, such as `<|box_start|>`, it is encoded as that
    token. The spelling of any other control token stays plain text."""


class Transformers(Format):
    """Packs conversations for a model of transformers. A ``Family`` supplies what depends on the model."""

    options_type = TransformersOptions
    options: TransformersOptions
    source_kinds = ("conversations",)
    uses = (
        "tokenizer",
        "packing.max_tokens",
        "packing.max_sample_tokens",
        "packing.max_images",
        "packing.max_sample_images",
        "packing.max_pixels",
        "packing.rows",
        "packing.too_long",
        "packing.strategy",
        "packing.window",
        "packing.spare_bags",
        "images",
        "videos",
        "outputs.pixels",
    )
    ignores = ("views", "colour", "outputs.omit")
    has_blank_filler = True

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, tokenizer)
        require_packing_support()
        options = self.options
        files = ModelFiles.of(recipe, options.processor)
        self._family_name = family_name(files, options.family)
        self._family = family = FAMILIES[self._family_name](files, recipe, tokenizer, options)
        if structural := set(options.tokens_in_text).intersection(family.structural_tokens):
            raise RecipeError(
                f"format.tokens_in_text: {min(structural)} marks turns or media, so text cannot stand for it"
            )
        for token in options.tokens_in_text:
            tokenizer.add_control(token)
        template = tokenizer.template(None) or tokenizer.template(files.chat_template())
        self._chat = Chat(
            tokenizer,
            template or family.default_template,
            media_markers=family.media_markers,
            allowed=options.tokens_in_text,
        )
        reserved = family.blank_picture.length if options.always_image else 0
        self.capacity = Capacity.of(recipe.packing, _DEFAULT_TOKENS, reserved=reserved)
        # Inserting blank pictures between the real pictures of other sequences copies the pixels.
        self.computes_with_pixels = options.always_image and self.capacity.sequences > 1

    def resume_key(self) -> dict[str, Any]:
        """Returns the family's settings, the format's options and a hash of the chat template's output."""
        return self._family.resume_key() | {
            "tokens_in_text": self.options.tokens_in_text,
            "family": self._family_name,
            "always_image": self.options.always_image,
            "chat template": f"{digest(self._chat.sample_text()):016x}",
        }

    def lay_out(self, sample: Sample, context: LayoutContext) -> list[Segment]:
        """Applies the chat template to a conversation, and returns its text, picture and video segments."""
        parts: list[Piece | Segment] = []
        for index, piece in enumerate(self._chat.pieces(sample.turns)):
            if isinstance(piece.value, ImageRef):
                parts.append(self._family.picture(piece.value, context.scale))
            elif isinstance(piece.value, Clip):
                parts += self._family.video(piece.value, context.random(index), context.scale)
            else:
                parts.append(piece)
        return list(tokenised(self._chat, parts))

    def collate(self, sequences: Sequences, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the keyword arguments of the model's ``forward``."""
        sequence_samples: list[_Samples] = [[item.segments for item in items] for items in sequences]
        if self.options.always_image:
            for samples in sequence_samples:
                if not any(segment.images for sample in samples for segment in sample):
                    samples.append([self._family.blank_picture])
        return self._entries(sequence_samples, pixels, device)

    def blank_filler(
        self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]
    ) -> dict[str, Any]:
        """Returns a batch that holds one blank picture and has a loss of 0."""
        # The model divides its summed loss by num_items_in_batch. A mean over no labels would be NaN.
        return self._entries([[[self._family.blank_picture]]], {}, device) | {"num_items_in_batch": 1}

    def plain_pipeline_patches(self) -> Patches:
        """Returns the family's patch layout. Raises ``RecipeError`` if pictures can differ in size."""
        require_one_size(self.recipe)
        return self._family.patches

    def read_sequences(self, batch: Mapping[str, Any], sequences: Sequences) -> list[SequenceReadback]:
        """Reads the batch's tokens back for a preview."""
        readbacks = []
        for number, items in enumerate(sequences):
            ids = as_array(batch["input_ids"][number])
            kinds, indexes_in_sample, positions = self._family.read_tokens(batch, number)
            samples = np.cumsum(indexes_in_sample == 0) - 1
            kinds[(samples >= len(items)) & (kinds == TokenKind.TEXT)] = TokenKind.PADDING
            loss = as_array(batch["labels"][number]) != IGNORED
            readbacks.append(SequenceReadback(ids, kinds, loss, samples, np.zeros_like(ids), positions))
        return readbacks

    def read_pixels(self, batch: Mapping[str, Any], sequences: Sequences, output: str) -> list[torch.Tensor]:
        """Reads one output's pixels back for a preview, without any blank pictures."""
        return self._family.read_pixels(batch, output)

    def _entries(self, sequences: list[_Samples], pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns a batch's entries. A shorter sequence is padded with one more sample without labels."""
        lengths = [sum(map(length_of, samples)) for samples in sequences]
        all_samples: _Samples = []
        for samples, length in zip(sequences, lengths, strict=True):
            all_samples += samples
            if length < max(lengths):
                all_samples.append([TextSegment((self._family.padding_id,) * (max(lengths) - length))])
        segments = [segment for sample in all_samples for segment in sample]
        sample_lengths = [length_of(sample) for sample in all_samples]
        boundaries = np.cumsum([0, *sample_lengths], dtype=np.int32)
        labels = labels_of(segments)
        # A sample's first token has no label, or the previous sample would be trained to predict it.
        labels[boundaries[:-1]] = IGNORED

        tokens = self._family.token_entries(all_samples, len(sequences))
        arrays = {
            "input_ids": tokens["input_ids"],
            "labels": labels.reshape(len(sequences), -1),
            **tokens,
            "cu_seq_lens_q": boundaries,
            "cu_seq_lens_k": boundaries.copy(),
        }
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        tensors |= self._family.pixel_entries(segments, pixels, device)
        batch: dict[str, Any] = {key: tensor.to(device) for key, tensor in tensors.items()}
        batch["max_length_q"] = batch["max_length_k"] = max(sample_lengths)
        # With a KV cache the model ignores sample boundaries, and only a batch entry turns the cache off.
        batch["use_cache"] = False
        return batch


def require_packing_support() -> None:
    """Raises an error if the installed transformers cannot keep packed samples apart.

    A warning would not be enough, because a model whose samples attend to each other still shows a plausible
    loss.
    """
    if torch.__version__ >= "2.6":  # torch's version object compares numerically, not as a string.
        require_transformers("4.55", "format 'transformers'", "older models cannot take packed sequences")
    else:
        require_transformers(
            "5.0",
            f"with torch {torch.__version__}, format 'transformers'",
            "older models let packed samples read each other (with torch 2.6 or newer, 4.55 is enough)",
        )
