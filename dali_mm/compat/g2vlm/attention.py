"""Adds the attention masks that a pack needs with ``use_flex=False``."""

from typing import Any

from dali_mm.formats.g2vlm.entries import dense_mask


def with_dense_masks(pack: dict[str, Any]) -> dict[str, Any]:
    """Returns a FlexAttention pack with a dense mask added for each sample.

    A G2VLM model that does reconstruction ignores dense masks, and builds a block mask from ``split_lens``
    and ``attn_modes``, so those entries stay. The padding at the end of ``sample_lens`` stays too, because
    torch 2.5 builds that mask in whole blocks of 128 tokens and would index past the end of an unpadded pack.
    """
    splits = zip(pack["split_lens"], pack["attn_modes"], strict=True)
    masks = []
    for sample_length in pack["sample_lens"][:-1]:
        sample_splits, remaining = [], sample_length
        while remaining:
            sample_splits.append(next(splits))
            remaining -= sample_splits[-1][0]
        masks.append(dense_mask(sample_splits, pack["packed_text_ids"].device))
    return pack | {"nested_attention_masks": masks}
