"""View sizes that are drawn by their area."""

from collections import Counter
from itertools import product

import pytest

from dali_mm import Recipe, RecipeError
from dali_mm.formats.registry import open_format
from dali_mm.plan.views.shapes import Shapes
from dali_mm.sources.open import resolve
from dali_mm.text.tokenizer import ByteTokenizer


def shapes(format_, room, is_fixed=False, **views):
    recipe = resolve(
        Recipe.load(
            {
                "tokenizer": "bytes",
                "format": format_,
                "views": views,
                "sources": [{"kind": "scenes", "path": "."}],
            }
        )
    )
    return Shapes(recipe.views, open_format(recipe, ByteTokenizer()), room, 0, is_fixed=is_fixed)


def test_every_size_within_the_area_and_aspect_is_about_equally_likely():
    sides = range(14, 1000, 14)
    allowed = {
        (w, h) for w, h in product(sides, sides) if 100_000 <= w * h <= 255_000 and w <= 2 * h <= 4 * w
    }
    drawing = shapes("views", 48, area=[100_000, 255_000], aspect=[0.5, 2])
    drawn = Counter(drawing.draw(step).size for step in range(30 * len(allowed)))
    assert set(drawn) == allowed
    assert 10 < min(drawn.values()) <= max(drawn.values()) < 55


def test_only_sizes_whose_views_fit_are_drawn():
    drawing = shapes("g2vlm", 300, area=[10_000, 90_000], aspect=[0.5, 2], count=[2, 8])
    tokens = [views * (width * height // 196 + 2) for views, (width, height) in map(drawing.draw, range(300))]
    assert 290 < max(tokens) <= 300


def test_evaluation_takes_the_middle_of_the_ranges():
    fixed = shapes("views", 48, is_fixed=True, area=[100_000, 255_000], aspect=[0.5, 2], count=[2, 24])
    assert {fixed.draw(step) for step in range(5)} == {(13, (406, 406))}


@pytest.mark.parametrize(
    ("views", "message"),
    [
        ({"area": [200, 300]}, "no size in multiples of 14"),
        ({"area": 784, "size": 28}, "only one of the two"),
    ],
)
def test_an_area_that_cannot_work_is_refused(views, message):
    with pytest.raises(RecipeError, match=message):
        shapes("views", 48, **views)
