"""Dense attention masks."""

from collections.abc import Sequence

import torch


def dense_mask(splits: Sequence[tuple[int, str]], device: torch.device) -> torch.Tensor:
    """float32 [length, length] for one sample: 0 where a query (row) may attend to a key, else -inf."""
    length = sum(size for size, _ in splits)
    mask = torch.full((length, length), -torch.inf, dtype=torch.float32, device=device).triu_(1)
    start = 0
    for size, mode in splits:
        if mode == "full":
            mask[start : start + size, start : start + size] = 0
        start += size
    return mask
