"""``format: g2vlm``: one packed sequence, with views for the geometry encoder and pictures for Qwen2-VL's."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dali_mm.core.format import Pixels, ViewTensors
from dali_mm.core.media import ImageRef
from dali_mm.core.recipe import PackingOptions, Recipe
from dali_mm.core.render import CLIP, IMAGENET, Patches, Render
from dali_mm.core.sample import Part, Sample, Turn, Views
from dali_mm.core.step import Grid, Item, Segment, Step
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Size, pose_matrix
from dali_mm.geometry.view_map import ViewMap
from dali_mm.packer import sequence
from dali_mm.packer.masks import dense_mask
from dali_mm.packer.pictures import picture_size
from dali_mm.text.chatml import ChatML
from dali_mm.text.tokenizer import Tokenizer

_PATCHES = Patches()


class G2VLM:
    view_patch = 14
    view_normalisation = IMAGENET
    patches = _PATCHES

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer) -> None:
        if recipe.packing.rows != 1:
            raise RecipeError(f"packing.rows: a g2vlm batch is one row, not {recipe.packing.rows}")
        if recipe.views.size % self.view_patch:
            raise RecipeError(f"views.size: must be a multiple of {self.view_patch}, not {recipe.views.size}")
        self._recipe, self._tokenizer, self._chat = recipe, tokenizer, ChatML(tokenizer)
        self._markers = (tokenizer.controls.image_start, tokenizer.controls.image_end)

    def view_tokens(self, size: Size) -> int:
        return self._view_grid(size).slots + len(self._markers)

    def view_segments(self, views: Sequence[Render]) -> tuple[Segment, ...]:
        grid = self._view_grid(views[0].view.turned_size)
        return tuple(Segment(self._markers, grid, "views", (view,), attention="full") for view in views)

    def lay_out(self, sample: Sample) -> tuple[Segment, ...]:
        turns = list(sample.turns)
        if turns[0].role is None:
            return tuple(self._segment(part) for turn in turns for part in turn.parts)
        system = None
        if turns[0].role == "system" and all(isinstance(part, str) for part in turns[0].parts):
            system = "".join(map(str, turns.pop(0).parts))
        segments, lead, is_open = [], self._chat.system(system), True
        for turn in turns:
            segments.append(Segment(lead + self._chat.next_turn(str(turn.role), close=is_open)))
            answers = turn.role == "assistant" and bool(turn.parts)
            if answers:
                segments += self._answer(turn)
            else:
                segments += [self._segment(part, condition=turn.role == "user") for part in turn.parts]
            lead, is_open = (), not answers
        return tuple(segments)

    def collate(self, step: Step, pixels: Pixels, device: torch.device) -> dict[str, Any]:
        batch = sequence_entries([item.segments for item in step.items], self._recipe.packing, device)
        batch["batch_data_indexes"] = [
            {"data_indexes": item.position, "worker_id": 0, "dataset_name": item.id.source}
            for item in step.items
        ]
        if pixels.patches is not None:
            batch["packed_vit_images"] = pixels.patches.to(device)
        if pixels.views is not None:
            batch |= _view_entries(step.items, pixels.views, device)
        return batch

    def _view_grid(self, size: Size) -> Grid:
        return Grid(1, size.height // self.view_patch, size.width // self.view_patch)

    def _segment(self, part: Part, *, condition: bool = False) -> Segment:
        if isinstance(part, str):
            return Segment(self._tokenizer.encode(part), condition=condition)
        if not isinstance(part, ImageRef):
            return Segment(encoder="views")
        block = self.patches.side * self.patches.merge
        size = picture_size(part.blob.name, part.size, self._recipe.images, block)
        render = Render(part, ViewMap.whole(part.size, size), "cubic", CLIP, patches=self.patches)
        grid = Grid(1, size.height // block, size.width // block)
        return Segment(self._markers, grid, "pictures", (render,), attention="full", condition=condition)

    def _answer(self, turn: Turn) -> Iterator[Segment]:
        """The assistant's line break, its parts and the end of its turn, each token predicting the next."""
        first, *rest = turn.parts
        parts = [f"\n{first}", *rest] if isinstance(first, str) else ["\n", first, *rest]
        if not isinstance(parts[-1], str):
            parts.append("")
        segments = [self._segment(part) for part in parts]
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
        arrays["packed_image_grid_thw"] = np.array(grids, np.int64) * (1, _PATCHES.merge, _PATCHES.merge)
    if any(views := [sum(segment.encoder == "views" for segment in segments) for segments in samples]):
        batch["img_per_seq_lens"] = views
    splits = [sequence.splits(segments) for segments in samples]
    if packing.attention == "dense":
        batch["nested_attention_masks"] = [dense_mask(own, device) for own in splits]
    else:
        pad = packing.max_tokens - sum(lengths)
        batch["sample_lens"] = [*lengths, pad]
        batch["split_lens"] = [*(length for own in splits for length, _ in own), pad]
        batch["attn_modes"] = [*(mode for own in splits for _, mode in own), "causal"]
    return batch | {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}


def _view_entries(items: Sequence[Item], views: ViewTensors, device: torch.device) -> dict[str, Any]:
    found = [(item, render, render.geometry) for item in items for render in item.renders if render.geometry]
    poses = np.array([pose_matrix(geometry.pose) for _, _, geometry in found], np.float32)
    intrinsics = np.array([geometry.camera.matrix() for _, _, geometry in found], np.float32)
    tensors = {
        "packed_dino_image_tensor_list": views.colour,
        "packed_depths": views.depth,
        "packed_world_points": views.points,
        "packed_point_masks": views.mask,
        "packed_extrinsics": torch.from_numpy(poses),
        "packed_intrinsics": torch.from_numpy(intrinsics),
    }
    return {key: tensor.to(device) for key, tensor in tensors.items()} | {
        "packed_view_infos": [render.name for _, render, _ in found],
        # G2VLM's trainer expects a path only where a row named the frame.
        "packed_image_paths": [
            render.image.blob.name if isinstance(item.sample.geometry, Views) else ""
            for item, render, _ in found
        ],
    }
