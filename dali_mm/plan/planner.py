"""Cuts the rows that a rank draws into steps."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dali_mm.core.evaluation import EvaluationRecipe
from dali_mm.core.format import Format
from dali_mm.core.recipe import Recipe
from dali_mm.core.sample import SampleId, Skip, Source
from dali_mm.core.seeds import draws
from dali_mm.core.step import Item, Position, Shape, Step
from dali_mm.core.threads import Workers
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.plan import strategies
from dali_mm.plan.items import Items
from dali_mm.plan.packing import MAX_WAIT, Budget, Pack, pack
from dali_mm.plan.pool import Pool
from dali_mm.plan.shapes import Shapes
from dali_mm.plan.views import Faults

GIVE_UP = 4 * MAX_WAIT
"""Steps after which a row that never fits beside the mandatory sources is skipped."""
_FILLER_ATTEMPTS = 1000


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
            is_fixed = isinstance(recipe, EvaluationRecipe)
            self._shapes = Shapes(recipe.views, format_, room, recipe.seed, is_fixed=is_fixed)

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

    def with_repeated_samples(self, filler: Step, faults: Faults) -> Step:
        """A filler that repeats real samples, framed around the files that are known to be bad.

        The choice follows from the seed, the rank and the step's number. Any thread may call this.
        """
        cause = ""
        for attempt in range(_FILLER_ATTEMPTS):
            try:
                planned = self._samples_to_repeat(filler.number, attempt)
            except DataError as error:
                cause = str(error)
                continue
            framed = self.items.frame(planned, faults)
            if len(framed.items) == len(planned.items):
                return replace(filler, shape=framed.shape, repeated=framed.items)
            cause = str(framed.skips[-1])
        raise DataError(
            f"fillers: {_FILLER_ATTEMPTS} random rows gave no sample to repeat. The last: {cause}"
        )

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
        return strategies.tight(pool, budget, () if row else self._mandatory, self._shapes_of(pool.step))

    def _shapes_of(self, step: int) -> list[Shape]:
        """The Shape that is drawn for the step, and then the smaller ones to fall back on."""
        if self._shapes is None:
            return []
        drawn = self._shapes.draw(step)
        return [drawn, *self._shapes.smaller(drawn)]

    def _samples_to_repeat(self, number: int, attempt: int) -> Step:
        """One random training sample of each mandatory source, or else of any one source."""
        random, streams = draws(self._recipe.seed, "filler", self._rank, number, attempt), self._pool.streams
        rows = []
        for name in self._mandatory or [random.choice([name for name in streams if streams[name].weight])]:
            source = streams[name].source
            place = random.randrange(len(source))
            id_ = SampleId(name, 0, source.row_at(place))
            rows.append(self.items.lay_out(source.sample(id_.row), id_, place, number))
        if not self._limits.is_packed:
            items = tuple(row.item._replace(row=index) for index, row in enumerate(rows))
            return Step(number, None, items, (), Position.start(0))
        budget, shapes = replace(self._budget, pixels=self._limits.pixels), self._shapes_of(number)
        chosen = pack(rows, budget, self._mandatory, shapes, number) or pack(rows, budget, (), shapes, number)
        if chosen is None:
            raise DataError("it does not fit into a step")
        items = tuple(row.item for row in sorted(chosen.rows, key=lambda row: not row.has_views))
        return Step(number, chosen.shape, items, (), Position.start(0))

    def _give_up_on_stuck_rows(self) -> None:
        pool = self._pool
        while self._mandatory and pool.waiting and pool.step - pool.waiting[0].since >= GIVE_UP:
            id_ = pool.waiting.pop(0).item.id
            cause = f"in {GIVE_UP} steps it never fitted beside the mandatory sources"
            pool.skip(Skip(id_.source, id_.row, Reason.NO_ROOM, cause))
