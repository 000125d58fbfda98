"""The tensors that a renderer hands to a format."""

import math
from collections.abc import Mapping, Sequence

import torch

from dali_mm.geometry.camera import Size
from dali_mm.recipe.sections import OutputOptions

Pixels = Mapping[str, torch.Tensor]
"""A step's tensors by name. Each holds the results of the step's renders in their order.

Pictures are under the ``output`` that their renders name, with the shape [patches, values per patch]. A step
with D views has ``views`` [D, 3, H, W]. Unless the recipe omits them, it also has ``depth`` [D, H, W] in
metres, ``mask`` [D, H, W] and ``points`` [D, H, W, 3] in world coordinates. Each raster that the views name
is [D, H, W], or [D, H, W, 3] for normals. A name without any render is absent.

Only views with ``geometry`` have depth. If the views of a tensor differ in size, the tensor is flat.
"""

GEOMETRY_CHANNELS = {"depth": (), "mask": (), "points": (3,)}
"""The axes that each geometric tensor has after those of the views, the rows and the columns."""


def shape_of_views(
    sizes: Sequence[Size], before: Sequence[int] = (), after: Sequence[int] = ()
) -> tuple[int, ...]:
    """Returns the shape of a tensor of views, each with these axes before and after its rows and columns."""
    if len(set(sizes)) == 1:
        return len(sizes), *before, sizes[0].height, sizes[0].width, *after
    return (math.prod((*before, *after)) * sum(map(math.prod, sizes)),)


def pixel_type(outputs: OutputOptions) -> torch.dtype:
    """Returns the torch dtype that ``outputs.pixels`` names."""
    dtype: torch.dtype = getattr(torch, outputs.pixels)
    return dtype
