"""Idefics3 and the first SmolVLM: a picture is stretched over a grid of tiles, and a thumbnail follows."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.nn.utils.rnn import pad_sequence

from dali_mm.formats.common.fitting import stretched, stretched_twice
from dali_mm.formats.common.processor_settings import LongestEdge, PixelSettings
from dali_mm.formats.transformers.tile_family import TileFamily
from dali_mm.formats.transformers.tiles import Layout, TileSegment, shape_only_array
from dali_mm.geometry.camera import Size


class _Settings(PixelSettings):
    size: LongestEdge
    max_image_size: LongestEdge
    do_image_splitting: bool


class Idefics3(TileFamily):
    """The Idefics3 family. The batch has one row of tiles for each sequence."""

    name = "idefics3"
    model_names: ClassVar[tuple[str, ...]] = ("idefics3", "Idefics3Processor")
    settings_type = _Settings

    def tile_side(self) -> int:
        """Returns the side of a tile in pixels."""
        return int(self.settings.max_image_size.longest_edge)

    def layout(self, size: Size, scale: float, is_alone: bool) -> Layout:
        """Returns a grid of tiles and a thumbnail, or only the thumbnail if the grid would have one tile."""
        longest = self.settings.size.longest_edge
        if scale < 1:
            longest = min(longest, self.side * max(1, round(longest * math.sqrt(scale) / self.side)))
        first = self.first_size(size, longest)
        tile = Size(self.side, self.side)
        grid = self._whole_tiles(first) if self.settings.do_image_splitting else tile
        if grid == tile:
            return Layout((stretched_twice(size, first, tile),), tile, {"rows": [[0]], "cols": [[0]]})
        inputs = {"rows": [[grid.height // self.side]], "cols": [[grid.width // self.side]]}
        return Layout((stretched_twice(size, first, grid), stretched(size, tile)), grid, inputs)

    def first_size(self, size: Size, longest: int) -> Size:
        """Returns the size of the processor's first resize, which keeps the aspect ratio."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        height, width = get_resize_output_image_size(shape_only_array(size.height, size.width), longest)
        return Size(width, height)

    def copies_pixels(self, sequences: int) -> bool:
        """Returns whether there can be several rows of tiles, since the shorter ones are padded."""
        return sequences > 1

    def tile_entries(self, tiles: torch.Tensor, sequences: list[list[TileSegment]]) -> dict[str, Any]:
        """Returns ``pixel_values`` [sequences, tiles, 3, side, side] and ``pixel_attention_mask``."""
        counts = [sum(segment.tiles for segment in segments) for segments in sequences]
        if min(counts) == max(counts):
            values = tiles.unflatten(0, (len(counts), -1))
        else:
            values = pad_sequence(list(tiles.split(counts)), batch_first=True)
        mask = torch.ones(*values.shape[:2], self.side, self.side, dtype=torch.bool, device=tiles.device)
        for sequence, count in enumerate(counts):
            mask[sequence, count:] = False
        return {"pixel_values": values, "pixel_attention_mask": mask}

    def read_tiles(self, batch: Mapping[str, Any], sequences: list[list[TileSegment]]) -> list[torch.Tensor]:
        """Undoes ``tile_entries``: returns the tiles of each segment."""
        tiles = []
        for row, segments in zip(batch["pixel_values"], sequences, strict=True):
            counts = [segment.tiles for segment in segments]
            if counts:
                tiles += row[: sum(counts)].split(counts)
        return tiles

    def _whole_tiles(self, size: Size) -> Size:
        """Rounds the longer side up to whole tiles, lets the shorter follow it, and rounds that up too."""
        aspect_ratio = size.width / size.height
        long = self.side * math.ceil(max(size) / self.side)
        short = int(long / aspect_ratio if size.width >= size.height else long * aspect_ratio)
        short = self.side * max(1, math.ceil(short / self.side))
        return Size(long, short) if size.width >= size.height else Size(short, long)
