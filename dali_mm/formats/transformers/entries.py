"""Makes the entries of packed and of padded batches for the models of transformers."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from dali_mm.core.pixels import Pixels
from dali_mm.core.segments import IGNORED, Segment, TextSegment
from dali_mm.formats.common.sequence import labels_of, length_of
from dali_mm.formats.transformers.family import Family
from dali_mm.recipe.sections import MAX_TOKENS

Samples = Sequence[Sequence[Segment]]
"""The segments of each sample of one sequence."""


def concatenated(samples: Samples) -> list[Segment]:
    """Returns the segments of all the samples, in order."""
    return [segment for sample in samples for segment in sample]


def packed_entries(
    family: Family,
    sequences: Sequence[Samples],
    pixels: Pixels,
    device: torch.device,
    multiple: int = 1,
    longest: int = MAX_TOKENS,
) -> dict[str, Any]:
    """Returns a packed batch's entries, with sequences of one length that is a ``multiple``.

    Padding comes as samples without labels. None exceeds ``longest``, since some models scale all their
    positions by the greatest.
    """
    lengths = [sum(map(length_of, samples)) for samples in sequences]
    padded_length = max(lengths) + -max(lengths) % multiple
    all_samples: list[Sequence[Segment]] = []
    for samples, length in zip(sequences, lengths, strict=True):
        all_samples += samples
        for start in range(length, padded_length, longest):
            all_samples.append([TextSegment((family.padding_id,) * min(longest, padded_length - start))])
    sample_lengths = [length_of(sample) for sample in all_samples]
    boundaries = np.cumsum([0, *sample_lengths], dtype=np.int32)
    labels = labels_of(concatenated(all_samples))
    # A sample's first token has no label, or the previous sample would be trained to predict it.
    labels[boundaries[:-1]] = IGNORED

    tokens = family.token_entries(all_samples, len(sequences))
    arrays: dict[str, NDArray[Any]] = {
        "input_ids": tokens["input_ids"],
        "labels": labels.reshape(len(sequences), -1),
        **tokens,
    }
    if family.takes_borders:
        arrays |= {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries.copy()}
    if family.takes_sample_indexes:
        arrays["seq_idx"] = np.arange(len(all_samples), dtype=np.int32).repeat(sample_lengths)[None]
    media = family.media_entries([concatenated(samples) for samples in sequences], pixels, device)
    batch = _on_device(arrays, media, device)
    if family.takes_borders:
        batch["max_length_q"] = batch["max_length_k"] = max(sample_lengths)
    # With a KV cache the model ignores sample boundaries, and only a batch entry turns the cache off.
    batch["use_cache"] = False
    return batch


def padded_entries(
    family: Family,
    sequences: Sequence[Samples],
    pixels: Pixels,
    device: torch.device,
    *,
    are_prompts: bool = False,
    has_positions: bool = False,
    multiple: int = 1,
) -> dict[str, Any]:
    """Returns a padded batch's entries. Prompts are padded on the left, and have no labels."""
    samples: Samples = [concatenated(samples) for samples in sequences]
    side: Literal["left", "right"] = "left" if are_prompts else "right"
    tokens = family.padded_entries(samples, side, has_positions=has_positions, multiple=multiple)
    media = family.media_entries(samples, pixels, device)
    if are_prompts:
        return _on_device(tokens, media, device)
    labels = np.full_like(tokens["input_ids"], IGNORED)
    labels[tokens["attention_mask"] == 1] = labels_of(concatenated(samples))
    labels[:, 0] = IGNORED  # Nothing predicts a sample's first token.
    arrays = {"input_ids": tokens["input_ids"], "labels": labels, **tokens}
    return _on_device(arrays, media, device) | {"use_cache": False}


def _on_device(
    arrays: Mapping[str, NDArray[Any]], media: Mapping[str, torch.Tensor], device: torch.device
) -> dict[str, Any]:
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()} | dict(media)
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in tensors.items()}
