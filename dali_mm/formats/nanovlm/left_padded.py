"""Pads packed sequences on the left, as nanoVLM expects, and records where each sample lies."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from dali_mm.core.segments import IGNORED


def left_padded(
    sequences: Sequence[Mapping[str, ArrayLike]],
    sample_lengths: Sequence[Sequence[int]],
    length: int,
    pad_id: int,
) -> dict[str, torch.Tensor]:
    """Pads the sequences on the left and stacks them, adding ``sample_ids`` and ``position_ids``.

    Args:
        sequences: The ``input_ids``, ``labels`` and ``attention_mask`` of each sequence.
        sample_lengths: The lengths of the samples in each sequence.
        length: The length to which every sequence is padded.
        pad_id: The id of the padding token.
    """
    fills = {"input_ids": pad_id, "labels": IGNORED, "attention_mask": 0, "sample_ids": -1, "position_ids": 0}
    batch = {key: np.full((len(sequences), length), fill, np.int64) for key, fill in fills.items()}
    for index, (sequence, lengths) in enumerate(zip(sequences, sample_lengths, strict=True)):
        first = length - sum(lengths)
        for key in ("input_ids", "labels", "attention_mask"):
            batch[key][index, first:] = np.asarray(sequence[key])
        batch["sample_ids"][index, first:] = np.repeat(np.arange(len(lengths)), lengths)
        batch["position_ids"][index, first:] = np.concatenate([np.arange(count) for count in (0, *lengths)])
    return {key: torch.from_numpy(values) for key, values in batch.items()}
