"""The attention entries of a pack under ``use_flex=False``."""

from typing import Any

from dali_mm.formats.g2vlm.masks import dense_mask


def with_dense_masks(pack: dict[str, Any]) -> dict[str, Any]:
    """A flex pack with a dense mask for each sample as well.

    A G2VLM model that reconstructs ignores dense masks and builds a block mask from ``split_lens`` and
    ``attn_modes``. The padding at the end of ``sample_lens`` stays too, because torch 2.5 builds that mask
    in whole blocks of 128 tokens and would index past the end of an unpadded pack.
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
