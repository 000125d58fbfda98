"""The iterator that training reads."""

import os
import time
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from typing_extensions import Self

from dali_mm.core.batch import Batch
from dali_mm.core.recipe import Recipe
from dali_mm.core.step import Position
from dali_mm.errors import Error
from dali_mm.plan.state import States
from dali_mm.runtime.checkpointable import Checkpointable
from dali_mm.runtime.engine import Engine
from dali_mm.runtime.ledger import Ledger
from dali_mm.runtime.placement import Placement, require_whole
from dali_mm.runtime.schedule import Schedule


class Loader(DALIGenericIterator):
    """Packed training batches from a recipe.

    One ``for`` covers all epochs. After ``break`` the next one continues; after the end it starts again.
    In a process group, all ranks must build the loader of a finite recipe together: they agree its length.

    Args:
        recipe: A YAML file, a dict or a ``Recipe``.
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
        device: str | torch.device = "auto",
        render: str = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        prefetch: int = 2,
    ) -> None:
        self.recipe = Recipe.load(recipe)
        require_whole("prefetch", prefetch, 1)
        placement = Placement.resolve(device, render, rank, world_size, num_threads)
        self.device, self.render = placement.device, placement.render
        self.rank, self.world_size = placement.rank, placement.world_size
        self._schedule = schedule = Schedule(self.recipe, placement)
        self.tokenizer = schedule.tokenizer
        self._position, self._has_ended = schedule.start, False
        self._ledger = Ledger(schedule)
        self._engine = Engine(schedule, prefetch)
        self._close = weakref.finalize(self, self._engine.close)
        # The base class schedules its pipelines in every step; here the engine does, when they have work.
        super().__init__(self._engine.renderer.pipeline, output_map=[], prepare_first_batch=False)
        self.batch_size = None  # A batch holds as many samples as fit.

    def __iter__(self) -> Self:
        if self._has_ended:
            self.reset()
        return self

    def __next__(self) -> Batch:
        if not self._close.alive:
            raise Error("this Loader is closed")
        started = time.perf_counter()
        try:
            while True:
                step, batch = self._engine.next(self._position)
                self._position = step.after
                self._ledger.record(step)
                if batch is not None:
                    return batch
        except StopIteration:
            self._has_ended = True
            raise
        except BaseException:
            self._engine.stop()  # A further call tries the same step again, also after Ctrl-C.
            raise
        finally:
            self._ledger.wait_seconds += time.perf_counter() - started

    def __len__(self) -> int:
        """The batches of a finite run over all epochs, which are as many on every rank."""
        if self.recipe.epochs is None:
            raise TypeError("an endless Loader has no length; set `epochs` in the recipe")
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
        self._pipes: list[Any] = []

    def reset(self) -> None:
        """After the end, goes back to the start. Before it does nothing, like every DALI iterator."""
        if self._has_ended:
            self._move_to(self._schedule.start)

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
        return self._ledger.summary()

    def _move_to(self, position: Position) -> None:
        self._engine.stop()
        self._position, self._has_ended = position, False
