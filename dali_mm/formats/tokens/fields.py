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
            batch[key] = _tensor(np.array(values), device)
        except (TypeError, ValueError):
            batch[key] = [_tensor(v, device) if _is_array(v) else v for v in values]
    return batch


def blank(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | int | float):
        return np.zeros_like(value)
    return "" if isinstance(value, str) else None


def one_wide(value: Any) -> Any:
    """A number as an array of one. Anything else stays as it is."""
    return np.ravel(value) if isinstance(value, int | float | np.number) else value


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8


def _tensor(array: Any, device: torch.device) -> torch.Tensor:
    """Torch knows each type under one name, and in the machine's byte order."""
    return torch.from_numpy(array.astype(array.dtype.name) if _is_array(array) else array).to(device)
