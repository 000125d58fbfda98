"""Rows of samples padded on the left, as nanoVLM reads them, and the borders between the samples."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from dali_mm.core.segments import IGNORED


def left_padded(
    rows: Sequence[Mapping[str, ArrayLike]], borders: Sequence[Sequence[int]], length: int, pad: int
) -> dict[str, torch.Tensor]:
    """``rows`` have ids, labels and a mask; ``borders`` holds the lengths of each row's samples."""
    fills = {"input_ids": pad, "labels": IGNORED, "attention_mask": 0, "sample_ids": -1, "position_ids": 0}
    batch = {key: np.full((len(rows), length), fill, np.int64) for key, fill in fills.items()}
    for number, (row, lengths) in enumerate(zip(rows, borders, strict=True)):
        first = length - sum(lengths)
        for key in ("input_ids", "labels", "attention_mask"):
            batch[key][number, first:] = np.asarray(row[key])
        batch["sample_ids"][number, first:] = np.repeat(np.arange(len(lengths)), lengths)
        batch["position_ids"][number, first:] = np.concatenate([np.arange(count) for count in (0, *lengths)])
    return {key: torch.from_numpy(values) for key, values in batch.items()}
