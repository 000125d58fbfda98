"""Groups the samples that one rank draws into steps."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from dali_mm.core.format import Format
from dali_mm.core.position import KnownEnd, Position
from dali_mm.core.sample import SampleId, Skip, Source
from dali_mm.core.step import PlannedStep, Shape
from dali_mm.core.work import Work
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.plan.items import ItemBuilder
from dali_mm.plan.packing import balance, strategies
from dali_mm.plan.packing.choice import MAX_WAIT, Budget, ChosenStep, Pack, WaitingSample, pack
from dali_mm.plan.packing.lengths import similar_lengths
from dali_mm.plan.packing.pool import LaysOutAhead, Pool
from dali_mm.plan.packing.window import ordered_window, window_lengths
from dali_mm.plan.row_sizes import RowSizes
from dali_mm.plan.views.shapes import Shapes
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.util.seeds import draws
from dali_mm.util.threads import Workers

GIVE_UP_STEPS = 4 * MAX_WAIT
"""The number of steps after which a sample that never fits beside the mandatory sources is skipped."""


class Planner:
    """Plans steps from metadata alone, as a pure function of the recipe, the seed and the position."""

    def __init__(
        self,
        recipe: ResolvedRecipe,
        sources: Mapping[str, Source],
        format_: Format,
        rank: int,
        world_size: int,
    ) -> None:
        self.items = ItemBuilder(recipe, format_)
        self._recipe, self._rank, self._capacity = recipe, rank, format_.capacity
        capacity = self._capacity
        self._pool = Pool(recipe, sources, self.items, rank, world_size, self._view_tokens)
        self._work = format_.work if world_size > 1 and recipe.mode == "train" else None
        self._budget = Budget(
            capacity.max_tokens,
            capacity.max_sample_tokens,
            format_.view_tokens,
            capacity.max_images,
            capacity.max_pixels,
        )
        self._mandatory = [
            name for name, entry in zip(sources, recipe.sources, strict=True) if entry.mandatory
        ]
        if not capacity.is_packed and len(self._mandatory) > capacity.sequences:
            raise RecipeError(
                f"packing.rows: must be at least {len(self._mandatory)}, because without packing each "
                "mandatory source needs its own sequence in every batch"
            )
        self._shapes = self._shapes_of_scenes(sources, format_)
        self._ordered_window = None
        # Scenes alone have equal work through their drawn Shapes.
        has_only_scenes = all(source.holds_scenes for source in sources.values())
        if self._work and recipe.packing.strategy != "balanced" and not has_only_scenes:
            lengths = window_lengths(
                is_packed=capacity.is_packed, draws_shapes=bool(self._shapes), is_shuffled=recipe.shuffle
            )
            work_of = partial(self._work_of, self._work)
            self._ordered_window = partial(ordered_window, self._pool, work_of=work_of, lengths=lengths)

    def take_rows_from(self, new_layout_ahead: Callable[[], LaysOutAhead]) -> None:
        """Has each later run call this once, and ask its result for the samples of each row that is drawn."""
        self._pool.new_layout_ahead = new_layout_ahead

    def steps(self, start: Position, fetchers: Workers | None = None) -> Iterator[PlannedStep]:
        """Yields the steps from ``start`` on. A finite run's last step may be empty and only report skips.

        ``fetchers`` are threads on which rows that are slow to read are read ahead.
        """
        pool = self._pool
        for shape, sequences in self._chosen(start, fetchers):
            items = tuple(
                sample.item._replace(sequence=sequence) if sequence else sample.item
                for sequence, samples in enumerate(sequences)
                for sample in sorted(samples, key=lambda sample: not sample.has_views)
            )
            yield PlannedStep(pool.step, shape, items, pool.end_step(), pool.position(start.end))

    def count(self, start: Position, sizes: Mapping[str, RowSizes], advance: Callable[[int], None]) -> int:
        """Returns the step at which a finite run's samples end, without laying out the rows in ``sizes``.

        ``advance`` is called with the number of samples in each step.
        """
        self._pool.sizes, end = sizes, start.step
        for _, sequences in self._chosen(start, None, orders=False):
            samples = sum(map(len, sequences))
            end += samples > 0
            self._pool.end_step()
            advance(samples)
        return end

    def _work_of(self, work: Work, step: ChosenStep) -> int:
        samples, (views, size) = step.samples, step.shape or (0, (0, 0))
        lengths = [self._budget.cost(sample, step.shape) for sample in samples]
        encoding = sum(
            [one.encoding + one.has_views * work.of_views(views * math.prod(size)) for one in samples]
        )
        return work.of_lengths(lengths, are_padded=not self._capacity.is_packed) + encoding

    def _chosen(
        self, start: Position, fetchers: Workers | None, *, orders: bool = True
    ) -> Iterator[ChosenStep]:
        """Yields the samples of each step. The caller ends the pool's step.

        Without ``orders``, ranks get the same steps, but not in a common order of their work.
        """
        pool, steps = self._pool, self._in_turn(start)
        pool.restore(start, fetchers)
        while True:
            if orders and self._ordered_window and not pool.window:
                pool.hold(self._ordered_window(steps))
            if (step := pool.next_of_window() if pool.window else next(steps, None)) is None:
                return
            yield step

    def _in_turn(self, start: Position) -> Iterator[ChosenStep]:
        """Takes each step's samples from the pool."""
        pool = self._pool
        is_as_counted = not isinstance(start.end, KnownEnd) or start.end.packs_long_first
        whole_budget = replace(self._budget, takes_long_first=pool.is_finite and is_as_counted)
        while pool.waiting or pool.running():
            self._give_up_on_stuck_samples()
            if self._capacity.groups_by_length:
                taken = pool.take(similar_lengths(pool, self._capacity, self._mandatory))
                yield ChosenStep(None, [[sample] for sample in taken])
                continue
            shape, sequences, budget = None, [], whole_budget
            for sequence in range(self._capacity.sequences):
                chosen = self._choose(sequence, budget)
                sequences.append(taken := pool.take(chosen.samples, chosen.shape))
                shape = shape or chosen.shape
                if budget.pixels_left is not None:
                    pixels = sum(sample.pixels for sample in taken)
                    budget = replace(budget, pixels_left=budget.pixels_left - pixels)
                if not taken and sequence >= len(self._mandatory):
                    break
            yield ChosenStep(shape, sequences)

    def step_to_repeat(self, number: int, attempt: int) -> PlannedStep:
        """Plans a filler: one random training sample of each mandatory source, or else of any one source.

        The choice follows from the seed, the rank and the arguments. Any thread may call this.
        """
        random = draws(self._recipe.seed, "filler", self._rank, number, attempt)
        streams = self._pool.streams
        samples = []
        names = self._mandatory or [random.choice([name for name in streams if streams[name].weight])]
        for name in names:
            source = streams[name].source
            index = random.randrange(len(source))
            id_ = SampleId(name, 0, source.row_at(index))
            samples.append(self.items.build(source.sample(id_.row), id_, index, number))
        if not self._capacity.is_packed:
            items = tuple(sample.item._replace(sequence=index) for index, sample in enumerate(samples))
            return PlannedStep(number, None, items, (), Position.start(0))
        shapes = self._shapes_of_step(number)
        chosen = pack(samples, self._budget, self._mandatory, shapes, number)
        chosen = chosen or pack(samples, self._budget, (), shapes, number)
        if chosen is None:
            raise DataError("the sample does not fit into a step")
        items = tuple(
            sample.item for sample in sorted(chosen.samples, key=lambda sample: not sample.has_views)
        )
        return PlannedStep(number, chosen.shape, items, (), Position.start(0))

    def drawn_shape(self, step: int) -> Shape | None:
        """Returns the Shape that all ranks draw for that step, or None if the recipe has no scenes."""
        return self._shapes.draw(step) if self._shapes else None

    def _shapes_of_scenes(self, sources: Mapping[str, Source], format_: Format) -> Shapes | None:
        """Returns the Shapes that leave room for a scene's text, or None if the recipe has no scenes."""
        scenes = {name for name, source in sources.items() if source.holds_scenes}
        if not scenes:
            return None
        tokens_per_scene = self._budget.max_tokens // max(1, len(scenes.intersection(self._mandatory)))
        room = min(tokens_per_scene, self._budget.max_sample_tokens) - format_.scene_text_tokens()
        is_fixed = self._recipe.mode == "eval"
        return Shapes(self._recipe.views, format_, room, self._recipe.seed, is_fixed=is_fixed)

    def _choose(self, sequence: int, budget: Budget) -> Pack:
        """Returns the samples for one sequence of the current step, chosen by the packing strategy."""
        pool, packing = self._pool, self._recipe.packing
        if not self._capacity.is_packed:
            source = self._mandatory[sequence] if sequence < len(self._mandatory) else None
            return strategies.single(pool, budget, source)
        mandatory, is_bag = self._mandatory if sequence == 0 else (), packing.strategy == "balanced"
        if is_bag:
            random = draws(self._recipe.seed, "bags", self._rank, pool.step, sequence)
            chosen = strategies.balanced(pool, budget, packing.window, packing.spare_bags, random)
        elif self._work:
            chosen = balance.equal_work(pool, budget, self._work, mandatory, self._shapes_of_step(pool.step))
        else:
            chosen = strategies.tight(pool, budget, mandatory, self._shapes_of_step(pool.step))
        blank_tokens = self._capacity.blank_tokens
        if not (chosen.samples and any(blank_tokens)):
            return chosen
        return strategies.with_room_for_blanks(pool, budget, chosen, blank_tokens, mandatory, is_bag=is_bag)

    def _view_tokens(self, sample: WaitingSample, shape: Shape | None) -> int:
        """Returns the tokens of a sample's views in that Shape, or else in that of the step that drew it."""
        shape = sample.shape or shape or self.drawn_shape(sample.since)
        return shape.views * self._budget.view_tokens(shape.size) if shape else 0

    def _shapes_of_step(self, step: int) -> list[Shape]:
        """Returns the Shape that is drawn for the step, and then the smaller ones to fall back on."""
        if self._shapes is None:
            return []
        drawn = self._shapes.draw(step)
        return [drawn, *self._shapes.smaller(drawn)]

    def _give_up_on_stuck_samples(self) -> None:
        pool = self._pool
        while self._mandatory and pool.waiting and pool.step - pool.waiting[0].since >= GIVE_UP_STEPS:
            id_ = pool.waiting.pop(0).item.id
            cause = f"the sample waited {GIVE_UP_STEPS} steps and never fitted beside the mandatory sources"
            pool.skip(Skip(id_.source, id_.row, Reason.NO_ROOM, cause))
