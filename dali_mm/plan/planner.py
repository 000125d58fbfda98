"""Cuts the rows that a rank draws into steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dali_mm.core.format import Format
from dali_mm.core.recipe import Recipe
from dali_mm.core.sample import SampleId, Skip, Source
from dali_mm.core.seeds import draws
from dali_mm.core.step import Item, Position, Shape, Step
from dali_mm.core.threads import Workers
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.plan import strategies
from dali_mm.plan.items import Items
from dali_mm.plan.packing import MAX_WAIT, Budget, Pack
from dali_mm.plan.pool import Pool
from dali_mm.plan.shapes import Shapes

GIVE_UP = 4 * MAX_WAIT
"""Steps after which a row that never fits beside the mandatory sources is skipped."""


class Planner:
    """Yields steps whose views are not yet framed; ``Items.frame`` finishes them."""

    def __init__(
        self, recipe: Recipe, sources: Mapping[str, Source], format_: Format, rank: int, world_size: int
    ) -> None:
        self.items = Items(recipe, format_, rank)
        self._recipe, self._rank, self._limits = recipe, rank, format_.limits
        self._pool = Pool(recipe, sources, self.items, rank, world_size)
        self._budget = Budget(self._limits.row, self._limits.sample, format_.view_tokens, self._limits.images)
        self._mandatory = [name for name, one in zip(sources, recipe.sources, strict=True) if one.mandatory]
        if not self._limits.is_packed and len(self._mandatory) > self._limits.rows:
            raise RecipeError(f"packing.rows: {len(self._mandatory)} mandatory sources need a row each")
        self._shapes = None
        if scenes := {name: source.unframed for name, source in sources.items() if source.unframed}:
            text = max(sum(segment.length for segment in format_.lay_out(s)) for s in scenes.values())
            share = self._budget.tokens // max(1, len(scenes.keys() & self._mandatory))
            room = min(share, self._budget.sample_tokens) - text
            self._shapes = Shapes(recipe.views, format_, room, recipe.seed)

    def steps(self, start: Position, fetchers: Workers | None = None) -> Iterator[Step]:
        """From ``start`` on. The last step of a finite run may be empty, to carry what was skipped.

        ``fetchers`` read ahead the rows that are slow to read.
        """
        pool = self._pool
        pool.restore(start, fetchers)
        while pool.waiting or pool.running():
            self._give_up_on_stuck_rows()
            number, budget = pool.step, replace(self._budget, pixels=self._limits.pixels)
            items: list[Item] = []
            shape = None
            for row in range(self._limits.rows):
                chosen = self._choose(row, budget)
                taken, shape = pool.take(chosen.rows), shape or chosen.shape
                taken.sort(key=lambda one: not one.has_views)
                items += [one.item._replace(row=row) for one in taken]
                if budget.pixels is not None:
                    budget = replace(budget, pixels=budget.pixels - sum(one.pixels for one in taken))
                if not taken and row >= len(self._mandatory):
                    break
            yield Step(number, shape, tuple(items), *pool.end_step(start.end))

    def drawn_shape(self, step: int) -> Shape | None:
        """What all ranks' scenes take in that step, if the recipe has scenes."""
        return self._shapes.draw(step) if self._shapes else None

    def would_admit(self, source: str, row: int) -> bool:
        try:
            self.items.lay_out(self._pool.streams[source].source.sample(row), SampleId(source, 0, row), 0, 0)
        except DataError:
            return False
        return True

    def _choose(self, row: int, budget: Budget) -> Pack:
        pool, packing = self._pool, self._recipe.packing
        if not self._limits.is_packed:
            return strategies.single(
                pool, budget, self._mandatory[row] if row < len(self._mandatory) else None
            )
        if packing.strategy == "balanced":
            random = draws(self._recipe.seed, "bags", self._rank, pool.step, row)
            return strategies.balanced(pool, budget, packing.window, packing.spare_bags, random)
        shapes: list[Shape] = []
        if self._shapes:
            drawn = self._shapes.draw(pool.step)
            shapes = [drawn, *self._shapes.smaller(drawn)]
        return strategies.tight(pool, budget, () if row else self._mandatory, shapes)

    def _give_up_on_stuck_rows(self) -> None:
        pool = self._pool
        while self._mandatory and pool.waiting and pool.step - pool.waiting[0].since >= GIVE_UP:
            id_ = pool.waiting.pop(0).item.id
            cause = f"in {GIVE_UP} steps it never fitted beside the mandatory sources"
            pool.skip(Skip(id_.source, id_.row, Reason.NO_ROOM, cause))
