"""Opens a recipe for one rank, and gives that rank's steps and fillers."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from random import Random
from typing import Any, TypeVar

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.notice import MIXED_SPLITS
from dali_mm.core.pixels import Pixels
from dali_mm.core.position import OpenEnd, Position
from dali_mm.core.sample import Sample, Source
from dali_mm.core.step import FramedStep, PlannedStep, Shape
from dali_mm.errors import DataError, RecipeError
from dali_mm.formats.registry import BUILT_IN_FORMATS, open_format
from dali_mm.geometry.camera import Size
from dali_mm.plan.checkpoint.key import ResumeKey
from dali_mm.plan.checkpoint.probes import Probe
from dali_mm.plan.checkpoint.state import with_kept_values
from dali_mm.plan.planner import Planner
from dali_mm.plan.views.step import Framer
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sources import SourceEntry, SourceOptions
from dali_mm.runtime.agreement import require_agreement
from dali_mm.runtime.batch_maker import collate_step
from dali_mm.runtime.counting.counter import BatchCounter
from dali_mm.runtime.counting.run_end import RunEnd
from dali_mm.runtime.engine import Engine, StepOutput
from dali_mm.runtime.layout_ahead import LayoutAhead, suitable_sources
from dali_mm.runtime.placement import Placement
from dali_mm.sources.kinds import BUILT_IN_KINDS
from dali_mm.sources.open import open_sources, resolve
from dali_mm.text.tokenizer import load_tokenizer
from dali_mm.util.forks import may_fork
from dali_mm.util.threads import Workers

_Result = TypeVar("_Result")

_EXAMPLE_TRIES = 100


class Schedule:
    """A recipe opened for one rank, with its sources, tokenizer, format and planner.

    Its steps include the fillers that give all ranks the same number of batches. With ``has_length``, even an
    endless run on one rank gives a batch for every step. ``kept`` holds the values that a resumed run keeps
    for keys whose defaults have changed.
    """

    def __init__(
        self,
        recipe: ResolvedRecipe,
        placement: Placement,
        *,
        has_length: bool = False,
        kept: Mapping[str, Any] | None = None,
    ) -> None:
        self.kept = dict(kept or {})
        self._probes: dict[Source, Probe] = {}
        if self.kept:
            recipe = resolve(with_kept_values(recipe, self.kept))
        self._is_counted = has_length or recipe.epochs is not None or placement.world_size > 1
        self.placement = placement
        placement.refuse_duplicating_workers()
        sources = open_sources(recipe)
        self.tokenizer = load_tokenizer(recipe.tokenizer, recipe.folder)
        self.format = open_format(recipe, self.tokenizer)
        if placement.world_size > 1:
            self.format.train_on_several_ranks()
        self._suits_forks = recipe.format.name in BUILT_IN_FORMATS and all(
            _suits_forks(source, entry, recipe.source_options[name])
            for (name, source), entry in zip(sources.items(), recipe.sources, strict=True)
        )
        self.can_fork = may_fork() and self._suits_forks
        is_blank = self.format.is_blank_filler_safe if recipe.fillers is None else recipe.fillers == "blank"
        self._repeats_samples = not (is_blank and self.format.has_blank_filler)
        if recipe.fillers == "blank" and self._repeats_samples:
            raise RecipeError(f"fillers: format {recipe.format.name!r} has no blank filler, so use 'repeat'")
        self.use(recipe, sources)
        self.start = Position.start(len(sources))
        self.end = RunEnd(self._counter, placement, self.start)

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
        if self.recipe.mode == "train":
            self.begin_loop(self.start.first_epoch + (self.recipe.epochs or 0))
        return self.start

    def begin_loop(self, first_epoch: int) -> None:
        """Moves ``start`` to the loop that begins with this epoch, and drops all counts."""
        self.end.stop()
        self.start = Position.start(len(self.sources), first_epoch)
        self.end = RunEnd(self._counter, self.placement, self.start)

    def probe(self, source: Source) -> Probe:
        """Returns what a state keeps of a source's contents, which is read only once."""
        if source not in self._probes:
            self._probes[source] = Probe.of(source)
        return self._probes[source]

    def require_agreement(self) -> None:
        """Raises ``RecipeError`` unless the other processes have the same recipe, seed and data."""
        if len(self.placement.peers) > 1:
            require_agreement(self.key, self.recipe.mode, self.placement.peers)

    def begin_counting(self, position: Position) -> None:
        """Begins to count the batches in the background, if several ranks must end the run together."""
        is_shared = self.recipe.epochs is not None and self.placement.world_size > 1
        if is_shared and position.end is OpenEnd.AS_FROM_THE_START:
            self.end.begin(position.end)

    def is_at_end(self, position: Position) -> bool:
        """Returns whether a finished count shows that no batch follows the position."""
        return 0 < (self.end.promised(position, waits=False) or 0) <= position.step

    def steps(self, start: Position, fetchers: Workers | None = None) -> Iterator[PlannedStep]:
        """Returns an iterator of the steps from ``start`` on, including fillers.

        The iterator waits for the count of batches only once this rank has run out of samples.
        """
        self.begin_counting(start)
        return self._steps(start, fetchers)

    def steps_with_samples(self, start: Position, fetchers: Workers) -> Iterator[PlannedStep]:
        """Yields the steps up to the first that has no samples. The caller is left to ``end.check``."""
        for step in takewhile(lambda step: step.items, self.planner.steps(start, fetchers)):
            yield replace(step, needs_batch=self._is_counted)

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
            on_close=lambda: self.end.stop(),
        )

    def batch(self, step: FramedStep, pixels: Pixels, device: torch.device | None = None) -> Batch | None:
        """Returns the step's batch, which may be a filler, or None if the step gives no batch."""
        device = device or self.placement.device
        if step.shown:
            return collate_step(self.format, step, pixels, device)
        if not step.gives_batch:
            return None
        shape = self.planner.drawn_shape(step.planned.number)
        side = self.recipe.views.size
        if shape is None and "scene_qa" in self.recipe.contents.values():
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

    def use(self, recipe: ResolvedRecipe, sources: dict[str, Source]) -> None:
        """Builds everything that depends on the names and the order of the sources."""
        self.recipe, self.sources, rank = recipe, sources, self.placement.rank
        self.rows = {name: len(source) for name, source in sources.items()}
        self.planner = Planner(recipe, sources, self.format, rank, self.placement.world_size)
        self.laid_out_ahead = suitable_sources(recipe, sources) if self._suits_forks else {}
        """The sources whose rows can be laid out before they are drawn."""
        self.planner.take_rows_from(partial(LayoutAhead, self.laid_out_ahead, self.planner.items))
        step_to_repeat = self.planner.step_to_repeat if self._repeats_samples else None
        self.framer = Framer(recipe, self.format, rank, step_to_repeat)
        self.key = ResumeKey(recipe, sources, self.format)
        self._counter = BatchCounter(recipe, sources, self.format, self.placement, self.key, self.can_fork)

    def _steps(self, position: Position, fetchers: Workers | None) -> Iterator[PlannedStep]:
        last_batch = -1
        for step in self.planner.steps(position, fetchers):
            if step.items:
                self.end.check(step.number, position)
                # If batches are not counted, a step that loses all its samples needs no filler.
                needs_batch = self._is_counted
            else:
                needs_batch = step.number < (self.end.promised(position) or 0)
            yield replace(step, needs_batch=needs_batch)
            position, last_batch = step.after, step.number if step.items else last_batch
        end = self.end.promised(position)
        self.end.check(last_batch, position, waits=True)
        for number in range(position.step, end or 0):
            yield PlannedStep(number, None, (), (), replace(position, step=number + 1), needs_batch=True)


def _suits_forks(source: Source, entry: SourceEntry, options: SourceOptions) -> bool:
    """Returns False if a user's own kind would run in a fork, and so miss what the training process holds.

    A transform is called in the training process, on one thread. That would undo the many threads that read
    remote rows.
    """
    entries = entry, *(getattr(options, "scenes_from", None) or ())
    is_built_in = all(one.kind in BUILT_IN_KINDS for one in entries)
    return is_built_in and (source.can_be_cached or not entry.has_urls)
