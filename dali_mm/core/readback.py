"""The common form in which previews read a batch's tensors. Each format converts its batches to it."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Integers = NDArray[np.int64]
"""A NumPy array of int64."""


class TokenKind(IntEnum):
    """What a token in a sequence stands for."""

    TEXT = 0
    PICTURE = 1
    VIDEO = 2
    VIEW = 3
    PADDING = 4


@dataclass(frozen=True, slots=True, eq=False)
class SequenceReadback:
    """One sequence of a batch. Each array has an entry for every token."""

    ids: Integers
    kinds: Integers
    loss: NDArray[np.bool_]
    """Whether the model is trained to predict the token."""
    samples: Integers
    """A number that differs between neighbouring samples, and is -1 in padding."""
    blocks: Integers
    """Tokens that share a number above 0 attend to each other in both directions."""
    positions: dict[str, Integers] = field(default_factory=dict)
    dense_masks: list[torch.Tensor] = field(default_factory=list)
    """Each sample's additive attention mask, if the batch has those."""


class ViewReadback(NamedTuple):
    """One view of a batch. ``pose`` is a 4 x 4 camera-to-world matrix."""

    colour: torch.Tensor
    depth: torch.Tensor
    mask: torch.Tensor
    points: torch.Tensor
    intrinsics: torch.Tensor
    pose: torch.Tensor


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Returns a tensor as a NumPy array. Floating-point tensors are converted to float32."""
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()
