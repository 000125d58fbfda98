"""Reads the token rows of any format's batch back into one form."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.batch import Batch
from dali_mm.packer.sequence import IGNORED
from dali_mm.viz.pixels import array, origin_of

Whole = NDArray[np.int64]


class Slot(IntEnum):
    TEXT = 0
    PICTURE = 1
    VIDEO = 2
    VIEW = 3
    PADDING = 4


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """Each array has an entry for each slot."""

    ids: Whole
    slots: Whole
    loss: NDArray[np.bool_]
    """Whether the model is taught to predict this token."""
    samples: Whole
    """Differs between neighbouring samples, and is -1 in padding."""
    blocks: Whole
    """Slots that share one above 0 see one another, whichever comes first."""
    positions: dict[str, Whole] = field(default_factory=dict)
    dense: list[Any] = field(default_factory=list)
    """Each sample's additive mask, where the batch has those."""

    def attends(self, at: Whole) -> NDArray[np.bool_]:
        """[queries, keys] among these slots."""
        samples, blocks = self.samples[at], self.blocks[at]
        allowed = (at[:, None] >= at) | ((blocks[:, None] == blocks) & (blocks > 0))
        for number, mask in enumerate(self.dense):
            own = np.flatnonzero(samples == number)
            inside = at[own] - np.argmax(self.samples == number)
            allowed[np.ix_(own, own)] = array(mask[inside][:, inside]) == 0
        return np.asarray(allowed & (samples[:, None] == samples) & (samples >= 0))


def rows_of(batch: Batch) -> list[Row]:
    name = origin_of(batch).format
    if name == "g2vlm":
        return [_g2vlm(batch)]
    if name == "transformers":
        return list(_transformers(batch))
    return list(_plain(batch, name)) if "input_ids" in batch and "attention_mask" in batch else []


def _g2vlm(batch: Batch) -> Row:
    length = batch.sequence_length
    ids, slots, loss = np.full(length, -1), np.zeros(length, np.int64), np.zeros(length + 1, bool)
    ids[array(batch.packed_text_indexes)] = array(batch.packed_text_ids)
    for key, slot in (("packed_vit_token_indexes", Slot.PICTURE), ("packed_dino_token_indexes", Slot.VIEW)):
        if key in batch:
            slots[array(batch[key])] = slot
    if "ce_loss_indexes" in batch:
        loss[array(batch.ce_loss_indexes) + 1] = True  # Each of those slots predicts the next.
    samples = np.repeat(np.arange(len(batch.sample_lens)), batch.sample_lens)[:length]
    blocks = np.zeros(length, np.int64)
    if "split_lens" in batch:
        numbers = [number * (mode == "full") for number, mode in enumerate(batch.attn_modes, 1)]
        blocks = np.repeat(numbers, batch.split_lens)[:length]
    positions = dict(zip(("time", "row", "column"), array(batch.packed_position_ids), strict=True))
    return Row(ids, slots, loss[:length], samples, blocks, positions, batch.get("nested_attention_masks", []))


def _transformers(batch: Batch) -> Iterator[Row]:
    items = origin_of(batch).step.items
    for row, ids in enumerate(array(batch.input_ids)):
        order, *axes = array(batch.position_ids[:, row])
        samples, slots = np.cumsum(order == 0) - 1, array(batch.mm_token_type_ids[row]).copy()
        is_added = samples >= sum(item.row == row for item in items)
        slots[is_added & (slots == Slot.TEXT)] = Slot.PADDING
        positions = dict(zip(("time", "row", "column"), axes, strict=True))
        yield Row(ids, slots, array(batch.labels[row]) != IGNORED, samples, np.zeros_like(ids), positions)


def _plain(batch: Batch, name: str) -> Iterator[Row]:
    image_id = origin_of(batch).tokenizer.specials.get("<|image|>", -1) if name == "nanovlm" else -1
    for row in range(len(batch.input_ids)):
        own = {key: array(batch[key][row]) for key in batch.keys() & _ROW_KEYS if batch[key] is not None}
        ids = own["input_ids"]
        samples = own.get("sample_ids", own["attention_mask"].astype(np.int64) - 1)
        slots = np.where((ids == image_id) | (own.get("modality") == 1), Slot.PICTURE, Slot.TEXT)
        slots[samples < 0] = Slot.PADDING
        loss = np.roll(own.get("labels", np.full_like(ids, IGNORED)) != IGNORED, int(name == "nanovlm"))
        positions = {"position": own["position_ids"]} if "position_ids" in own else {}
        yield Row(ids, slots, loss, samples, np.full_like(ids, name == "tokens"), positions)


_ROW_KEYS = {"input_ids", "attention_mask", "labels", "sample_ids", "position_ids", "modality"}
