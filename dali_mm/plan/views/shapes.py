"""Draws each step's Shape: the number of views that its scenes have, and the size of those views."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from random import Random

from dali_mm.core.format import Format
from dali_mm.core.step import Shape
from dali_mm.errors import RecipeError
from dali_mm.geometry.camera import Size
from dali_mm.recipe.sections import MAX_SIDE
from dali_mm.recipe.views import ViewOptions
from dali_mm.util.seeds import draws


def view_size(width: int, aspect: float, patch: int) -> Size:
    """Returns the size with that width and height-to-width ratio. The height is rounded down to patches."""
    return Size(width, patch * max(1, math.floor(width * aspect) // patch))


def evaluation_size(options: ViewOptions, patch: int) -> Size:
    """Returns the size that views have in evaluation, if the batch has room for them."""
    return _sizes_of(options, patch).middle()


class Shapes:
    """Draws Shapes whose views fit in ``room`` tokens.

    A draw depends only on the seed and the step, so all ranks agree on it.

    With ``is_fixed``, every step has the same Shape, from the middle of the recipe's ranges. A scene then
    gets the same views whichever step and rank it comes in.
    """

    def __init__(
        self, options: ViewOptions, format_: Format, room: int, seed: int, *, is_fixed: bool = False
    ) -> None:
        self._options, self._format, self._room, self._seed = options, format_, room, seed
        self._sizes = _sizes_of(options, format_.view_patch)
        min_views, smallest = options.count[0], self._sizes.smallest
        if self._max_views(smallest) < min_views:
            unit = format_.capacity.unit
            raise RecipeError(
                f"views.count: {min_views} views of {smallest} take "
                f"{min_views * format_.view_tokens(smallest)} {unit}, but packing.max_{unit} or the "
                f"limit on a sample leaves only {max(room, 0)} for a scene; raise that limit, or use fewer "
                "or smaller views"
            )
        self._sizes.keep_only(lambda size: self._max_views(size) >= min_views)
        self._fixed = None
        if is_fixed:
            size = self._sizes.middle()
            self._fixed = Shape(min(sum(options.count) // 2, self._max_views(size)), size)

    def draw(self, step: int) -> Shape:
        """Returns the Shape of that step."""
        if self._fixed:
            return self._fixed
        random = draws(self._seed, "shape", step)
        size = self._sizes.draw(random)
        return Shape(random.randint(self._options.count[0], self._max_views(size)), size)

    def smaller(self, shape: Shape) -> list[Shape]:
        """Returns the Shapes to fall back on, best first, when a scene must make room for other samples."""
        if self._fixed:
            return []
        min_views = self._options.count[0]
        fewer = [Shape(views, shape.size) for views in range(shape.views - 1, min_views - 1, -1)]
        return [*fewer, Shape(min_views, self._sizes.smallest)]

    def _max_views(self, size: Size) -> int:
        return min(self._options.count[1], self._room // self._format.view_tokens(size))


def _sizes_of(options: ViewOptions, patch: int) -> "_ListedSizes | _SizesOfOneWidth | _SizesByArea":
    if options.sizes:
        return _ListedSizes(options.sizes)
    return _SizesOfOneWidth(options, patch) if options.area is None else _SizesByArea(options, patch)


class _ListedSizes:
    """The view sizes of ``views.sizes``. Each entry is equally likely."""

    def __init__(self, sizes: Sequence[tuple[int, int]]) -> None:
        self._sizes = [Size(*size) for size in sizes]
        self.smallest = min(self._sizes, key=math.prod)

    def keep_only(self, fits: Callable[[Size], bool]) -> None:
        """Refuses a size that does not fit, because the user has asked for it by name."""
        for size in self._sizes:
            if not fits(size):
                raise RecipeError(
                    f"views.sizes: at {size}, the least number of views in views.count does not fit into a "
                    "sample; raise the limits in `packing`, or remove that size"
                )

    def draw(self, random: Random) -> Size:
        return random.choice(self._sizes)

    def middle(self) -> Size:
        return self._sizes[0]


class _SizesOfOneWidth:
    """View sizes whose width is ``views.size``. The aspect ratio is drawn in steps of 0.01."""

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
    """View sizes in whole patches that lie within ``views.area`` and ``views.aspect``, all equally likely."""

    def __init__(self, options: ViewOptions, patch: int) -> None:
        assert options.area is not None
        self._area, self._aspect = options.area, options.aspect
        sides = range(patch, MAX_SIDE + 1, patch)
        allowed = {width: self._allowed_heights(width, sides) for width in sides}
        self._heights = {width: heights for width, heights in allowed.items() if heights}
        if not self._heights:
            raise RecipeError(
                f"views.area: no size in multiples of {patch} has {self._area[0]} to {self._area[1]} pixels "
                f"and a height-to-width ratio of {self._aspect[0]} to {self._aspect[1]}"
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
        """Returns the size nearest to the geometric means of the area range and the aspect range.

        With geometric means, an aspect range of 0.5 to 2 gives a square.
        """
        area, aspect = math.sqrt(math.prod(self._area)), math.sqrt(math.prod(self._aspect))
        ideal_size = math.sqrt(area / aspect), math.sqrt(area * aspect)
        sizes = (Size(width, height) for width, heights in self._heights.items() for height in heights)
        return min(sizes, key=lambda size: math.dist(size, ideal_size))

    def _allowed_heights(self, width: int, sides: range) -> range:
        """Returns the heights among ``sides`` that give this width an allowed area and aspect ratio."""
        min_height = max(self._area[0] / width, self._aspect[0] * width)
        max_height = min(self._area[1] / width, self._aspect[1] * width)
        return sides[bisect_left(sides, min_height - 1e-9) : bisect_right(sides, max_height + 1e-9)]
