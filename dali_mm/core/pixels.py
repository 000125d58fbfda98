"""The tensors that a renderer hands to a format."""

from collections.abc import Mapping

import torch

from dali_mm.recipe.sections import OutputOptions

Pixels = Mapping[str, torch.Tensor]
"""A step's tensors by name. Each holds the results of the step's renders in their order.

Pictures are under the ``output`` that their renders name, as [patches, values of a patch]. D views give
``views`` [D, 3, H, W], and unless the recipe omits them ``depth`` [D, H, W] in metres, ``mask`` [D, H, W] and
``points`` [D, H, W, 3] in the world's frame. A name without any render is absent.
"""


def pixel_type(outputs: OutputOptions) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, outputs.pixels)
    return dtype
