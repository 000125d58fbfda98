"""Reads a row's token ids, masks and modalities from any of the forms in which they are stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Tokens
from dali_mm.errors import DataError


def whole_numbers(row: Mapping[str, Any], key: str) -> NDArray[Any]:
    """Returns a field as a flat integer array. Raises ``DataError`` if it is empty or of another type."""
    values = numbers(row, key)
    if values.dtype.kind not in "iu" or not values.size:
        raise DataError(f"field {key!r} must hold one or more whole numbers, not {row[key]!r:.60}")
    return values


def numbers(row: Mapping[str, Any], key: str) -> NDArray[Any]:
    """Returns a field as a flat numeric or boolean array. Raises ``DataError`` if it holds anything else."""
    try:
        values = np.asarray(row[key])
    except (ValueError, OverflowError):
        values = np.array("ragged")
    if values.dtype.kind not in "biuf":
        raise DataError(f"field {key!r} must hold numbers, not {row[key]!r:.60}")
    return values if values.ndim == 1 else values.ravel()


def per_token(row: Mapping[str, Any], key: str, count: int) -> NDArray[Any] | None:
    """Returns one value of a field for each of ``count`` tokens, or None if the row lacks the field.

    The field may hold one value per token, a single value for all tokens, or bits packed eight to a byte with
    the highest bit first.
    """
    if key not in row:
        return None
    values = numbers(row, key)
    if len(values) == count:
        return values
    if values.dtype == np.uint8 and 8 * len(values) == count:
        return np.unpackbits(values)
    if len(values) == 1:
        return np.broadcast_to(values, count)
    raise DataError(f"field {key!r} has {len(values)} values for {count} tokens")


def read_tokens(row: Mapping[str, Any], prefix: str = "") -> Tokens:
    """Returns the tokens in a row's fields ``<prefix>input_ids`` and ``<prefix>attention_mask``.

    Without a prefix, the row is a complete sequence, and ``modality`` and ``sample_ids`` are read too.
    """
    ids = whole_numbers(row, f"{prefix}input_ids")
    mask = per_token(row, f"{prefix}attention_mask", len(ids))
    mask = None if mask is None else mask.astype(bool, copy=False)
    if prefix:
        return Tokens(ids, mask)
    modality = per_token(row, "modality", len(ids))
    if modality is not None and not -1 <= modality.min() <= modality.max() <= 1:
        raise DataError("field 'modality' must hold 0 for text, 1 for an image, or -1")
    # In a row with a raw image, the stored sample ids also cover the image's slots, so they are cut.
    sample_ids = whole_numbers(row, "sample_ids")[: len(ids)] if "sample_ids" in row else None
    if sample_ids is not None and len(sample_ids) < len(ids):
        raise DataError(f"field 'sample_ids' has {len(sample_ids)} values for {len(ids)} tokens")
    return Tokens(ids, mask, 0 if modality is None else modality, sample_ids, is_sequence=True)
