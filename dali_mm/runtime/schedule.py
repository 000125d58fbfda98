"""Opens a recipe for one rank, and gives that rank's steps, fillers and saved states."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from random import Random
from typing import Any, TypeVar

from dali_mm.core.batch import Batch
from dali_mm.core.notice import MIXED_SPLITS
from dali_mm.core.pixels import Pixels
from dali_mm.core.position import BEING_COUNTED, Position
from dali_mm.core.sample import Sample, Source
from dali_mm.core.step import FramedStep, PlannedStep, Shape
from dali_mm.errors import DataError, RecipeError
from dali_mm.formats.registry import BUILT_IN_FORMATS, open_format
from dali_mm.geometry.camera import Size
from dali_mm.plan.framer import Framer
from dali_mm.plan.planner import Planner
from dali_mm.plan.probes import Probe
from dali_mm.plan.resume import Resumption, saved_names, saved_states
from dali_mm.plan.resume_key import ResumeKey, listed
from dali_mm.plan.state import SavedState, States, with_kept_values
from dali_mm.recipe.evaluation import EvaluationRecipe
from dali_mm.recipe.recipe import Recipe
from dali_mm.runtime.agreement import require_agreement
from dali_mm.runtime.batch_maker import collate_step
from dali_mm.runtime.counting.counter import BatchCounter
from dali_mm.runtime.counting.task import CountTask
from dali_mm.runtime.engine import Engine, StepOutput
from dali_mm.runtime.placement import Placement
from dali_mm.sources import contents, open_sources
from dali_mm.sources.kinds import BUILT_IN_KINDS
from dali_mm.text.tokenizer import load_tokenizer
from dali_mm.util.forks import may_fork
from dali_mm.util.threads import Workers

_Result = TypeVar("_Result")

_EXAMPLE_TRIES = 100

_log = logging.getLogger("dali_mm")


class Schedule:
    """A recipe opened for one rank, with its sources, tokenizer, format and planner.

    Its steps include the fillers that give all ranks the same number of batches. With ``has_length``, even an
    endless run on one rank gives a batch for every step. ``kept`` holds the values that a resumed run keeps
    for keys whose defaults have changed.
    """

    def __init__(
        self,
        recipe: Recipe,
        placement: Placement,
        *,
        has_length: bool = False,
        kept: Mapping[str, Any] | None = None,
    ) -> None:
        self.kept = dict(kept or {})
        self._probes: dict[Source, Probe] = {}
        recipe = with_kept_values(recipe, self.kept)
        self._is_counted = has_length or recipe.epochs is not None or placement.world_size > 1
        self.placement = placement
        placement.refuse_duplicating_workers()
        sources = open_sources(recipe)
        self.tokenizer = load_tokenizer(recipe.tokenizer, recipe.folder)
        self.format = open_format(recipe, self.tokenizer)
        if placement.world_size > 1:
            self.format.train_on_several_ranks()
        # A user's own code may read or change what the training process holds.
        self.can_fork = (
            may_fork()
            and recipe.format.name in BUILT_IN_FORMATS
            and all(entry.kind in BUILT_IN_KINDS for entry in recipe.sources)
            and all(source.can_be_cached for source in sources.values())
        )
        self.start = Position.start(len(sources))
        # A run is counted from its start, and again if it is resumed across a change. The ``end`` of a
        # position tells which count applies to it.
        self._counts: dict[int | None, CountTask] = {}
        self._starts: dict[int | None, Callable[[int], Position]] = {}
        self._begin_loop(0)
        is_blank = self.format.is_blank_filler_safe if recipe.fillers is None else recipe.fillers == "blank"
        self._repeats_samples = not (is_blank and self.format.has_blank_filler)
        if recipe.fillers == "blank" and self._repeats_samples:
            raise RecipeError(f"fillers: format {recipe.format.name!r} has no blank filler, so use 'repeat'")
        self._use(recipe, sources)

    def require_safe_recipe(self) -> None:
        """Raises ``RecipeError`` if the recipe would train on test data, or on ids that no model knows.

        A run calls this only as it starts, since a state that is loaded before then may keep such settings.
        """
        recipe = self.recipe
        if "tokenizer" not in recipe.model_fields_set and self.format.needs_tokenizer:
            raise RecipeError(
                f"tokenizer: format {recipe.format.name!r} needs it. Name your model's, or try the recipe "
                "out with `tokenizer: bytes`"
            )
        for name, source in self.sources.items():
            for notice in source.notices:
                if notice.topic == MIXED_SPLITS:
                    raise RecipeError(f"source {name!r}: {notice.message}")

    def next_loop(self) -> Position:
        """Returns the start of another loop over a finite run, whose epochs are new ones in training."""
        if not isinstance(self.recipe, EvaluationRecipe):
            self._begin_loop(self.start.first_epoch + (self.recipe.epochs or 0))
        return self.start

    def _begin_loop(self, first_epoch: int) -> None:
        self.stop_counting()
        self._counts.clear()
        self.start = start = Position.start(len(self.start.cursors), first_epoch)
        self._starts = {None: lambda rank: start}

    def _probe(self, source: Source) -> Probe:
        if source not in self._probes:
            self._probes[source] = Probe.of(source)
        return self._probes[source]

    def require_agreement(self) -> None:
        """Raises ``RecipeError`` unless the other processes have the same recipe, seed and data."""
        if len(self.placement.peers) > 1:
            mode = "eval" if isinstance(self.recipe, EvaluationRecipe) else "train"
            require_agreement(self._key, mode, self.placement.peers)

    def begin_counting(self, position: Position) -> None:
        """Begins to count the batches in the background, if several ranks must end the run together."""
        if self.recipe.epochs is not None and self.placement.world_size > 1 and position.end is None:
            self._count_from(position)

    def stop_counting(self) -> None:
        """Stops the counts that are still running."""
        for count in self._counts.values():
            count.stop()

    def end(self, position: Position) -> int:
        """Returns the total number of batches of a finite run, and waits for their count if necessary."""
        if position.end not in (None, BEING_COUNTED):
            return position.end
        return self._count_from(position).result()

    def is_at_end(self, position: Position) -> bool:
        """Returns whether a finished count shows that no batch follows the position."""
        end = self._promised_end(position, waits=False)
        return end is not None and 0 < end <= position.step

    def save(self, position: Position) -> dict[str, Any]:
        """Returns the position as a state for a checkpoint."""
        if position.end == BEING_COUNTED:
            position = replace(position, end=self.end(position))
        probes = [*map(self._probe, self.sources.values())]
        rank, world_size = self.placement.rank, self.placement.world_size
        state = SavedState.of(position, self._key, rank, world_size, self.kept, probes)
        return state.model_dump(mode="json")

    def load(self, states: States, strict: bool = True) -> tuple[Position, list[str]]:
        """Returns this rank's position from saved states, and a sentence for each change since then.

        The sources take their saved names and order, which replaces ``framer`` and ``rows``. If the
        world size, the recipe or the data has changed, all ranks of a process group must call this together.
        """
        saved, placement = saved_states(states), self.placement
        names = saved_names(saved[0].sources, self._key.sources, self.sources)
        recipe, sources = _with_saved_names(self.recipe, self.sources, names)
        is_renamed = list(sources.items()) != list(self.sources.items())
        key = ResumeKey(recipe, sources, self.format) if is_renamed else self._key
        resumption_from = partial(
            Resumption,
            recipe=recipe,
            sources=sources,
            key=key,
            world_size=placement.world_size,
            probe_of=lambda name: self._probe(sources[name]),
            strict=strict,
        )
        resumption, rank = resumption_from(saved), placement.rank
        if (
            (resumption.has_changed_data or resumption.needs_count(rank))
            and placement.is_grouped
            and len(saved) == 1
        ):
            resumption = resumption_from(saved_states(placement.gathered(saved[0].model_dump())))
        position = resumption.position(rank)
        if resumption.needs_count(rank) and not placement.is_grouped:
            resumption.refuse_missing_ranks(rank)

        if position.first_epoch != self.start.first_epoch:
            self._begin_loop(position.first_epoch)
        if is_renamed:
            self.stop_counting()
            self._counts.clear()
            self._use(recipe, sources)
        if resumption.needs_count(rank) or position.end is not None:
            self.stop_counting()
        if resumption.needs_count(rank):
            self._counts.pop(BEING_COUNTED, None)
            self._starts[BEING_COUNTED] = lambda rank: replace(resumption.position(rank), end=BEING_COUNTED)
            position = replace(position, end=BEING_COUNTED)
            self._count_from(position)
        elif position.end is None and (resumption.has_all_ranks or placement.is_grouped):
            # The rows before the position may have lost their files since, which would make a count from the
            # start too low. In a process group, each rank counts its own rows for the others.
            start, knows_all = self.start, resumption.has_all_ranks
            self._starts[None] = lambda other: (
                resumption.position(other) if knows_all or other == rank else start
            )
            if placement.world_size > 1 and position.step:
                self.stop_counting()
                self._counts.pop(None, None)
        self.begin_counting(position)
        changes = [
            f"source {name!r} keeps its saved name {saved_name!r}, which seeds the order of its rows"
            for name, saved_name in names.items()
            if name != saved_name
        ]
        if changes := changes + resumption.changes:
            _log.warning("the run goes on from step %d, although %s", position.step, listed(changes))
        return position, changes

    def steps(self, start: Position, fetchers: Workers | None = None) -> Iterator[PlannedStep]:
        """Returns an iterator of the steps from ``start`` on, including fillers.

        The iterator waits for the count of batches only once this rank has run out of samples.
        """
        self.begin_counting(start)
        return self._steps(start, fetchers)

    def steps_with_samples(self, start: Position, fetchers: Workers) -> Iterator[PlannedStep]:
        """Yields the steps up to the first that has no samples. The caller is left to ``check_count``."""
        for step in takewhile(lambda step: step.items, self.planner.steps(start, fetchers)):
            yield replace(step, needs_batch=self._is_counted)

    def check_count(self, step: int, position: Position) -> None:
        """Handles a step that lies past the end, if the batches have been counted by now."""
        self._check_count(step, self._promised_end(position, waits=False))

    def engine(self, output: StepOutput[_Result], prefetch: int) -> Engine[_Result]:
        """Returns an engine for the steps of this schedule."""
        return Engine(
            self.recipe,
            self.framer,
            self.rows,
            output,
            threads=self.placement.threads,
            prefetch=prefetch,
            world_size=self.placement.world_size,
            on_close=self.stop_counting,
        )

    def batch(self, step: FramedStep, pixels: Pixels) -> Batch | None:
        """Returns the step's batch, which may be a filler, or None if the step gives no batch."""
        device = self.placement.device
        if step.shown:
            return collate_step(self.format, step, pixels, device)
        if not step.gives_batch:
            return None
        shape = self.planner.drawn_shape(step.planned.number)
        side = self.recipe.views.size
        if shape is None and "scene_qa" in contents(self.recipe):
            shape = Shape(1, Size(side, side))
        return Batch(self.format.blank_filler(shape, device, self._examples), is_filler=True)

    @cached_property
    def _examples(self) -> list[Sample]:
        """The first readable sample of each source, from which a format can model its blank filler."""
        examples = []
        for source in self.sources.values():
            for row in range(min(len(source), _EXAMPLE_TRIES)):
                with suppress(DataError):
                    sample = source.sample(source.row_at(row))
                    examples.append(sample.redraw(Random(0)) if sample.redraw else sample)
                    break
        return examples

    def _use(self, recipe: Recipe, sources: dict[str, Source]) -> None:
        """Builds everything that depends on the names and the order of the sources."""
        self.recipe, self.sources, rank = recipe, sources, self.placement.rank
        self.rows = {name: len(source) for name, source in sources.items()}
        self.planner = Planner(recipe, sources, self.format, rank, self.placement.world_size)
        step_to_repeat = self.planner.step_to_repeat if self._repeats_samples else None
        self.framer = Framer(recipe, self.format, rank, step_to_repeat)
        self._key = ResumeKey(recipe, sources, self.format)
        self._counter = BatchCounter(recipe, sources, self.format, self.placement, self._key, self.can_fork)

    def _count_from(self, position: Position) -> CountTask:
        """Returns the count that applies to a position. It is begun if it is not running or finished."""
        count = self._counts.get(position.end)
        if count is None or count.has_failed:
            count = self._counts[position.end] = self._counter.start(self._starts[position.end])
        return count

    def _steps(self, position: Position, fetchers: Workers | None) -> Iterator[PlannedStep]:
        last_batch = -1
        for step in self.planner.steps(position, fetchers):
            if step.items:
                self.check_count(step.number, position)
                # If batches are not counted, a step that loses all its samples needs no filler.
                needs_batch = self._is_counted
            else:
                needs_batch = step.number < (self._promised_end(position) or 0)
            yield replace(step, needs_batch=needs_batch)
            position, last_batch = step.after, step.number if step.items else last_batch
        end = self._promised_end(position)
        self._check_count(last_batch, end)
        for number in range(position.step, end or 0):
            yield PlannedStep(number, None, (), (), replace(position, step=number + 1), needs_batch=True)

    def _promised_end(self, position: Position, *, waits: bool = True) -> int | None:
        """Returns the number of batches that the ranks or ``len()`` rely on, or None if they rely on none.

        Without ``waits``, it is also None while the count is running.
        """
        if position.end not in (None, BEING_COUNTED):
            return position.end
        count = self._counts.get(position.end)
        return self._count_from(position).result() if count and (waits or count.is_done) else None

    def _check_count(self, step: int, end: int | None) -> None:
        """Handles a step past the counted end: warns on a single rank, and raises if there are several."""
        if end is None or step < end:
            return
        self._counter.forget()
        if self.placement.world_size > 1:
            raise DataError(
                f"rank {self.placement.rank} has more than the {end} batches that all ranks agreed on, so "
                "its files have changed since they were counted; start or resume the run to count again"
            )
        self._counts.pop(None, None)
        if step == end:
            _log.warning(
                "the files have changed since they were counted, so the run has more than %d batches", end
            )


def _with_saved_names(
    recipe: Recipe, sources: Mapping[str, Source], saved_names: Mapping[str, str]
) -> tuple[Recipe, dict[str, Source]]:
    """Returns the recipe and its sources with their saved names and in their saved order. New ones follow."""
    names = dict(saved_names)
    for name in sources:
        free_name = name
        while name not in saved_names and free_name in names.values():
            free_name += "-new"
        names.setdefault(name, free_name)
    entries = dict(zip(sources, recipe.sources, strict=True))
    renamed = tuple(entries[name].model_copy(update={"name": new_name}) for name, new_name in names.items())
    return (
        recipe.model_copy(update={"sources": renamed}),
        {new_name: sources[name] for name, new_name in names.items()},
    )
