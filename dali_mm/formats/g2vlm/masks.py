"""Dense attention masks."""

from collections.abc import Sequence

import torch


def dense_mask(splits: Sequence[tuple[int, str]], device: torch.device) -> torch.Tensor:
    """Returns one sample's float32 mask [length, length]: 0 where a query may attend to a key, else -inf.

    Each row is a query. ``splits`` holds the length and mode of each run of tokens. Attention is causal,
    except that the tokens of a run with the mode ``"full"`` all attend to each other.
    """
    length = sum(size for size, _ in splits)
    mask = torch.full((length, length), -torch.inf, dtype=torch.float32, device=device).triu_(1)
    start = 0
    for size, mode in splits:
        if mode == "full":
            mask[start : start + size, start : start + size] = 0
        start += size
    return mask
