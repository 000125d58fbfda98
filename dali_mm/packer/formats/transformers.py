"""``format: transformers``: packed rows that Qwen2-VL, Qwen2.5-VL and Qwen3-VL take as ``model(**batch)``."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from random import Random
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from dali_mm.core.format import Capacity, Format
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.options import Options
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.recipe import Recipe
from dali_mm.core.sample import Sample
from dali_mm.core.seeds import Key, digest, draws
from dali_mm.core.step import ClipStart, Grid, Segment, Shape, Step
from dali_mm.core.versions import require_transformers
from dali_mm.errors import RecipeError
from dali_mm.packer import sequence
from dali_mm.packer.pictures import require_one_size
from dali_mm.packer.qwen_families import Family, ModelFiles
from dali_mm.packer.sequence import IGNORED
from dali_mm.sources import contents
from dali_mm.storage.models import locate_model
from dali_mm.text.chat import PADS, Chat, Piece
from dali_mm.text.chatml import chatml_template
from dali_mm.text.tokenizer import CONTROL_TOKENS, Tokenizer

_DEFAULT_TOKENS = 36864
_TOKEN_TYPES = {"pictures": 1, "clips": 2}

_NEEDS_RATE = "format.tokens_per_second: Qwen2.5-VL's videos need it; see the model's config.json"

_log = logging.getLogger("dali_mm")

_Samples = Sequence[Sequence[Segment]]


class TransformersOptions(Options):
    name: str
    family: Family | None = None
    """By default what the model's files tell, or else `qwen2_vl`."""
    processor: str | Path | None = None
    """Where `config.json` and the processor's settings are read. By default the tokenizer's folder or name,
    also if it is given as an object."""
    tokens_per_second: Annotated[float, Field(gt=0, le=1000)] | None = None
    """For Qwen2.5-VL's position ids of video. By default from `config.json`."""
    always_image: bool = False
    """A row without a picture gets a blank one of 3 tokens and no loss, so that DDP finds a gradient for the
    vision tower."""
    tokens_in_text: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Control tokens that text may spell, such as `<|box_start|>`. Any other stays plain text."""


class Transformers(Format):
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        options = TransformersOptions.parse(dict(recipe.format), "format")
        require_packing_support()
        self.refuses = ("packing.attention", "dropout.text", "dropout.images")
        self.ignores = ("views", "colour", "outputs.omit")
        contents(recipe, taken=("conversations",))
        files = _model_files(options, recipe)
        self._family = files.family(options.family)
        self._visuals = files.visuals(self._family, recipe)
        self._tokens_per_second = options.tokens_per_second or files.tokens_per_second()
        if self._family == "qwen2_5_vl" and self._tokens_per_second is None:
            _log.warning("%s; until it is set, a video will stop the run", _NEEDS_RATE)
        self.patches = self._visuals.patches

        self._markers = (tokenizer.controls.image_start, tokenizer.controls.image_end)
        self._pads = {
            "pictures": tokenizer.add_control(PADS["image"]),
            "clips": tokenizer.add_control(PADS["video"]),
        }
        template = tokenizer.template(None) or tokenizer.template(files.chat_template()) or chatml_template
        if structural := set(options.tokens_in_text) & {*CONTROL_TOKENS, *PADS.values()}:
            raise RecipeError(
                f"format.tokens_in_text: {min(structural)} marks turns or media, so text cannot"
            )
        for token in options.tokens_in_text:
            tokenizer.add_control(token)
        self._chat, self._padding = (
            Chat(tokenizer, template, allowed=options.tokens_in_text),
            tokenizer.controls.turn_end,
        )
        self._blank = Segment(self._markers, Grid(1, 1, 1), "pictures")
        self._always_image = options.always_image

        self.limits = Capacity.of(
            recipe.packing, _DEFAULT_TOKENS, reserved=self._blank.length * options.always_image
        )
        self._recipe = recipe
        probe = self._chat.sample_text()
        self.facts = self._visuals.resume_key() | {
            "tokens_in_text": options.tokens_in_text,
            "family": self._family,
            "tokens_per_second": self._tokens_per_second,
            "always_image": options.always_image,
            "chat template": f"{digest(probe):016x}",
        }

    def lay_out(self, sample: Sample, key: Key = (), allowance: float = 1.0) -> tuple[Segment, ...]:
        parts: list[Piece | Segment] = []
        for place, piece in enumerate(self._chat.pieces(sample.turns)):
            if isinstance(piece.value, ImageRef):
                render = self._visuals.picture(piece.value, allowance)
                parts.append(Segment(self._markers, self._visuals.grid(render), "pictures", (render,)))
            elif isinstance(piece.value, Clip):
                parts += self._clip(piece.value, draws(*key, place), allowance)
            else:
                parts.append(piece)
        return tuple(sequence.text_segments(self._chat, parts))

    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        rows = [[item.segments for item in own] for _, own in groupby(step.items, lambda item: item.row)]
        return self._entries(rows, pixels, device, blanks=self._always_image)

    def has_uniform_pictures(self) -> bool:
        return require_one_size(self._recipe)

    def waits_for_pixels(self, step: Step) -> bool:
        return self._always_image and self.limits.rows > 1

    def filler(self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]) -> dict[str, Any]:
        # The loss is a sum over this number, where a mean over no labels would be NaN.
        return self._entries([[]], Pixels(), device, blanks=True) | {"num_items_in_batch": 1}

    def _clip(self, clip: Clip, random: Random, allowance: float) -> Iterator[Piece | Segment]:
        frames, times = self._visuals.frames(clip, random, allowance)
        group = self.patches.frames
        seconds, short = group * clip.duration / len(frames), -len(frames) % group
        renders = tuple(replace(frame, encoder="clips") for frame in frames + frames[-1:] * short)
        times += times[-1:] * short
        start = ClipStart(self._visuals.grid(renders[0], len(renders) // group), seconds)
        if self._family != "qwen3_vl":
            yield Segment(
                self._markers, start.grid, "clips", renders, ticks=self._ticks(start), opens_clip=start
            )
            return
        for first in range(0, len(renders), group):
            yield Piece(f"<{(times[first] + times[first + group - 1]) / 2:.1f} seconds>", False)
            own, grid = renders[first : first + group], self._visuals.grid(renders[0])
            yield Segment(self._markers, grid, "clips", own, opens_clip=None if first else start)

    def _ticks(self, start: ClipStart) -> tuple[int, ...]:
        if self._family != "qwen2_5_vl":
            return ()
        if self._tokens_per_second is None:
            raise RecipeError(_NEEDS_RATE)
        interval = np.float32(self._tokens_per_second) * np.float32(start.seconds)  # As the model rounds it.
        return tuple((np.arange(start.grid.frames, dtype=np.float32) * interval).astype(int).tolist())

    def _entries(
        self, rows: Sequence[_Samples], pixels: Pixels, device: torch.device, blanks: bool
    ) -> dict[str, Any]:
        """A blank picture and a row's padding are each one more sample, without labels."""
        if blanks:
            rows = [row if _has_picture(row) else [*row, [self._blank]] for row in rows]
        lengths = [sum(segment.length for sample in row for segment in sample) for row in rows]
        samples: list[Sequence[Segment]] = []
        for row, length in zip(rows, lengths, strict=True):
            samples += [
                *row,
                *[[Segment((self._padding,) * (max(lengths) - length))]] * (length < max(lengths)),
            ]

        placed = list(sequence.place(samples))
        ids, types = np.empty((2, len(rows) * max(lengths)), np.int64)
        labels, types[:] = np.full_like(ids, IGNORED), 0
        for one in placed:
            segment, span = one.segment, slice(one.start, one.start + one.segment.length)
            if segment.encoder:
                ids[span], types[span] = self._pads[segment.encoder], _TOKEN_TYPES[segment.encoder]
                ids[one.text_indexes(),], types[one.text_indexes(),] = segment.ids, 0
            else:
                ids[span], labels[span] = segment.ids, segment.labels or IGNORED
        sizes = [sum(segment.length for segment in sample) for sample in samples]
        starts = np.cumsum([0, *sizes], dtype=np.int32)
        labels[starts[:-1]] = IGNORED  # The sample before it would be taught to predict it.
        # The model finds a sample's border where the first row of positions starts again.
        positions = np.vstack(
            [np.arange(len(ids)) - np.repeat(starts[:-1], sizes), sequence.positions(placed)]
        )
        arrays = {
            "input_ids": ids.reshape(len(rows), -1),
            "labels": labels.reshape(len(rows), -1),
            "position_ids": positions.reshape(4, len(rows), -1),
            "mm_token_type_ids": types.reshape(len(rows), -1),
            "cu_seq_lens_q": starts,
            "cu_seq_lens_k": starts.copy(),
        }
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        tensors |= self._visual_entries([one.segment for one in placed], pixels, device)
        # A cache switches the finding of borders off, and only an entry of the batch reaches the text model.
        plain = {"max_length_q": max(sizes), "max_length_k": max(sizes), "use_cache": False}
        return {key: tensor.to(device) for key, tensor in tensors.items()} | plain

    def _visual_entries(
        self, segments: Sequence[Segment], pixels: Pixels, device: torch.device
    ) -> dict[str, torch.Tensor]:
        merge, entries = self.patches.merge, {}
        unmerged = torch.tensor([1, merge, merge])
        if pictures := [segment for segment in segments if segment.encoder == "pictures"]:
            entries["pixel_values"] = self._with_blanks(pictures, pixels.pictures, device)
            entries["image_grid_thw"] = torch.tensor([picture.grid for picture in pictures]) * unmerged
        if pixels.clips is not None:
            clips = [segment.opens_clip for segment in segments if segment.opens_clip]
            entries["pixel_values_videos"] = pixels.clips
            entries["video_grid_thw"] = torch.tensor([clip.grid for clip in clips]) * unmerged
            if self._family == "qwen2_5_vl":
                entries["second_per_grid_ts"] = torch.tensor(
                    [clip.seconds for clip in clips], dtype=torch.float32
                )
        return entries

    def _with_blanks(
        self, pictures: Sequence[Segment], made: torch.Tensor | None, device: torch.device
    ) -> torch.Tensor:
        if made is not None and all(picture.renders for picture in pictures):
            return made
        per_slot = self.patches.merge**2
        blank = torch.zeros(
            per_slot, self.patches.row_length, dtype=pixel_type(self._recipe.outputs), device=device
        )
        counts = [per_slot * picture.grid.slots for picture in pictures if picture.renders and picture.grid]
        real = iter(() if made is None else made.to(device).split(counts))
        return torch.cat([next(real) if picture.renders else blank for picture in pictures])


def require_packing_support() -> None:
    """Refuses rather than warns, since a model that lets samples read each other shows a plausible loss."""
    if torch.__version__ >= "2.6":  # torch's version compares by its numbers.
        require_transformers("4.55", "format 'transformers'", "older models cannot take packed sequences")
    else:
        require_transformers(
            "5.0",
            f"with torch {torch.__version__}, format 'transformers'",
            "older models let packed samples read each other (with torch 2.6 or newer, 4.55 is enough)",
        )


def _model_files(options: TransformersOptions, recipe: Recipe) -> ModelFiles:
    """The processor's folder, which is by default the tokenizer's."""
    if options.processor is not None:
        files = ModelFiles.read(locate_model("format.processor", str(options.processor), recipe.folder))
        if not files.image:
            raise RecipeError(
                f"format.processor: no settings of an image processor can be read from {files.place}"
            )
        return files
    if not isinstance(recipe.tokenizer, str):
        return ModelFiles.read(getattr(recipe.tokenizer, "name_or_path", "") or None)
    is_built_in = recipe.tokenizer == "bytes"
    return ModelFiles.read(
        None if is_built_in else locate_model("tokenizer", recipe.tokenizer, recipe.folder)
    )


def _has_picture(row: _Samples) -> bool:
    return any(segment.encoder == "pictures" for sample in row for segment in sample)
