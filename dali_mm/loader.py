"""The iterator that training reads."""

import os
import time
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, Literal, NoReturn

import torch
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from typing_extensions import Self

from dali_mm.core.batch import Batch
from dali_mm.core.position import Position
from dali_mm.errors import Error, RecipeError
from dali_mm.plan.state import States
from dali_mm.recipe.evaluation import EvaluationRecipe
from dali_mm.recipe.options import unknown
from dali_mm.recipe.recipe import Recipe
from dali_mm.render.private_api import release_pipelines
from dali_mm.runtime.batch_maker import BatchMaker
from dali_mm.runtime.checkpointable import Checkpointable
from dali_mm.runtime.placement import Placement, require_whole
from dali_mm.runtime.schedule import Schedule
from dali_mm.runtime.stats import Stats
from dali_mm.sources import for_evaluation

_MODES = ("train", "eval")


class Loader(DALIGenericIterator):
    """Packed training batches from a recipe.

    One ``for`` covers all epochs. After ``break`` the next continues; after the end it starts again.
    In a process group, all ranks must build the loader of a finite recipe together: they agree its length.

    Args:
        recipe: A YAML file, a dict or a ``Recipe``.
        mode: ``"eval"`` gives each held-out row once, without augmentation, and starts again at every
            ``iter()``. If no source has a ``holdout``, it gives all rows.
        steps_per_epoch: Gives an endless run a length. A pass ends when the number of batches so far is a
            multiple of it, and the next pass continues from there.
        device: Where tensors are delivered. ``"auto"`` takes torchrun's GPU if there is one, else the CPU.
        render: ``"dali"`` for DALI's operators or ``"host"`` for CPU kernels; ``"auto"`` follows the device.
        rank: The data-parallel rank. By default the process group's, or torchrun's.
        world_size: The number of data-parallel ranks, likewise.
        num_threads: Threads for each of reading, decoding and rendering. By default this rank's cores.
        prefetch: Batches made ahead of training.
    """

    def __init__(
        self,
        recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe,
        *,
        mode: Literal["train", "eval"] = "train",
        steps_per_epoch: int | None = None,
        device: str | torch.device = "auto",
        render: str = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        prefetch: int = 2,
    ) -> None:
        if mode not in _MODES:
            raise RecipeError(f"mode: {unknown('mode', mode, _MODES)}")
        self.recipe = for_evaluation(Recipe.load(recipe)) if mode == "eval" else Recipe.load(recipe)
        self.mode = "eval" if isinstance(self.recipe, EvaluationRecipe) else "train"
        if steps_per_epoch is not None:
            require_whole("steps_per_epoch", steps_per_epoch, 1)
            if self.recipe.epochs is not None:
                reason = "mode='eval'" if self.mode == "eval" else "the recipe's `epochs`"
                raise RecipeError(
                    f"steps_per_epoch: it is for endless runs, but {reason} makes this one finite"
                )
        self.steps_per_epoch = steps_per_epoch
        require_whole("prefetch", prefetch, 1)
        placement = Placement.resolve(device, render, rank, world_size, num_threads)
        self.device, self.render = placement.device, placement.render
        self.rank, self.world_size = placement.rank, placement.world_size
        self._schedule = schedule = Schedule(self.recipe, placement, has_length=bool(steps_per_epoch))
        self.tokenizer = schedule.tokenizer
        self._position = schedule.start
        self._has_ended = False  # Whether next() has raised StopIteration.
        self._has_advanced = (
            False  # Whether a batch was handed out since the start or since a state was loaded.
        )
        self._restarts_at_end = False  # Whether reset() was called after the latest batch.
        self._stats = Stats(schedule)
        maker = BatchMaker(schedule.format, placement, schedule.batch, spare_batches=prefetch + 2)
        self._engine = schedule.engine(maker, prefetch)
        self._close = weakref.finalize(self, self._engine.close)
        # The base class schedules its pipelines in every step; here the engine does, when they have work.
        super().__init__(maker.renderer.pipeline, output_map=[], prepare_first_batch=False)
        self.batch_size = None  # A batch holds as many samples as fit.

    def __iter__(self) -> Iterator[Batch]:
        if self.mode == "eval":
            self._move_to(self._schedule.start)
            return iter(self.__next__, None)  # Calling iter() on this iterator does not start again.
        if self.steps_per_epoch:
            remaining = self.steps_per_epoch - self._position.step % self.steps_per_epoch
            return islice(iter(self.__next__, None), remaining)
        if self._has_advanced or self._has_ended:
            self.reset()
        return self

    def __next__(self) -> Batch:
        if not self._close.alive:
            raise Error("this Loader is closed")
        try:
            batch = self._next_batch()
        except StopIteration:
            # Only now is it known that the latest batch was the last: one rank does not count its batches.
            if not self._restarts_at_end:
                raise
            self._move_to(self._schedule.start)
            batch = self._next_batch()
        self._has_advanced, self._restarts_at_end = True, False
        return batch

    def _next_batch(self) -> Batch:
        started = time.perf_counter()
        try:
            while True:
                step, batch = self._engine.next(partial(self._schedule.steps, self._position))
                self._position = step.planned.after
                self._stats.record(step)
                if batch is not None:
                    return batch
        except StopIteration:
            self._has_ended = True
            raise
        except BaseException:
            self._engine.stop()  # A further call tries the same step again, also after Ctrl-C.
            raise
        finally:
            self._stats.wait_seconds += time.perf_counter() - started

    def __len__(self) -> int:
        """``steps_per_epoch``, or the batches of a finite run over all epochs. All ranks have as many."""
        if self.steps_per_epoch:
            return self.steps_per_epoch
        if self.recipe.epochs is None:
            raise TypeError("an endless Loader has no length; set `epochs` in the recipe, or steps_per_epoch")
        return self._schedule.end(self._position)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Loader cannot be pickled or copied; save state_dict() and build another")

    def close(self) -> None:
        """Stops the threads and frees the pipelines. Batches that were handed out stay valid."""
        self._close()
        release_pipelines(self)

    def reset(self) -> None:
        """After the last batch, goes back to the start. Before it does nothing, like every DALI iterator."""
        if self._has_ended:
            self._move_to(self._schedule.start)
        else:
            self._restarts_at_end = True

    def checkpoints(self) -> NoReturn:
        raise Error("DALI's pipeline checkpoints do not hold a Loader's position; use state_dict()")

    def state_dict(self) -> dict[str, Any]:
        """Plain data that describes the batches handed out so far."""
        return self._schedule.save(self._position)

    def load_state_dict(self, state: States) -> None:
        """Goes on where a state was saved.

        Takes this rank's state, or the list of all ranks' states. The list may be of another world size; all
        ranks must then load it together.
        """
        self._move_to(self._schedule.load(state))

    def checkpointable(self, group: torch.distributed.ProcessGroup | None = None) -> Checkpointable:
        """For ``torch.distributed.checkpoint``. ``group`` is the processes with a loader, or all."""
        return Checkpointable(self, group)

    def stats(self) -> dict[str, Any]:
        """Counts for the batches that this object has handed out."""
        return self._stats.summary()

    def _move_to(self, position: Position) -> None:
        self._engine.stop()
        self._position = position
        self._has_ended = self._has_advanced = self._restarts_at_end = False
