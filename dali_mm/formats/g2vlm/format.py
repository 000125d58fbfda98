"""One packed sequence, with views for G2VLM's geometry encoder and pictures for its Qwen2-VL encoder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from dali_mm.core.format import Capacity, Format, FormatOptions, LayoutContext
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.readback import SequenceReadback, TokenKind, ViewReadback, as_array
from dali_mm.core.render import CLIP, PICTURES, VIEWS, Patches, Render
from dali_mm.core.sample import Part, Sample
from dali_mm.core.scene import Views
from dali_mm.core.segments import IGNORED, Segment, TextSegment, ViewsPlaceholder
from dali_mm.core.step import Sequences, Shape
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.formats.common.dataset_names import G2VLM_NAMES
from dali_mm.formats.common.pictures import require_one_size
from dali_mm.formats.common.sequence import Grid, GridSegment
from dali_mm.formats.common.views import (
    blank_cameras,
    blank_views,
    check_view_size,
    view_cameras,
    without_none,
)
from dali_mm.formats.common.visuals import ClipRule, Visuals
from dali_mm.formats.g2vlm.dropout import with_dropout
from dali_mm.formats.g2vlm.entries import sequence_entries
from dali_mm.geometry.camera import Floats, Size
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sections import WorkOptions
from dali_mm.sources.conversations.placeholders import join_text, listed_count
from dali_mm.text.chatml import ChatML

DEFAULT_TOKENS = 36864

_SCENE_PROMPT = "Reconstruct the 3D scene."
_PATCHES = Patches(side=14, merge=2, frames=2)
_VIEW_KEYS = (
    "packed_dino_image_tensor_list",
    "packed_depths",
    "packed_point_masks",
    "packed_world_points",
    "packed_intrinsics",
    "packed_extrinsics",
)


class G2VLMOptions(FormatOptions):
    """The recipe keys of ``format: g2vlm``."""

    patch: Annotated[int, Field(ge=1, le=256)] = 14
    """The geometry encoder's patches are this many pixels wide: 14 for DINOv2 and 16 for DINOv3. It must
    divide `views.size`."""


class G2VLM(Format):
    """Packs scenes, questions about scenes and conversations into the one sequence of a G2VLM batch."""

    options_type = G2VLMOptions
    options: G2VLMOptions
    keeps_whole_text = True
    collates_turns = False
    source_kinds = ("scenes", "scene_qa", "conversations")
    # Qwen2-VL-2B, with DINOv2-L for views
    model_work = WorkOptions(
        attention_tokens=36_000, picture_pixels=480, view_pixels=1000, attention_pixels=1_500_000
    )
    uses = (
        "tokenizer",
        "packing.max_tokens",
        "packing.max_sample_tokens",
        "packing.max_sample_images",
        "packing.max_pixels",
        "packing.attention",
        "packing.too_long",
        "packing.work",
        "views",
        "images",
        "videos",
        "colour",
        "dropout",
        "outputs.pixels",
        "outputs.omit.depth",
        "outputs.omit.mask",
        "outputs.omit.points",
    )
    ignores = ("outputs.omit.cam_points",)
    computes_with_pixels = False
    dataset_names = G2VLM_NAMES
    has_blank_filler = True
    is_blank_filler_safe = False

    def __init__(self, recipe: ResolvedRecipe, tokenizer: Tokenizer) -> None:
        super().__init__(recipe, tokenizer)
        self.view_patch = self.options.patch
        check_view_size(recipe, self.view_patch)
        self.capacity = Capacity.of(recipe.packing, DEFAULT_TOKENS, can_shrink=recipe.images.size is None)
        self._chat = ChatML(tokenizer)
        self._markers = (tokenizer.controls.image_start, tokenizer.controls.image_end)
        self._has_text = set(recipe.contents.values()) != {"scenes"}

    def lay_out(self, sample: Sample, context: LayoutContext) -> list[Segment]:
        """Returns a sample's segments. Turns that have roles are wrapped in ChatML."""
        images = sample.images or self.recipe.images
        dropout = self.recipe.dropout
        rule = ClipRule(images.min_pixels, images.max_pixels)
        visuals = Visuals(_PATCHES, CLIP, images, self.recipe.videos, rule)
        random = context.random()
        dropout_random = context.random(purpose="dropout") if dropout.text or dropout.images else None

        def segments_of(parts: Sequence[Part]) -> list[Segment]:
            return list(self._part_segments(parts, visuals, random, context.scale))

        turns = list(sample.turns)
        if turns[0].role is None:
            return segments_of([part for turn in turns for part in turn.parts])
        system = None
        if turns[0].role == "system" and all(isinstance(part, str) for part in turns[0].parts):
            system = "".join(map(str, turns.pop(0).parts))
        segments: list[Segment] = []
        system_ids = self._chat.system(system)
        is_turn_open = True
        for turn in turns:
            segments.append(
                TextSegment(system_ids + self._chat.next_turn(str(turn.role), close=is_turn_open))
            )
            is_answer = turn.role == "assistant" and bool(turn.parts)
            if is_answer:
                segments += self.closed_answer(segments_of(join_text(["\n", *turn.parts])), turn.loss)
            else:
                # G2VLM puts a space between a row's list of images and its text.
                listed = listed_count(turn)
                listed_images, other_parts = turn.parts[:listed], turn.parts[listed:]
                prompt = segments_of(
                    join_text([*listed_images, " ", *other_parts]) if listed_images else other_parts
                )
                if dropout_random and turn.role == "user":
                    prompt = list(with_dropout(prompt, dropout, dropout_random))
                segments += prompt
            system_ids = ()
            is_turn_open = not is_answer
        return segments

    def closed_answer(self, segments: Sequence[Segment], has_loss: bool) -> list[Segment]:
        """Returns an answer's segments with the token that ends the turn.

        With ``has_loss``, the text and the opening marker of each picture become labels. The first token is
        never a label, because it is the line break after the word "assistant".
        """
        *closed, last = segments
        end = self.tokenizer.controls.turn_end
        if isinstance(last, TextSegment):
            closed.append(TextSegment((*last.ids, end)))
        else:
            closed += [last, TextSegment((end,))]
        if not has_loss:
            return closed
        labelled: list[Segment] = []
        for segment in closed:
            if isinstance(segment, GridSegment):
                segment = replace(segment, labels=segment.markers[:1])
            elif isinstance(segment, TextSegment):
                segment = replace(segment, labels=segment.ids if labelled else (IGNORED, *segment.ids[1:]))
            labelled.append(segment)
        return labelled

    def scene_text_tokens(self) -> int:
        """Returns the length of the prompt before a scene's views."""
        return len(self.tokenizer.encode(_SCENE_PROMPT))

    def view_tokens(self, size: Size) -> int:
        """Returns the number of tokens of one view: one for each patch, plus two markers."""
        return self._view(size).length

    def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
        """Returns one grid segment for each view."""
        return tuple(self._view(view.view.turned_size, view) for view in views)

    def collate(self, sequences: Sequences, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        """Returns the packed sequence with its pictures, views and cameras, under G2VLM's keys."""
        (items,) = sequences
        batch = self._sequence_entries([item.segments for item in items], device)
        batch["batch_data_indexes"] = [
            {"data_indexes": item.draw_index, "worker_id": 0, "dataset_name": item.id.source}
            for item in items
        ]
        if PICTURES in pixels:
            batch["packed_vit_images"] = pixels[PICTURES].to(device)
        if VIEWS in pixels:
            views = [(item, render) for item in items for render in item.renders if render.geometry]
            batch |= _view_entries(pixels, *view_cameras([render for _, render in views]), device)
            batch["packed_view_infos"] = [render.name for _, render in views]
            # G2VLM's trainer expects a path only where a row named the frame.
            batch["packed_image_paths"] = [
                render.image.blob.name if isinstance(item.sample.geometry, Views) else ""
                for item, render in views
            ]
        return batch

    def blank_filler(
        self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]
    ) -> dict[str, Any]:
        """Returns a batch without loss that still runs each encoder that the recipe uses.

        If ``shape`` is given, the batch has views with all-false masks. If the recipe has text, the batch has
        a blank picture and one label of weight 0.
        """
        segments = [self._view(shape.size)] * shape.views if shape else []
        if self._has_text:
            segments.append(GridSegment(self._markers, Grid(1, 1, 1), PICTURES))
        batch = self._sequence_entries([segments], device)
        batch["batch_data_indexes"] = []
        if self._has_text:
            batch["packed_label_ids"] = torch.tensor([self.tokenizer.controls.turn_end], device=device)
            batch["ce_loss_indexes"] = torch.tensor([batch["sequence_length"] - 1], device=device)
            batch["ce_loss_weights"] = torch.zeros(1, dtype=torch.float32, device=device)
            batch["packed_vit_images"] = torch.zeros(
                _PATCHES.merge**2,
                _PATCHES.values_per_patch,
                dtype=pixel_type(self.recipe.outputs),
                device=device,
            )
        if shape:
            pixels = blank_views(shape, self.recipe.outputs, device)
            batch |= _view_entries(pixels, *blank_cameras(shape), device)
            batch["packed_view_infos"] = [f"scannet/filler/{view}" for view in range(shape.views)]
            batch["packed_image_paths"] = [""] * shape.views
        return batch

    def plain_pipeline_patches(self) -> Patches | None:
        """Returns the patch layout of pictures, or None if the recipe has only scenes."""
        if not self._has_text:
            return None
        require_one_size(self.recipe)
        return _PATCHES

    def read_sequences(self, batch: Mapping[str, Any], sequences: Sequences) -> list[SequenceReadback]:
        """Reads the batch's one sequence back for a preview."""
        length = batch["sequence_length"]
        ids, kinds, loss = np.full(length, -1), np.zeros(length, np.int64), np.zeros(length, bool)
        ids[as_array(batch["packed_text_indexes"])] = as_array(batch["packed_text_ids"])
        for encoder, kind in (("vit", TokenKind.PICTURE), ("dino", TokenKind.VIEW)):
            if f"packed_{encoder}_token_indexes" in batch:
                kinds[as_array(batch[f"packed_{encoder}_token_indexes"])] = kind
        if "ce_loss_indexes" in batch:
            loss[as_array(batch["ce_loss_indexes"]) + 1] = True
        samples = np.repeat(np.arange(len(batch["sample_lens"])), batch["sample_lens"])[:length]
        blocks = np.zeros(length, np.int64)
        if "split_lens" in batch:
            block_ids = [
                number if mode == "full" else 0 for number, mode in enumerate(batch["attn_modes"], 1)
            ]
            blocks = np.repeat(block_ids, batch["split_lens"])[:length]
        positions = dict(zip(("time", "row", "column"), as_array(batch["packed_position_ids"]), strict=True))
        masks = batch.get("nested_attention_masks", [])
        return [SequenceReadback(ids, kinds, loss, samples, blocks, positions, masks)]

    def read_pixels(self, batch: Mapping[str, Any], sequences: Sequences, output: str) -> list[torch.Tensor]:
        """Returns the patches of the batch's pictures for a preview."""
        return [batch["packed_vit_images"]]

    def read_views(self, batch: Mapping[str, Any]) -> Iterator[ViewReadback]:
        """Yields the batch's views for a preview, or nothing if a needed key is omitted."""
        if all(key in batch for key in _VIEW_KEYS):
            yield from map(ViewReadback, *(batch[key] for key in _VIEW_KEYS))

    def _part_segments(
        self, parts: Sequence[Part], visuals: Visuals, random: Random, scale: float
    ) -> Iterator[Segment]:
        """Yields the segments of a turn's parts. Each frame of a video becomes a separate picture."""
        for part in parts:
            if isinstance(part, str):
                yield TextSegment(self.tokenizer.encode(part))
            elif isinstance(part, ImageRef | Clip):
                if isinstance(part, Clip):
                    renders, _ = visuals.frames(part, random, scale)
                else:
                    renders = [visuals.picture(part, scale)]
                for render in renders:
                    yield GridSegment(self._markers, visuals.grid(render), PICTURES, (render,))
            else:
                yield TextSegment(self.tokenizer.encode(_SCENE_PROMPT))
                yield ViewsPlaceholder()

    def _view(self, size: Size, *renders: Render) -> GridSegment:
        grid = Grid(1, size.height // self.view_patch, size.width // self.view_patch)
        return GridSegment(self._markers, grid, VIEWS, renders)

    def _sequence_entries(self, samples: Sequence[Sequence[Segment]], device: torch.device) -> dict[str, Any]:
        padded_length = self.capacity.max_tokens if self.recipe.packing.attention == "flex" else None
        return sequence_entries(samples, _PATCHES.merge, padded_length, device)


def _view_entries(pixels: Pixels, poses: Floats, intrinsics: Floats, device: torch.device) -> dict[str, Any]:
    tensors = {
        "packed_dino_image_tensor_list": pixels[VIEWS],
        "packed_depths": pixels.get("depth"),
        "packed_world_points": pixels.get("points"),
        "packed_point_masks": pixels.get("mask"),
        "packed_extrinsics": torch.from_numpy(poses.astype(np.float32)),
        "packed_intrinsics": torch.from_numpy(intrinsics.astype(np.float32)),
    }
    return {key: tensor.to(device) for key, tensor in without_none(tensors).items()}
