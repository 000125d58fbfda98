"""A step's view count and view size."""

import math

from dali_mm.core.format import Format
from dali_mm.core.recipe import ViewOptions
from dali_mm.core.seeds import draws
from dali_mm.core.step import Shape
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Size


def view_size(width: int, aspect: float, patch: int) -> Size:
    return Size(width, patch * max(1, math.floor(width * aspect) // patch))


class Shapes:
    """Draws only Shapes whose views fit in ``room`` tokens, by seed and step, so that all ranks agree."""

    def __init__(self, options: ViewOptions, format_: Format, room: int, seed: int) -> None:
        self._options, self._format, self._room, self._seed = options, format_, room, seed
        low, high = options.aspect
        if self._most_views(low) < options.count[0]:
            size, unit = self._size(low), format_.limits.unit
            raise RecipeError(
                f"views.count: {options.count[0]} views of {size} take "
                f"{options.count[0] * format_.view_tokens(size)} {unit}, but packing.max_{unit}, or the "
                f"limit on a sample, leaves a scene {max(room, 0)}"
            )
        while self._most_views(high) < options.count[0]:
            high = max(low, round(high - 0.01, 2))
        self._aspects = low, high

    def draw(self, step: int) -> Shape:
        random = draws(self._seed, "shape", step)
        low, high = self._aspects
        aspect = min(max(round(random.uniform(low, high), 2), low), high)
        return Shape(random.randint(self._options.count[0], self._most_views(aspect)), self._size(aspect))

    def smaller(self, shape: Shape) -> list[Shape]:
        """What to fall back on, in order, when other rows must share the step."""
        least = self._options.count[0]
        fewer = [Shape(views, shape.size) for views in range(shape.views - 1, least - 1, -1)]
        return [*fewer, Shape(least, self._size(self._aspects[0]))]

    def _size(self, aspect: float) -> Size:
        return view_size(self._options.size, aspect, self._format.view_patch)

    def _most_views(self, aspect: float) -> int:
        return min(self._options.count[1], self._room // self._format.view_tokens(self._size(aspect)))
