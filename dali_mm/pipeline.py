"""Builds a plain DALI pipeline from a recipe, for use with your own iterator or operators."""

import copy
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.pixels import pixel_type
from dali_mm.core.position import Position
from dali_mm.errors import Error
from dali_mm.plan.checkpoint.resume import saved_states
from dali_mm.plan.checkpoint.state import States, unset_kept_values
from dali_mm.recipe.recipe import Recipe
from dali_mm.render.dali.operators import Hook, unchanged
from dali_mm.render.dali.patches import PatchGraph
from dali_mm.render.dali.plain import SelfFedPipeline
from dali_mm.render.dali.views import ColourGraph, ViewGraph
from dali_mm.render.private_api import allow_failed_construction
from dali_mm.runtime.feed import STEPS_KEPT, Feed
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.resuming import resume, save
from dali_mm.runtime.schedule import Schedule
from dali_mm.runtime.stats import Stats
from dali_mm.sources.open import lent_scenes, resolve
from dali_mm.util.seeds import digest


def build_pipeline(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe,
    *,
    hook: Hook | None = None,
    state: States | None = None,
    device: str | torch.device = "auto",
    rank: int | None = None,
    world_size: int | None = None,
    num_threads: int | None = None,
    group: Any = None,
) -> "RecipePipeline":
    """Returns a ``nvidia.dali.Pipeline`` for ``DALIGenericIterator(pipeline, pipeline.output_map)``.

    Args:
        recipe: The path of a recipe file, a dict or a ``Recipe``. A recipe with pictures must set
            ``images.size``.
        hook: A function that adds DALI operators. It gets the resized images (uint8, HWC) and the word
            ``"views"`` or ``"pictures"``, and returns images of the same size and type. Colour jitter and
            normalisation are applied afterwards.
        state: The state to resume from, as returned by ``state_dict()`` of such a pipeline or of a
            ``Loader``.
        device: The device on which tensors are delivered, as for ``Loader``.
        rank: The data-parallel rank, as for ``Loader``.
        world_size: The number of data-parallel ranks, as for ``Loader``.
        num_threads: The number of threads, as for ``Loader``.
        group: The trainer's ``DeviceMesh`` or data-parallel process group, as for ``Loader``.
    """
    loaded = resolve(Recipe.load(recipe))
    kept = None if state is None else unset_kept_values(loaded, saved_states(state)[0])
    schedule = Schedule(
        loaded, Placement.resolve(device, "dali", rank, world_size, num_threads, group), kept=kept
    )
    schedule.require_safe_recipe()
    schedule.require_agreement()
    return RecipePipeline(
        schedule, schedule.start if state is None else resume(schedule, state)[0], hook or unchanged
    )


class RecipePipeline(SelfFedPipeline):
    """The DALI pipeline that ``build_pipeline`` returns. It feeds itself with the recipe's data."""

    def __init__(self, schedule: Schedule, start: Position, hook: Hook) -> None:
        allow_failed_construction(self)
        recipe, placement = schedule.recipe, schedule.placement
        device = "gpu" if placement.device.type == "cuda" else "cpu"
        has_scenes = not {"scenes", "scene_qa"}.isdisjoint(recipe.contents.values())
        has_views = "views" in schedule.format.uses and (has_scenes or lent_scenes(recipe)[0] is not None)
        patches = schedule.format.plain_pipeline_patches()
        self._stats = Stats(schedule)
        self._schedule, self._position = schedule, start
        self._steps = Feed(schedule, start, self._stats.times)
        view_colour, turns, picture_colour = recipe.augmentations
        colour = ColourGraph(device, view_colour, turns, hook, recipe.outputs, decodes=True)
        super().__init__(
            ViewGraph(colour, schedule.format.view_rasters) if has_views else None,
            PatchGraph(device, patches, hook, recipe.outputs, decodes=True, colour=picture_colour)
            if patches
            else None,
            self._steps.take,
            num_threads=placement.threads,
            device_id=placement.device.index,
            seed=digest(recipe.seed, placement.rank, start.step) % 2**31,
        )
        weakref.finalize(self, self._steps.engine.close)

    def pack(self, outputs: Mapping[str, torch.Tensor] | Sequence[Mapping[str, torch.Tensor]]) -> Batch:
        """Returns the batch that a ``Loader`` would give for one value of DALI's iterator.

        If a ``Loader`` would raise an error at this step, this method raises the same error.
        """
        tensors = outputs if isinstance(outputs, Mapping) else outputs[0]
        steps = self._steps.fed.get(int(tensors["step"][0]))
        if steps is None:
            raise Error(
                f"outputs can be packed for {STEPS_KEPT} steps, but these are older; call pack() sooner"
            )
        if isinstance(steps, BaseException):
            # Raising the stored error itself would give it a traceback that keeps this pipeline alive.
            raise copy.copy(steps) from steps
        for _, tally in steps:
            self._stats.record(tally)
        step, _ = steps[-1]
        self._position = step.planned.after
        batch = self._schedule.batch(
            step, self._pixels(tensors, step.renders, pixel_type(self._schedule.recipe.outputs))
        )
        assert batch is not None
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the outputs that were last passed to ``pack``."""
        return save(self._schedule, self._position)

    def stats(self) -> dict[str, Any]:
        """Returns the statistics of ``Loader.stats`` for the outputs that were passed to ``pack``."""
        return self._stats.summary() | {"wait_seconds": self._steps.wait_seconds}
