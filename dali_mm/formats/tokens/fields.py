"""Collates the extra fields that pass through from each sample to its batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch


def stacked_fields(rows: Sequence[Mapping[str, Any]], device: torch.device) -> dict[str, Any]:
    """Collates each field of the rows into a tensor if it has numbers of one shape, or else into a list.

    A row that lacks a field gets a blank value for it.
    """
    batch: dict[str, Any] = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        blank_value = blank(next(row[key] for row in rows if key in row))
        values = [row.get(key, blank_value) for row in rows]
        try:
            batch[key] = _tensor(np.array(values), device)
        except (TypeError, ValueError):
            batch[key] = [_tensor(value, device) if _is_array(value) else value for value in values]
    return batch


def blank(value: Any) -> Any:
    """Returns the stand-in for a missing value like this one: zeros, an empty string or None."""
    if isinstance(value, np.ndarray | np.generic | int | float):
        return np.zeros_like(value)
    return "" if isinstance(value, str) else None


def one_wide(value: Any) -> Any:
    """Returns a number as an array of shape [1], and any other value unchanged."""
    return np.ravel(value) if isinstance(value, int | float | np.number) else value


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8


def _tensor(array: Any, device: torch.device) -> torch.Tensor:
    """Converts an array to a tensor on the device.

    A numeric array is first cast to its dtype's standard name, because torch accepts each type only under one
    name and in the machine's byte order.
    """
    return torch.from_numpy(array.astype(array.dtype.name) if _is_array(array) else array).to(device)
