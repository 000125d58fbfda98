"""Handles the padding, sample ids and modality of pre-tokenised sequences, and stacks them into arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.sample import Tokens
from dali_mm.errors import DataError

_MIN_DOCUMENT_TOKENS = 10


def unpadded(tokens: Tokens) -> slice:
    """Returns the slice from the first true mask entry to the last.

    False entries between those two do not count as padding.
    """
    mask = tokens.mask
    if mask is None:
        return slice(0, len(tokens.ids))
    flags = mask.tobytes()
    end = len(flags.rstrip(b"\0"))
    return slice(min(end, len(flags) - len(flags.lstrip(b"\0"))), end)


def with_rebuilt_mask(tokens: Tokens, pad_id: int) -> Tokens:
    """Returns the tokens with a mask that is true up to the final run of padding ids.

    This repairs a stored sequence whose mask was never written.
    """
    real = np.flatnonzero(tokens.ids != pad_id)
    if not len(real):
        raise DataError("field 'attention_mask' is all false, and field 'input_ids' is all padding")
    return Tokens(tokens.ids, np.arange(len(tokens.ids)) <= real[-1], tokens.modality, tokens.sample_ids)


def with_documents(tokens: Tokens, start_id: int) -> Tokens:
    """Returns the tokens with sample ids that number the documents, each of which a start token opens.

    A document of fewer than ``_MIN_DOCUMENT_TOKENS`` tokens gets the sample id -1. The other documents are
    not renumbered.
    """
    real = unpadded(tokens)
    if tokens.ids[real][:1].tolist() != [start_id]:
        raise DataError(
            f"field 'input_ids' must open with the start token {start_id}, not {tokens.ids[real.start]}"
        )
    sample_ids = np.full(len(tokens.ids), -1)
    documents = np.cumsum(tokens.ids[real] == start_id) - 1
    sample_ids[real] = np.where(np.bincount(documents)[documents] < _MIN_DOCUMENT_TOKENS, -1, documents)
    return Tokens(tokens.ids, tokens.mask, tokens.modality, sample_ids)


def without_padding(tokens: Tokens) -> Tokens:
    """Removes the padding and the tokens whose sample id is -1, and renumbers the samples from 0."""
    if tokens.mask is None and tokens.sample_ids is None:
        return tokens
    kept: Any = unpadded(tokens)
    sample_ids = None
    if isinstance(tokens.sample_ids, np.ndarray):
        kept = kept.start + np.flatnonzero(tokens.sample_ids[kept] >= 0)
        sample_ids = np.unique(tokens.sample_ids[kept], return_inverse=True)[1]
    modality = tokens.modality if isinstance(tokens.modality, int) else tokens.modality[kept]
    return Tokens(tokens.ids[kept], None if tokens.mask is None else tokens.mask[kept], modality, sample_ids)


def token_arrays(
    sequences: Sequence[Sequence[Sequence[Tokens]]], length: int, pad_id: int, shift: int
) -> dict[str, NDArray[Any]]:
    """Returns ``input_ids``, ``attention_mask``, ``modality`` and ``sample_ids`` as [sequences, length].

    Each sequence is a list of samples, and each sample is a list of parts. ``shift`` is added to every image
    code except the placeholder -1.
    """
    shape = (len(sequences), length)
    ids, mask = np.full(shape, pad_id, np.int64), np.zeros(shape, bool)
    modality, sample_ids = np.full((2, *shape), -1, np.int64)
    for samples, sequence_ids, sequence_mask, sequence_modality, sequence_sample_ids in zip(
        sequences, ids, mask, modality, sample_ids, strict=True
    ):
        end = first_sample_id = 0
        for parts in samples:
            sample_count = 1
            for part in parts:
                start, end = end, end + len(part.ids)
                sequence_ids[start:end], sequence_modality[start:end] = part.ids, part.modality
                sequence_mask[start:end] = True if part.mask is None else part.mask
                if isinstance(part.sample_ids, np.ndarray):
                    sequence_sample_ids[start:end] = part.sample_ids.astype(np.int64) + first_sample_id
                    sample_count = max(1, int(part.sample_ids.max()) + 1)
                else:
                    real = unpadded(part)
                    sequence_sample_ids[start + real.start : start + real.stop] = (
                        first_sample_id + sample_count - 1
                    )
            first_sample_id += sample_count
    np.add(ids, shift, out=ids, where=(modality == 1) & (ids != -1))
    return {"input_ids": ids, "attention_mask": mask, "modality": modality, "sample_ids": sample_ids}
