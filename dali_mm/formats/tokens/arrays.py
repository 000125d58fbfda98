"""Ready-made ids with their padding, sample ids and modality, and batches of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Tokens
from dali_mm.errors import DataError

_LEAST_DOCUMENT = 10


def unpadded(tokens: Tokens) -> slice:
    """From its first true mask entry to its last. False ones between them are no padding."""
    mask = tokens.mask
    if mask is None:
        return slice(0, len(tokens.ids))
    flags = mask.tobytes()
    end = len(flags.rstrip(b"\0"))
    return slice(min(end, len(flags) - len(flags.lstrip(b"\0"))), end)


def with_rebuilt_mask(tokens: Tokens, pad: int) -> Tokens:
    """For a mask that was never written: all is real up to the final run of pad ids."""
    real = np.flatnonzero(tokens.ids != pad)
    if not len(real):
        raise DataError("field 'attention_mask' is all false, and 'input_ids' all padding")
    return Tokens(tokens.ids, np.arange(len(tokens.ids)) <= real[-1], tokens.modality, tokens.sample_ids)


def with_documents(tokens: Tokens, start: int) -> Tokens:
    """Each start token opens a document. Short ones get the sample id -1; the others keep their numbers."""
    real = unpadded(tokens)
    if tokens.ids[real][:1].tolist() != [start]:
        raise DataError(
            f"field 'input_ids' must open with the start token {start}, not {tokens.ids[real.start]}"
        )
    numbers, own = np.full(len(tokens.ids), -1), np.cumsum(tokens.ids[real] == start) - 1
    numbers[real] = np.where(np.bincount(own)[own] < _LEAST_DOCUMENT, -1, own)
    return Tokens(tokens.ids, tokens.mask, tokens.modality, numbers)


def without_padding(tokens: Tokens) -> Tokens:
    """Without what has the sample id -1, and with the other samples numbered from 0."""
    if tokens.mask is None and tokens.sample_ids is None:
        return tokens
    kept: Any = unpadded(tokens)
    numbers = None
    if isinstance(tokens.sample_ids, np.ndarray):
        kept = kept.start + np.flatnonzero(tokens.sample_ids[kept] >= 0)
        numbers = np.unique(tokens.sample_ids[kept], return_inverse=True)[1]
    modality = tokens.modality if isinstance(tokens.modality, int) else tokens.modality[kept]
    return Tokens(tokens.ids[kept], None if tokens.mask is None else tokens.mask[kept], modality, numbers)


def token_arrays(
    rows: Sequence[Sequence[Sequence[Tokens]]], length: int, pad: int, shift: int
) -> dict[str, NDArray[Any]]:
    """From rows of samples of parts, each array [rows, length]."""
    shape = (len(rows), length)
    ids, mask = np.full(shape, pad, np.int64), np.zeros(shape, bool)
    modality, numbers = np.full((2, *shape), -1, np.int64)
    for samples, own_ids, own_mask, own_modality, own_numbers in zip(
        rows, ids, mask, modality, numbers, strict=True
    ):
        end = number = 0
        for parts in samples:
            count = 1
            for part in parts:
                start, end = end, end + len(part.ids)
                own_ids[start:end], own_modality[start:end] = part.ids, part.modality
                own_mask[start:end] = True if part.mask is None else part.mask
                if isinstance(part.sample_ids, np.ndarray):
                    own_numbers[start:end] = part.sample_ids.astype(np.int64) + number
                    count = max(1, int(part.sample_ids.max()) + 1)
                else:
                    real = unpadded(part)
                    own_numbers[start + real.start : start + real.stop] = number + count - 1
            number += count
    np.add(ids, shift, out=ids, where=(modality == 1) & (ids != -1))
    return {"input_ids": ids, "attention_mask": mask, "modality": modality, "sample_ids": numbers}
