"""Values that pass from each sample to its batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def stacked_fields(rows: Sequence[Mapping[str, Any]], device: torch.device) -> dict[str, Any]:
    """Numbers of one shape make a tensor, and all else a list. A row that lacks a field gets a blank."""
    batch: dict[str, Any] = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        absent = blank(next(row[key] for row in rows if key in row))
        values = [row.get(key, absent) for row in rows]
        try:
            batch[key] = torch.from_numpy(np.array(values)).to(device)
        except (TypeError, ValueError):
            batch[key] = [torch.tensor(v, device=device) if isinstance(v, np.ndarray) else v for v in values]
    return batch


def blank(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | int | float):
        return np.zeros_like(value)
    return "" if isinstance(value, str) else None
