"""Opens a recipe for one rank, and gives that rank's steps, fillers and saved states."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from random import Random
from typing import Any, TypeVar

from dali_mm.core.batch import Batch
from dali_mm.core.pixels import Pixels
from dali_mm.core.position import Position
from dali_mm.core.sample import Sample
from dali_mm.core.step import FramedStep, PlannedStep, Shape
from dali_mm.errors import DataError, RecipeError
from dali_mm.formats.registry import open_format
from dali_mm.geometry.camera import Size
from dali_mm.plan.framer import Framer
from dali_mm.plan.planner import Planner
from dali_mm.plan.reshard import reshard
from dali_mm.plan.state import Run, States
from dali_mm.recipe.recipe import Recipe
from dali_mm.runtime.batch_counter import BatchCounter
from dali_mm.runtime.batch_maker import collate_step
from dali_mm.runtime.engine import Engine, StepOutput
from dali_mm.runtime.placement import Placement
from dali_mm.sources import contents, open_sources
from dali_mm.text.tokenizer import load_tokenizer
from dali_mm.util.threads import Workers

_Result = TypeVar("_Result")

_EXAMPLE_TRIES = 100

_log = logging.getLogger("dali_mm")


class Schedule:
    """A recipe opened for one rank, with its sources, tokenizer, format and planner.

    Its steps include the fillers that give all ranks the same number of batches. With ``has_length``, even an
    endless run on one rank gives a batch for every step.
    """

    def __init__(self, recipe: Recipe, placement: Placement, *, has_length: bool = False) -> None:
        self._is_counted = has_length or recipe.epochs is not None or placement.world_size > 1
        self.recipe, self.placement = recipe, placement
        self.sources = sources = open_sources(recipe)
        self.tokenizer = load_tokenizer(recipe.tokenizer, recipe.folder)
        self.format = open_format(recipe, self.tokenizer)
        self.planner = Planner(recipe, sources, self.format, placement.rank, placement.world_size)
        self.start = Position.start(len(sources))
        repeats_samples = recipe.fillers == "repeat" or not self.format.has_blank_filler
        if recipe.fillers == "blank" and repeats_samples and "fillers" in recipe.model_fields_set:
            raise RecipeError(f"fillers: format {recipe.format.name!r} has no blank filler, so use 'repeat'")
        step_to_repeat = self.planner.step_to_repeat if repeats_samples else None
        self.framer = Framer(recipe, self.format, placement.rank, step_to_repeat)
        self._run = Run.of(recipe, sources, self.format, placement.rank, placement.world_size)
        self._counter = BatchCounter(recipe, sources, self.format, placement, self._run.resume_key)
        self._end: int | None = None
        if recipe.epochs is not None and placement.is_grouped:
            # Counting is a collective operation, and this is the only point that all ranks are sure to reach
            # together.
            self.end(self.start)

    def end(self, position: Position) -> int:
        """Returns the total number of batches of a finite run, counting them first if necessary."""
        if position.end is not None:
            return position.end
        if self._end is None:
            self._end = self._counter.end(lambda rank: self.start)
        return self._end

    def save(self, position: Position) -> dict[str, Any]:
        """Returns the position as a state for a checkpoint."""
        return self._run.save(position)

    def load(self, states: States) -> Position:
        """Returns this rank's position from saved states.

        If the world size of a finite run has changed, the batches are counted again. All ranks of a process
        group must then call this together.
        """
        position, old_positions = self._run.load(states)
        if not old_positions or self.recipe.epochs is None:
            return position
        start_of = partial(reshard, old_positions, self._run.rows, world_size=self.placement.world_size)
        return replace(position, end=self._counter.end(start_of))

    def steps(self, start: Position, fetchers: Workers | None = None) -> Iterator[PlannedStep]:
        """Returns an iterator of the steps from ``start`` on, including fillers.

        Any counting of batches happens in this call, so the iterator can then be used on another thread.
        """
        has_peers = self.placement.world_size > 1
        end = self.end(start) if self.recipe.epochs is not None and has_peers else None
        return self._steps(start, end, fetchers)

    def engine(self, output: StepOutput[_Result], prefetch: int) -> Engine[_Result]:
        """Returns an engine for the steps of this schedule."""
        rows = {name: len(source) for name, source in self.sources.items()}
        return Engine(
            self.recipe, self.framer, rows, output, threads=self.placement.threads, prefetch=prefetch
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

    def _steps(self, position: Position, end: int | None, fetchers: Workers | None) -> Iterator[PlannedStep]:
        for step in self.planner.steps(position, fetchers):
            if step.items:
                self._check_count(step, end)
                # If batches are not counted, a step that loses all its samples needs no filler.
                needs_batch = self._is_counted
            else:
                needs_batch = step.number < (end or 0)
            yield replace(step, needs_batch=needs_batch)
            position = step.after
        for number in range(position.step, end or 0):
            yield PlannedStep(number, None, (), (), replace(position, step=number + 1), needs_batch=True)

    def _check_count(self, step: PlannedStep, shared_end: int | None) -> None:
        """Handles a step past the counted end: warns on a single rank, and raises if there are several."""
        end = self._end if step.after.end is None else step.after.end
        if end is None or step.number < end:
            return
        self._counter.forget()
        if shared_end is None:
            self._end = None
            if step.number == end:
                _log.warning(
                    "the files have changed since they were counted, so the run has more than %d batches", end
                )
        else:
            raise DataError(
                f"rank {self.placement.rank} has more than the {end} batches that all ranks agreed on, so "
                "its files have changed since they were counted; start or resume the run to count again"
            )
