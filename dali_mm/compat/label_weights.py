"""The weight that a batch has in a mean over labels."""

from collections.abc import Mapping
from typing import Any

import torch

from dali_mm.core.segments import IGNORED


def label_weight(batch: Mapping[str, Any], *, are_labels_shifted: bool) -> int:
    """Returns the number of predicted labels. A filler weighs 0, and a batch without ``labels`` 1."""
    if getattr(batch, "is_filler", False):
        return 0
    if "labels" not in batch:
        return 1
    labels = batch["labels"] if are_labels_shifted else batch["labels"][..., 1:]
    return int((labels != IGNORED).sum())


def without_filler_labels(batch: Any) -> Any:
    """Returns the batch, with all labels set to ``IGNORED`` in place if it is a filler.

    A filler that repeats a sample has that sample's labels, which must not reach a loss or a metric.
    """
    if getattr(batch, "is_filler", False) and "labels" in batch:
        batch["labels"] = torch.full_like(batch["labels"], IGNORED)
    return batch
