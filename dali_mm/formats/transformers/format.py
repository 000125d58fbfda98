"""Packed or padded batches that a vision-language model of transformers takes as ``model(**batch)``."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dali_mm.core.batch import Batch
from dali_mm.core.format import Capacity, Format, LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.pixels import GEOMETRY_CHANNELS, Pixels
from dali_mm.core.readback import SequenceReadback, TokenKind, ViewReadback, as_array
from dali_mm.core.render import VIEWS, Patches
from dali_mm.core.sample import ObjectName, Region, Sample, SampleId, Turn
from dali_mm.core.scene import Views
from dali_mm.core.segments import IGNORED, Marks, SampleBreak, Segment, TextSegment, ViewSegment
from dali_mm.core.step import Item, Sequences, Shape
from dali_mm.core.tokenizer import Template, Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.common.sequence import length_of, tokenised
from dali_mm.formats.transformers.entries import Samples, concatenated, packed_entries, padded_entries
from dali_mm.formats.transformers.families import open_family
from dali_mm.formats.transformers.family import VIDEOS, Family
from dali_mm.formats.transformers.grounding import Grounding
from dali_mm.formats.transformers.model_work import model_work
from dali_mm.formats.transformers.options import TransformersOptions
from dali_mm.formats.transformers.prompts import Reference, prompt_and_reference
from dali_mm.formats.transformers.self_check import compare_with_processor
from dali_mm.formats.transformers.spatial.encoder import SecondEncoder
from dali_mm.formats.transformers.spatial.groups import BLANK
from dali_mm.formats.transformers.spatial.trainers import STYLES
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sampling import SamplingOptions, keys_that_are_set
from dali_mm.recipe.views import SAMPLING_KEYS
from dali_mm.text.chat import Chat
from dali_mm.text.coordinates import may_hold_coordinates
from dali_mm.text.jinja import JinjaTemplate
from dali_mm.text.pieces import Piece
from dali_mm.util.seeds import digest
from dali_mm.util.versions import require_transformers

_DEFAULT_TOKENS = 4096
"""The logits of a model with 150,000 tokens in its vocabulary then take about 9 GB in a training step."""
TRIAL_TOKENS = 12
_MAX_PADDED_SAMPLES = 256
"""A padded batch has at most this many samples, unless the recipe sets ``packing.rows``."""


class Transformers(Format):
    """Batches conversations for a model of transformers. A ``Family`` supplies what depends on the model."""

    options_type = TransformersOptions
    options: TransformersOptions
    keeps_whole_text = True
    collates_turns = False
    source_kinds = ("conversations", "scene_qa")
    uses: tuple[str, ...] = (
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
        "packing.work",
        "packing.pad_to",
        "images",
        "videos",
        "outputs.pixels",
    )
    ignores = ("views", "colour", "outputs.omit")
    has_blank_filler = True
    takes_tools_and_regions = True
    advice_on_spelt_tokens = (
        "List it in format.tokens_in_text if the token is meant, or else remove it from the rows."
    )

    def __init__(self, recipe: ResolvedRecipe, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, tokenizer)
        options = self.options
        family = open_family(recipe, tokenizer, options, self._use)
        if family.takes_levels:  # The renderers read their type of pixels here.
            outputs = recipe.outputs.model_copy(update={"pixels": "uint8"})
            self.recipe = recipe.model_copy(update={"outputs": outputs})
        self.tokens_in_text, self.takes_prompts = options.tokens_in_text, options.generate
        self._encoder = self._open_second_encoder(recipe)
        self._has_several_ranks = False
        self._always_has_picture = bool(options.always_image) and not options.generate
        self._pad_to = None if options.generate else recipe.packing.pad_to
        if self._pad_to == "max_tokens" and not family.takes_sample_indexes:
            family.takes_borders = False  # Their number varies, and the positions tell them too.
        self.capacity = self._with_padding(self._capacity())
        self.model_work = model_work(family.files)
        sequences = self.capacity.sequences
        # Inserting blank pictures between the real pictures of other sequences copies the pixels.
        inserts_blanks = self._always_has_picture and self.capacity.is_packed and sequences > 1
        self.computes_with_pixels = family.copies_pixels(sequences) or inserts_blanks or self._is_a_trainers
        self.notices += family.notices
        self.pixel_path = family.pixel_path

    def _open_second_encoder(self, recipe: ResolvedRecipe) -> SecondEncoder | None:
        """Returns the encoder, if there is one, and declares the keys that it and any scenes use."""
        options = self.options.second_encoder
        if any(getattr(source, "scenes_from", ()) for source in recipe.source_options.values()):
            self.uses += tuple(f"views.{key}" for key in SAMPLING_KEYS)
        for index, source in enumerate(recipe.source_options.values()):
            if isinstance(source, SamplingOptions) and source.colour and "colour" in source.model_fields_set:
                raise RecipeError(
                    f"sources[{index}].colour: format 'transformers' does not jitter scene_qa rows"
                )
        if options is None:
            return None
        self.uses += tuple(f"outputs.omit.{name}" for name in GEOMETRY_CHANNELS)
        for key in sorted(keys_that_are_set(recipe.written.views).keys() - SAMPLING_KEYS):
            raise RecipeError(
                f"views.{key}: a view shows its whole picture, at the size in format.second_encoder"
            )
        encoder = STYLES[options.style](options, self._family, recipe.outputs)
        self.is_blank_filler_safe = encoder.is_any_batch_fine
        if (
            not encoder.is_any_batch_fine
            and keys_that_are_set(recipe.packing).get("strategy", "padded") != "padded"
        ):
            raise RecipeError(
                f"packing.strategy: the model of the style {options.style} takes only padded batches"
            )
        return encoder

    @property
    def _is_a_trainers(self) -> bool:
        return bool(self._encoder and not self._encoder.is_any_batch_fine)

    def _use(self, family: Family) -> None:
        """Lays samples out with the family from now on, unless it differs from the model's processor."""
        self._family, allowed = family, self.options.tokens_in_text
        if structural := set(allowed).intersection(family.structural_tokens):
            raise RecipeError(
                f"format.tokens_in_text: {min(structural)} marks turns or media, so text cannot stand for it"
            )
        for token in allowed:
            self.tokenizer.add_control(token)
        template = self._template()
        self._template_source = template.source if isinstance(template, JinjaTemplate) else ""
        self.structure = " ".join([*family.structural_tokens, self._template_source])
        self._chat = Chat(self.tokenizer, template, media_markers=family.media_markers, allowed=allowed)
        compare_with_processor(family, self.segments_of)

    def _template(self) -> Template:
        """Returns the processor's chat template, or else the tokenizer's or the default one."""
        family, variables = self._family, self.options.chat_template_kwargs
        template = self.tokenizer.template(family.chat_template or family.files.chat_template(), variables)
        if template is None and variables:
            raise RecipeError("format.chat_template_kwargs: the model has no chat template to read them")
        return template or family.default_template

    def _capacity(self) -> Capacity:
        """Returns the limits of a batch. Only a model that keeps samples apart is packed for by default."""
        family, packing = self._family, self.recipe.packing
        is_default = "strategy" not in packing.model_fields_set
        if self.options.generate or self._is_a_trainers or (is_default and not family.keeps_samples_apart):
            packing = packing.model_copy(update={"strategy": "padded"})
        reserved = family.blank_picture.length if self._always_has_picture else 0
        capacity = Capacity.of(
            packing, _DEFAULT_TOKENS, reserved=reserved, can_shrink=self.recipe.images.size is None
        )
        if packing.max_sample_tokens is None and (context := family.files.context_tokens):
            capacity = replace(capacity, max_sample_tokens=min(capacity.max_sample_tokens, context))
        if capacity.is_packed:
            require_packing_support()
            if cause := family.why_not_packed:
                raise RecipeError(
                    f"packing.strategy: {family.files.location} cannot be packed for, because {cause}"
                )
            if not (family.keeps_samples_apart or self.recipe.is_packing_proven):
                message = (
                    f"packing.strategy: {family.files.location} is not known to keep packed samples apart. "
                    "Check it with dali_mm.testing.assert_no_leakage, or remove the key and give the Loader "
                    "the model."
                )
                family.report("unproven packing", message)
            if family.takes_sample_indexes or not family.takes_borders:
                return _as_one_sequence(capacity)
        elif "rows" not in packing.model_fields_set:
            return replace(
                capacity, sequences=_MAX_PADDED_SAMPLES, max_padded_tokens=capacity.max_tokens + reserved
            )
        return capacity

    def _with_padding(self, capacity: Capacity) -> Capacity:
        length = capacity.max_tokens + capacity.reserved
        if self._pad_to == "max_tokens":
            if capacity.max_padded_tokens:
                raise RecipeError("packing.pad_to: padded batches of one shape need packing.rows")
            return replace(capacity, multiple=length)
        if length % (multiple := self._pad_to or 1):
            raise RecipeError(f"packing.pad_to: a sequence of {length} tokens is no multiple of {multiple}")
        return replace(capacity, multiple=multiple)

    def train_on_several_ranks(self) -> None:
        """Makes every batch run the vision tower equally often, unless ``always_image`` is false."""
        family = self._family
        if self.options.always_image is False or self.options.generate:
            return
        family.train_on_several_ranks()
        self._has_several_ranks = True
        video = family.blank_video.length if family.blank_video else 0
        picture = 0 if self._always_has_picture else family.blank_picture.length
        self.capacity = replace(self.capacity, blank_tokens=(picture + video, video))
        if self._pad_to == "max_tokens":  # Even a lone sample must leave room for them.
            room = min(self.capacity.max_sample_tokens, self.capacity.max_tokens - picture - video)
            self.capacity = replace(self.capacity, max_sample_tokens=room)

    def resume_key(self) -> dict[str, Any]:
        """Returns the family's settings, the format's options and a hash of the chat template's output."""
        options = self.options
        return self._family.resume_key() | {
            "tokens_in_text": options.tokens_in_text,
            "family": self._family.name,
            "always_image": bool(options.always_image),
            "chat template": f"{digest(self._chat.sample_text()):016x}",
            "chat template's source": f"{digest(self._template_source):016x}",
            "chat_template_kwargs": sorted(options.chat_template_kwargs.items()),
            "generate": options.generate,
            "second_encoder": options.second_encoder and [*options.second_encoder],
            "is packed": self.capacity.is_packed,
            "has a limit on padded tokens": self.capacity.max_padded_tokens is not None,
        }

    def lay_out(self, sample: Sample, context: LayoutContext) -> list[Segment]:
        """Applies the chat template to a conversation, and returns its text, picture and video segments.

        If the template rewrites earlier answers, the segments are those of several samples.
        """
        kinds = {type(part) for turn in sample.turns for part in turn.parts}
        if Clip in kinds:
            self._family.require_video()
        turns: Sequence[Turn] = sample.turns
        notes: list[Segment] = []
        if (
            Region in kinds
            or ObjectName in kinds
            or ((ImageRef in kinds or sample.coordinates) and may_hold_coordinates(turns))
        ):
            grounding = Grounding(self._family, sample, context)
            turns = grounding.turns()
            notes += [Marks(tuple(grounding.marks))] if grounding.marks else []
        if Views in kinds:
            turns = [
                replace(turn, parts=tuple(part for part in turn.parts if type(part) is not Views))
                for turn in turns
            ]
        if self._encoder:
            turns = self._encoder.turns(turns, context)
        segments: list[Segment] = []
        if self.options.generate:
            prompt, reference = prompt_and_reference(turns)
            pieces = self._chat.pieces(prompt, sample.tools, context.notices, opens_answer=True)
            segments = [*self._segments(pieces, context), *notes, reference]
        else:
            for pieces in self._chat.samples(turns, sample.tools, context.notices):
                segments += [SampleBreak(), *self._segments(pieces, context), *notes]
            del segments[0]
        return self._encoder.with_views(segments, sample) if self._encoder else segments

    def _segments(self, pieces: Sequence[Piece], context: LayoutContext) -> list[Segment]:
        return tokenised(self._chat, self._family.parts(pieces, context))

    def segments_of(self, turns: Sequence[Turn]) -> list[Segment]:
        """Returns the segments of a whole conversation, with nothing added to the template's output."""
        context = LayoutContext(self.recipe.seed, SampleId("", 0, 0))
        return self._segments(self._chat.pieces(turns), context)

    def collate(self, sequences: Sequences, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the keyword arguments of the model's ``forward``, or of its ``generate``."""
        items = [item for items in sequences for item in items]
        batch = self._batch(items, self._samples(sequences), pixels, device)
        batch.fields = tuple(dict(item.sample.fields or {}) for item in items)
        if self.options.generate:
            segments = concatenated([item.segments for item in items])
            batch.references = tuple(segment.text for segment in segments if isinstance(segment, Reference))
        return batch

    def reads_pixels(self, pixels: Pixels) -> bool:
        """On several ranks, a video's patches are joined with those of pictures."""
        return super().reads_pixels(pixels) or (self._has_several_ranks and VIDEOS in pixels)

    def blank_filler(
        self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]
    ) -> dict[str, Any]:
        """Returns a batch that holds one blank picture and has a loss of 0."""
        blanks = self._blanks([]) or [self._family.blank_picture]
        batch = self._batch([], [[blanks]], {}, device)
        batch.fields = ()
        if self.options.generate:
            batch.references = ()
        else:
            # The model divides its summed loss by num_items_in_batch. A mean over no labels would be NaN.
            batch["num_items_in_batch"] = 1
        return batch

    def plain_pipeline_patches(self) -> Patches:
        """Returns the family's patch layout. Raises ``RecipeError`` if pictures can differ in size."""
        if self._encoder:
            raise RecipeError(
                "format.second_encoder: a plain pipeline gives no views of pictures; use a Loader"
            )
        return self._family.plain_pipeline_patches()

    def read_sequences(self, batch: Mapping[str, Any], sequences: Sequences) -> list[SequenceReadback]:
        """Reads the batch's tokens back for a preview."""
        readbacks = []
        for number, items in enumerate(sequences):
            ids = as_array(batch["input_ids"][number])
            kinds, indexes_in_sample, positions = self._family.read_tokens(batch, number)
            samples = np.cumsum(indexes_in_sample == 0) - 1
            kinds[(samples >= len(items)) & (kinds == TokenKind.TEXT)] = TokenKind.PADDING
            samples[indexes_in_sample < 0] = -1
            labels = as_array(batch["labels"][number]) if "labels" in batch else np.full_like(ids, IGNORED)
            loss = labels != IGNORED
            readbacks.append(SequenceReadback(ids, kinds, loss, samples, np.zeros_like(ids), positions))
        return readbacks

    def read_pixels(self, batch: Mapping[str, Any], sequences: Sequences, output: str) -> list[torch.Tensor]:
        """Reads one output's pixels back for a preview, without any blank pictures."""
        return self._family.read_media(batch, list(map(concatenated, self._samples(sequences))), output)

    def read_views(self, batch: Any) -> Iterator[ViewReadback]:
        """Reads the views back for a preview. What a view lacks is None."""
        for group in batch.views if self._encoder else ():
            for index in range(len(group["images"]) if group["sample"] != BLANK else 0):
                keys = ("images", "depth", "mask", "points", "intrinsics", "poses")
                yield ViewReadback._make(group[key][index] if key in group else None for key in keys)

    def _samples(self, sequences: Sequences) -> list[Samples]:
        """Returns the samples of each sequence, with any blank pictures and videos."""
        sequence_samples = [[_model_segments(item) for item in items] for items in sequences]
        if not (self._always_has_picture or self._has_several_ranks):
            return list(sequence_samples)
        if self._always_has_picture and self.capacity.is_packed:
            for samples in sequence_samples:
                if not any(segment.images for segment in concatenated(samples)):
                    samples.append([self._family.blank_picture])
        segments = [segment for samples in sequence_samples for segment in concatenated(samples)]
        if blanks := self._blanks(segments):
            # In a padded batch they share a sequence with a sample, whose tokens cannot attend to them.
            min(sequence_samples, key=lambda samples: length_of(concatenated(samples))).append(blanks)
        return list(sequence_samples)

    def _blanks(self, segments: Sequence[Segment]) -> list[Segment]:
        """Returns the blank picture and the blank video that a batch of these segments needs."""
        family, blanks = self._family, []
        outputs = {segment.renders[0].output for segment in segments if segment.renders}
        video = family.blank_video if self._has_several_ranks else None
        # For most models, a video runs the vision tower just as a picture does.
        needs_picture = self._always_has_picture or (self._has_several_ranks and (video or not outputs))
        if needs_picture and not any(segment.images for segment in segments):
            blanks.append(family.blank_picture)
        if video and VIDEOS not in outputs:
            blanks.append(video)
        return blanks

    def _batch(
        self, items: Sequence[Item], sequences: Sequence[Samples], pixels: Pixels, device: torch.device
    ) -> Batch:
        family, capacity = self._family, self.capacity
        sequences, patches = family.in_one_call(
            sequences, _patches(pixels), is_required=self._has_several_ranks
        )
        if self._pad_to == "max_tokens":
            sequences = [
                *sequences,
                *[[[TextSegment((family.padding_id,))]]] * (capacity.sequences - len(sequences)),
            ]
        if capacity.is_packed:
            entries = packed_entries(
                family, sequences, patches, device, capacity.multiple, capacity.max_sample_tokens
            )
        else:
            entries = padded_entries(
                family,
                sequences,
                patches,
                device,
                are_prompts=self.options.generate,
                # The model would give a video that comes as a picture the positions of one.
                has_positions=self._has_several_ranks and VIDEOS in pixels and VIDEOS not in patches,
                multiple=capacity.multiple,
            )
        return self._with_views(entries, items, sequences, pixels, device)

    def _with_views(
        self,
        entries: dict[str, Any],
        items: Sequence[Item],
        sequences: Sequence[Samples],
        pixels: Pixels,
        device: torch.device,
    ) -> Batch:
        return (
            self._encoder.batch(entries, items, sequences, pixels, device)
            if self._encoder
            else Batch(entries)
        )

    def entries_alone(self, item: Item, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns one sample as the model's processor would give it, without labels, positions or blanks."""
        sequences, pixels = self._family.in_one_call([[_model_segments(item)]], pixels, is_required=False)
        return padded_entries(self._family, sequences, pixels, device, are_prompts=True) | {
            "use_cache": False
        }

    def trial_entries(self, samples: Sequence[tuple[str, int]], device: torch.device) -> dict[str, Any]:
        """Returns a packed batch. Each sample is a text, with a blank picture after so many of its tokens.

        Each text is cut to the same number of tokens. If batches have several sequences, this one has two.
        """
        segments: list[list[Segment]] = []
        for text, lead in samples:
            ids = tuple(self.tokenizer.encode(text))[:TRIAL_TOKENS]
            segments.append([TextSegment(ids[:lead]), self._family.blank_picture, TextSegment(ids[lead:])])
        sequences = [segments] * min(self.capacity.sequences, 2)
        return self._with_views(
            packed_entries(self._family, sequences, {}, device), [], sequences, {}, device
        )


def _as_one_sequence(capacity: Capacity) -> Capacity:
    """Returns the capacity of a batch whose sequences are joined into one."""
    rows = capacity.sequences
    return replace(
        capacity,
        sequences=1,
        max_tokens=rows * (capacity.max_tokens + capacity.reserved) - capacity.reserved,
        max_images=capacity.max_images and rows * capacity.max_images,
    )


def _model_segments(item: Item) -> list[Segment]:
    """Returns a sample's segments without those that only carry something to the batch or its preview."""
    return [segment for segment in item.segments if type(segment) not in (Marks, Reference, ViewSegment)]


def _patches(pixels: Pixels) -> Pixels:
    """Returns the pixels that the model's own encoder gets."""
    return {
        name: values for name, values in pixels.items() if name != VIEWS and name not in GEOMETRY_CHANNELS
    }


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
