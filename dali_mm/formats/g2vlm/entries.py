"""Builds the entries of a G2VLM batch that depend only on its segments, and not on pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dali_mm.core.render import PICTURES, VIEWS
from dali_mm.core.segments import IGNORED, Segment, TextSegment
from dali_mm.formats.common.sequence import (
    GridSegment,
    Placed,
    joined,
    labels_of,
    length_of,
    place_segments,
    rope_positions,
)

_ENCODERS = {PICTURES: "vit", VIEWS: "dino"}


def sequence_entries(
    samples: Sequence[Sequence[Segment]], merge: int, padded_length: int | None, device: torch.device
) -> dict[str, Any]:
    """Returns the ids, indexes, positions, labels and attention of samples that are laid end to end.

    Args:
        samples: The segments of each sample.
        merge: The number of patches along each side of a picture's token.
        padded_length: The length that FlexAttention's splits are padded to. None gives dense masks instead.
        device: The device on which the tensors are returned.
    """
    placed = place_segments(samples)
    lengths = [length_of(segments) for segments in samples]
    batch: dict[str, Any] = {"sequence_length": sum(lengths), "sample_lens": lengths}
    view_counts = [sum(_is_view(segment) for segment in segments) for segments in samples]
    if any(view_counts):
        batch["img_per_seq_lens"] = view_counts
    splits = [_attention_splits(segments) for segments in samples]
    if padded_length is None:
        batch["nested_attention_masks"] = [dense_mask(sample_splits, device) for sample_splits in splits]
    else:
        padding = padded_length - sum(lengths)
        batch["sample_lens"] = [*lengths, padding]
        batch["split_lens"] = [*(length for sample_splits in splits for length, _ in sample_splits), padding]
        batch["attn_modes"] = [*(mode for sample_splits in splits for _, mode in sample_splits), "causal"]
    arrays = _text_arrays(placed) | _label_arrays(placed) | _grid_arrays(placed, merge)
    return batch | {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}


def _is_view(segment: Segment) -> bool:
    return isinstance(segment, GridSegment) and segment.output == VIEWS


def _attention_splits(segments: Sequence[Segment]) -> list[tuple[int, str]]:
    """Returns each segment's length and attention mode: full within a picture or view, causal for text."""
    return [
        (segment.length, "full" if isinstance(segment, GridSegment) else "causal")
        for segment in segments
        if segment.length
    ]


def _text_arrays(placed: Sequence[Placed]) -> dict[str, Any]:
    ids: list[Sequence[int]] = []
    indexes: list[Sequence[int]] = []
    for segment, start, _ in placed:
        if isinstance(segment, GridSegment):
            ids.append(segment.markers)
            indexes.append((start, start + segment.length - 1))
        elif isinstance(segment, TextSegment):
            ids.append(segment.ids)
            indexes.append(range(start, start + segment.length))
    return {
        "packed_text_ids": joined(ids),
        "packed_text_indexes": joined(indexes),
        "packed_position_ids": rope_positions(placed),
    }


def _label_arrays(placed: Sequence[Placed]) -> dict[str, Any]:
    """Returns the labels, their loss weights, and the index of the token that predicts each label.

    A label is predicted by the token before it. Its weight is 1 / sqrt(n), where n is the number of labels
    that the tokens of that segment predict.
    """
    segments = [entry.segment for entry in placed]
    if not any(segment.labels for segment in segments):
        return {}
    labels = labels_of(segments)
    labelled = np.flatnonzero(labels != IGNORED)
    if not len(labelled):
        return {}
    predicting_segments = np.searchsorted([entry.start for entry in placed], labelled - 1, side="right")
    labels_in_segment = np.bincount(predicting_segments)[predicting_segments]
    return {
        "packed_label_ids": labels[labelled],
        "ce_loss_indexes": labelled - 1,
        "ce_loss_weights": (1 / np.sqrt(labels_in_segment)).astype(np.float32),
    }


def _grid_arrays(placed: Sequence[Placed], merge: int) -> dict[str, Any]:
    grids = [(segment, start) for segment, start, _ in placed if isinstance(segment, GridSegment)]
    arrays: dict[str, Any] = {}
    for output, encoder in _ENCODERS.items():
        indexes = [
            range(start + 1, start + segment.length - 1)
            for segment, start in grids
            if segment.output == output
        ]
        if indexes:
            arrays[f"packed_{encoder}_token_indexes"] = joined(indexes)
            arrays[f"{encoder}_token_seqlens"] = np.array([len(run) for run in indexes], np.int64)
    if pictures := [segment.grid for segment, _ in grids if segment.output == PICTURES]:
        arrays["packed_image_grid_thw"] = np.array(pictures, np.int64) * (1, merge, merge)
    return arrays


def dense_mask(splits: Sequence[tuple[int, str]], device: torch.device) -> torch.Tensor:
    """Returns one sample's float32 mask [length, length]: 0 where a query may attend to a key, else -inf.

    Each row is a query. ``splits`` holds the length and mode of each run of tokens. Attention is causal,
    except that the tokens of a run with the mode ``"full"`` all attend to each other.
    """
    length = sum(size for size, _ in splits)
    mask = torch.full((length, length), -torch.inf, dtype=torch.float32, device=device).triu_(1)
    start = 0
    for size, mode in splits:
        if mode == "full":
            mask[start : start + size, start : start + size] = 0
        start += size
    return mask
