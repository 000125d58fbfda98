"""``format: g2vlm``: one packed sequence, with views for the geometry encoder and pictures for Qwen2-VL's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from dali_mm.core.format import Capacity, Format
from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.options import Options
from dali_mm.core.pixels import Pixels, ViewTensors, pixel_type, present
from dali_mm.core.recipe import PackingOptions, Recipe
from dali_mm.core.render import CLIP, Render
from dali_mm.core.sample import Part, Sample, Turn, Views
from dali_mm.core.seeds import Key, draws
from dali_mm.core.step import Grid, Segment, Shape, Step
from dali_mm.geometry.camera import Floats, Size
from dali_mm.packer import sequence
from dali_mm.packer.cameras import blank_cameras, check_view_size, view_cameras
from dali_mm.packer.masks import dense_mask
from dali_mm.packer.pictures import require_one_size
from dali_mm.packer.visuals import ClipRule, Visuals
from dali_mm.sources import contents
from dali_mm.sources.placeholders import join_text
from dali_mm.text.chatml import ChatML
from dali_mm.text.tokenizer import Tokenizer

DEFAULT_TOKENS = 36864


class G2VLMOptions(Options):
    name: str
    patch: Annotated[int, Field(ge=1, le=256)] = 14
    """The side of a view's patches: 14 for DINOv2 and 16 for DINOv3. `views.size` is a multiple of it."""


class G2VLM(Format):
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self.view_patch = G2VLMOptions.parse(dict(recipe.format), "format").patch
        self.facts = {"patch": self.view_patch}
        self.refuses = ("packing.rows", "packing.max_images", "packing.strategy")
        contents(recipe, taken=("scenes", "scene_qa", "conversations"))
        check_view_size(recipe, self.view_patch)
        self._recipe, self._tokenizer, self._chat = recipe, tokenizer, ChatML(tokenizer)
        self._markers = (tokenizer.controls.image_start, tokenizer.controls.image_end)
        self.limits = Capacity.of(recipe.packing, DEFAULT_TOKENS)

    def has_uniform_pictures(self) -> bool:
        return contents(self._recipe) != {"scenes"} and require_one_size(self._recipe)

    def view_tokens(self, size: Size) -> int:
        return self._view(size).length

    def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
        return tuple(self._view(view.view.turned_size, view) for view in views)

    def lay_out(self, sample: Sample, key: Key = (), allowance: float = 1.0) -> tuple[Segment, ...]:
        images = sample.images or self._recipe.images
        rule = ClipRule(images.min_pixels, images.max_pixels)
        visuals = Visuals(self.patches, CLIP, images, self._recipe.videos, rule)
        laid_out = partial(self._segments, visuals, draws(*key), allowance)
        turns = list(sample.turns)
        if turns[0].role is None:
            return tuple(laid_out([part for turn in turns for part in turn.parts]))
        system = None
        if turns[0].role == "system" and all(isinstance(part, str) for part in turns[0].parts):
            system = "".join(map(str, turns.pop(0).parts))
        segments, lead, is_open = [], self._chat.system(system), True
        for turn in turns:
            segments.append(Segment(lead + self._chat.next_turn(str(turn.role), close=is_open)))
            answers = turn.role == "assistant" and bool(turn.parts)
            if answers:
                segments += self._answer(turn, laid_out)
            else:
                listed, words = turn.parts[: turn.listed], turn.parts[turn.listed :]
                parts = join_text([*listed, " ", *words]) if listed else words  # As G2VLM has it.
                segments += laid_out(parts, condition=turn.role == "user")
            lead, is_open = (), not answers
        return tuple(segments)

    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        batch = sequence_entries([item.segments for item in step.items], self._recipe.packing, device)
        batch["batch_data_indexes"] = [
            {"data_indexes": item.place, "worker_id": 0, "dataset_name": item.id.source}
            for item in step.items
        ]
        if pixels.pictures is not None:
            batch["packed_vit_images"] = pixels.pictures.to(device)
        if pixels.views is not None:
            views = [(item, render) for item in step.items for render in item.renders if render.geometry]
            batch |= _view_entries(pixels.views, *view_cameras(step.renders), device)
            batch["packed_view_infos"] = [render.name for _, render in views]
            # G2VLM's trainer expects a path only where a row named the frame.
            batch["packed_image_paths"] = [
                render.image.blob.name if isinstance(item.sample.geometry, Views) else ""
                for item, render in views
            ]
        return batch

    def filler(self, shape: Shape | None, device: torch.device, examples: Sequence[Sample]) -> dict[str, Any]:
        """Views under false masks, and a picture with a label of weight 0, as far as the recipe has each."""
        end, has_text = self._tokenizer.controls.turn_end, contents(self._recipe) != {"scenes"}
        segments = [self._view(shape.size)] * shape.views if shape else []
        if has_text:
            segments += [Segment(self._markers, Grid(1, 1, 1), "pictures", labels=(end,), attention="full")]
        batch = sequence_entries([segments], self._recipe.packing, device)
        batch["batch_data_indexes"] = []
        if has_text:
            batch["ce_loss_weights"].zero_()
            batch["packed_vit_images"] = batch["ce_loss_weights"].new_zeros(
                4, self.patches.row_length, dtype=pixel_type(self._recipe.outputs)
            )
        if shape:
            batch |= _view_entries(
                ViewTensors.blank(shape, self._recipe.outputs, device), *blank_cameras(shape), device
            )
            batch["packed_view_infos"] = [f"scannet/filler/{view}" for view in range(shape.views)]
            batch["packed_image_paths"] = [""] * shape.views
        return batch

    def _view(self, size: Size, *renders: Render) -> Segment:
        grid = Grid(1, size.height // self.view_patch, size.width // self.view_patch)
        return Segment(self._markers, grid, "views", renders, attention="full")

    def _segments(
        self,
        visuals: Visuals,
        random: Random,
        allowance: float,
        parts: Sequence[Part],
        condition: bool = False,
    ) -> Iterator[Segment]:
        """Each frame of a clip is a picture of its own."""
        for part in parts:
            if isinstance(part, str):
                yield Segment(self._tokenizer.encode(part), condition=condition)
            elif isinstance(part, ImageRef | Clip):
                if isinstance(part, Clip):
                    renders, _ = visuals.frames(part, random, allowance)
                else:
                    renders = [visuals.picture(part, allowance)]
                for render in renders:
                    grid = visuals.grid(render)
                    yield Segment(
                        self._markers, grid, "pictures", (render,), attention="full", condition=condition
                    )
            else:
                yield Segment(encoder="views")

    def _answer(
        self, turn: Turn, laid_out: Callable[[Sequence[Part]], Iterator[Segment]]
    ) -> Iterator[Segment]:
        """The assistant's line break, its parts and the end of its turn, each token predicting the next."""
        first, *rest = turn.parts
        parts = [f"\n{first}", *rest] if isinstance(first, str) else ["\n", first, *rest]
        if not isinstance(parts[-1], str):
            parts.append("")
        segments = list(laid_out(parts))
        segments[-1] = Segment((*segments[-1].ids, self._tokenizer.controls.turn_end))
        for segment, following in zip(segments, [*segments[1:], Segment()], strict=True):
            labels = following.ids[:1] if segment.grid else segment.ids[1:] + following.ids[:1]
            yield replace(segment, labels=labels) if turn.loss else segment


def sequence_entries(
    samples: Sequence[Sequence[Segment]], packing: PackingOptions, device: torch.device
) -> dict[str, Any]:
    """Every key that follows from the segments alone."""
    placed = list(sequence.place(samples))
    lengths = [sum(segment.length for segment in segments) for segments in samples]
    arrays: dict[str, Any] = {
        "packed_text_ids": sequence.joined([one.segment.ids for one in placed]),
        "packed_text_indexes": sequence.joined([one.text_indexes() for one in placed]),
        "packed_position_ids": sequence.positions(placed),
    }
    batch: dict[str, Any] = {"sequence_length": sum(lengths), "sample_lens": lengths}
    if labelled := [one for one in placed if one.segment.labels]:
        counts = np.array([len(one.segment.labels) for one in labelled])
        arrays["packed_label_ids"] = sequence.joined([one.segment.labels for one in labelled])
        arrays["ce_loss_indexes"] = sequence.joined([one.label_indexes() for one in labelled])
        arrays["ce_loss_weights"] = np.repeat(1 / np.sqrt(counts), counts).astype(np.float32)
    for encoder, name in (("pictures", "vit"), ("views", "dino")):
        if slots := [one.grid_indexes() for one in placed if one.segment.encoder == encoder]:
            arrays[f"packed_{name}_token_indexes"] = sequence.joined(slots)
            arrays[f"{name}_token_seqlens"] = np.array([len(run) for run in slots], np.int64)
    if grids := [one.segment.grid for one in placed if one.segment.encoder == "pictures"]:
        arrays["packed_image_grid_thw"] = np.array(grids, np.int64) * (
            1,
            G2VLM.patches.merge,
            G2VLM.patches.merge,
        )
    if any(views := [sum(segment.encoder == "views" for segment in segments) for segments in samples]):
        batch["img_per_seq_lens"] = views
    splits = [sequence.splits(segments) for segments in samples]
    if packing.attention == "dense":
        batch["nested_attention_masks"] = [dense_mask(own, device) for own in splits]
    else:
        pad = (packing.max_tokens or DEFAULT_TOKENS) - sum(lengths)
        batch["sample_lens"] = [*lengths, pad]
        batch["split_lens"] = [*(length for own in splits for length, _ in own), pad]
        batch["attn_modes"] = [*(mode for own in splits for _, mode in own), "causal"]
    return batch | {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}


def _view_entries(views: ViewTensors, poses: Floats, k: Floats, device: torch.device) -> dict[str, Any]:
    tensors = {
        "packed_dino_image_tensor_list": views.colour,
        "packed_depths": views.depth,
        "packed_world_points": views.points,
        "packed_point_masks": views.mask,
        "packed_extrinsics": torch.from_numpy(poses.astype(np.float32)),
        "packed_intrinsics": torch.from_numpy(k.astype(np.float32)),
    }
    return {key: tensor.to(device) for key, tensor in present(tensors).items()}
