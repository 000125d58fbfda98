"""The size at which Qwen-VL's encoder sees a picture."""

import math

from dali_mm.core.recipe import ImageOptions
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size

MAX_SIDE_RATIO = 200


def picture_size(name: str, source: Size, options: ImageOptions, multiple: int) -> Size:
    """Sides rounded to ``multiple``, scaled to lie within the limits on pixels."""
    sides = options.size[::-1] if options.size else source
    if max(sides) > MAX_SIDE_RATIO * min(sides):
        raise DataError(f"{name}: one side is over {MAX_SIDE_RATIO} times the other", Reason.BAD_FILE)
    area = sides[0] * sides[1]
    blocks = [round(side / multiple) for side in sides]
    rounded_area = blocks[0] * blocks[1] * multiple**2
    if rounded_area > options.max_pixels:
        shrink = math.sqrt(area / options.max_pixels)
        blocks = [max(1, math.floor(side / shrink / multiple)) for side in sides]
    elif rounded_area < options.min_pixels:
        grow = math.sqrt(options.min_pixels / area)
        blocks = [math.ceil(side * grow / multiple) for side in sides]
    return Size(blocks[0] * multiple, blocks[1] * multiple)
