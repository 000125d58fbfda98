"""The sizes to which nanoVLM resizes pictures: a grid of tiles, or as many patches as a budget allows."""

import math

from dali_mm.geometry.camera import Size


def tiled_size(source: Size, tile: int, max_side: int, *, always_max_side: bool) -> Size:
    """Returns the size to which a picture is resized so that both sides are whole numbers of tiles.

    The arithmetic uses integers, because floating-point error would sometimes add a row of tiles.
    """
    long, short = max(source), min(source)
    new_long = max_side if always_max_side else min(max_side, tile * -(-long // tile))
    new_short = tile * -(-short * new_long // (long * tile))
    return Size(new_long, new_short) if source.width >= source.height else Size(new_short, new_long)


def budget_size(source: Size, patch: int, budget: int) -> Size:
    """Returns a size of at most ``budget`` whole patches, with about the aspect ratio of ``source``."""
    factor = math.sqrt(budget * patch**2 / (source.width * source.height))
    columns, rows = (math.floor(factor * side / patch) for side in source)
    if not (rows and columns):
        long_side_patches = min(max(source) // min(source), budget)
        columns, rows = (long_side_patches, 1) if source.width >= source.height else (1, long_side_patches)
    return Size(columns * patch, rows * patch)
