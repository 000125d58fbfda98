"""A step's view count and view size."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from random import Random

from dali_mm.core.format import Format
from dali_mm.core.step import Shape
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.recipe.sections import MAX_SIDE, ViewOptions
from dali_mm.util.seeds import draws


def view_size(width: int, aspect: float, patch: int) -> Size:
    return Size(width, patch * max(1, math.floor(width * aspect) // patch))


class Shapes:
    """Draws only Shapes whose views fit in ``room`` tokens, by seed and step, so that all ranks agree.

    With ``is_fixed``, every step has one Shape from the middle of the recipe's ranges. A scene then gets the
    same views whichever step and rank it comes in.
    """

    def __init__(
        self, options: ViewOptions, format_: Format, room: int, seed: int, *, is_fixed: bool = False
    ) -> None:
        self._options, self._format, self._room, self._seed = options, format_, room, seed
        sizes = _SizesOfOneWidth if options.area is None else _SizesByArea
        self._sizes = sizes(options, format_.view_patch)
        least, smallest = options.count[0], self._sizes.smallest
        if self._most_views(smallest) < least:
            unit = format_.capacity.unit
            raise RecipeError(
                f"views.count: {least} views of {smallest} take "
                f"{least * format_.view_tokens(smallest)} {unit}, but packing.max_{unit}, or the "
                f"limit on a sample, leaves a scene {max(room, 0)}"
            )
        self._sizes.keep_only(lambda size: self._most_views(size) >= least)
        self._fixed = None
        if is_fixed:
            size = self._sizes.middle()
            self._fixed = Shape(min(sum(options.count) // 2, self._most_views(size)), size)

    def draw(self, step: int) -> Shape:
        if self._fixed:
            return self._fixed
        random = draws(self._seed, "shape", step)
        size = self._sizes.draw(random)
        return Shape(random.randint(self._options.count[0], self._most_views(size)), size)

    def smaller(self, shape: Shape) -> list[Shape]:
        """What to fall back on, in order, when other rows must share the step."""
        if self._fixed:
            return []
        least = self._options.count[0]
        fewer = [Shape(views, shape.size) for views in range(shape.views - 1, least - 1, -1)]
        return [*fewer, Shape(least, self._sizes.smallest)]

    def _most_views(self, size: Size) -> int:
        return min(self._options.count[1], self._room // self._format.view_tokens(size))


class _SizesOfOneWidth:
    """The width is ``views.size``, and the aspect is drawn in hundredths."""

    def __init__(self, options: ViewOptions, patch: int) -> None:
        self._width, self._patch = options.size, patch
        self._low, self._high = options.aspect
        self.smallest = self._size(self._low)

    def keep_only(self, fits: Callable[[Size], bool]) -> None:
        while not fits(self._size(self._high)):
            self._high = max(self._low, round(self._high - 0.01, 2))

    def draw(self, random: Random) -> Size:
        return self._size(min(max(round(random.uniform(self._low, self._high), 2), self._low), self._high))

    def middle(self) -> Size:
        return self._size((self._low + self._high) / 2)

    def _size(self, aspect: float) -> Size:
        return view_size(self._width, aspect, self._patch)


class _SizesByArea:
    """Every multiple of the patch within ``views.area`` and ``views.aspect`` is equally likely."""

    def __init__(self, options: ViewOptions, patch: int) -> None:
        assert options.area is not None
        self._area, self._aspect = options.area, options.aspect
        sides = range(patch, MAX_SIDE + 1, patch)
        self._heights = {width: heights for width in sides if (heights := self._allowed(width, sides))}
        if not self._heights:
            raise RecipeError(
                f"views.area: no size in multiples of {patch} has {self._area[0]} to {self._area[1]} pixels "
                f"and a height over width of {self._aspect[0]} to {self._aspect[1]}"
            )
        self.smallest = min(
            (Size(width, heights[0]) for width, heights in self._heights.items()), key=math.prod
        )

    def keep_only(self, fits: Callable[[Size], bool]) -> None:
        def fitting(width: int, heights: range) -> range:
            return heights[: bisect_left(heights, True, key=lambda height: not fits(Size(width, height)))]

        self._heights = {width: fitting(width, heights) for width, heights in self._heights.items()}

    def draw(self, random: Random) -> Size:
        (width,) = random.choices(list(self._heights), [len(heights) for heights in self._heights.values()])
        return Size(width, random.choice(self._heights[width]))

    def middle(self) -> Size:
        """The size nearest to the geometric means of the two ranges, which makes 0.5 to 2 a square."""
        area, aspect = math.sqrt(math.prod(self._area)), math.sqrt(math.prod(self._aspect))
        wanted = math.sqrt(area / aspect), math.sqrt(area * aspect)
        sizes = (Size(width, height) for width, heights in self._heights.items() for height in heights)
        return min(sizes, key=lambda size: math.dist(size, wanted))

    def _allowed(self, width: int, sides: range) -> range:
        least = max(self._area[0] / width, self._aspect[0] * width)
        most = min(self._area[1] / width, self._aspect[1] * width)
        return sides[bisect_left(sides, least - 1e-9) : bisect_right(sides, most + 1e-9)]
