"""``SecondEncoder``, which adds views to the samples and batches of ``format: transformers``."""

from collections.abc import Sequence
from typing import Any

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.format import LayoutContext
from dali_mm.core.pixels import Pixels, pixel_type
from dali_mm.core.render import VIEWS, Normalisation, Render
from dali_mm.core.sample import Sample, Turn
from dali_mm.core.segments import Segment
from dali_mm.core.step import Item
from dali_mm.formats.transformers.entries import Samples
from dali_mm.formats.transformers.family import Family
from dali_mm.formats.transformers.grid_family import GridFamily
from dali_mm.formats.transformers.options import SecondEncoderOptions
from dali_mm.formats.transformers.spatial.groups import Group, described, grouped, views_of
from dali_mm.formats.transformers.spatial.layout import seen_part, with_views
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.recipe.sections import OutputOptions

_PATCHES_OF_LONGER_SIDE = 37
"""DINOv2 and VGGT were trained with 518 pixels, in patches of 14."""


class SecondEncoder:
    """Gives views in the styles ``beside`` and ``keyword``. The styles of trainers are subclasses."""

    is_any_batch_fine = True
    """Whether the model takes packed batches, and blank fillers with their count of labels."""

    def __init__(self, options: SecondEncoderOptions, family: Family, outputs: OutputOptions) -> None:
        self._options, self._family, self._outputs = options, family, outputs
        self._normalisation = Normalisation(options.mean, options.std)
        self._grid = family.patches if isinstance(family, GridFamily) and options.size is None else None
        side = options.patch * (self._grid.merge if self._grid else 1)
        self._blank_size = Size(side, side) if self._grid else self._own_size(1, 1)

    def turns(self, turns: Sequence[Turn], context: LayoutContext) -> Sequence[Turn]:
        """Returns the turns as the model's own loader has them."""
        return turns

    def with_views(self, segments: Sequence[Segment], sample: Sample) -> list[Segment]:
        """Returns a sample's segments with the views of its pictures and videos."""
        return with_views(
            segments, sample, self.view_of, self._normalisation, reads_depth=bool(self._outputs.geometry)
        )

    def view_of(self, renders: Sequence[Render]) -> ViewMap:
        """Returns the map of a view, given the renders that the model gets of its image."""
        if self._grid is None:
            return seen_part(renders, self._own_size)
        size = Size(*(side // self._grid.side * self._options.patch for side in renders[0].size))
        return seen_part(renders, lambda width, height: size)

    def batch(
        self,
        entries: dict[str, Any],
        items: Sequence[Item],
        sequences: Sequence[Samples],
        pixels: Pixels,
        device: torch.device,
    ) -> Batch:
        """Returns the model's entries with the views of the items, whose segments lie in ``sequences``."""
        family, dtype = self._family, pixel_type(self._outputs)
        blanks, length = (family.blank_picture, family.blank_video), entries["input_ids"].shape[1]
        views = views_of(
            items, sequences, length, blanks, self._blank_size, pads_left=family.options.generate
        )
        groups = grouped(views, pixels, dtype, device)
        # A family that runs its processor has asked the renderer for levels.
        for tensors in (group.tensors for group in groups if group.tensors[VIEWS].dtype != dtype):
            mean, std = (
                255 * torch.tensor(one, device=device).view(3, 1, 1)
                for one in (self._options.mean, self._options.std)
            )
            tensors[VIEWS] = tensors[VIEWS].sub(mean).div_(std).to(dtype)
        return self.with_groups(Batch(entries), groups, device)

    def with_groups(self, batch: Batch, groups: Sequence[Group], device: torch.device) -> Batch:
        """Puts the groups where the model finds them."""
        views = [described(group, self._options.patch, device) for group in groups]
        if self._options.style == "keyword":
            batch["views"] = views
        else:
            batch.views = views
        return batch

    def _own_size(self, width: float, height: float) -> Size:
        size, patch = self._options.size, self._options.patch
        if isinstance(size, tuple):
            return Size(*size)
        patches = (size // patch if size else _PATCHES_OF_LONGER_SIDE) / max(width, height)
        return Size(patch * max(1, round(width * patches)), patch * max(1, round(height * patches)))
