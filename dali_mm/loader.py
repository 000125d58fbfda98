"""The iterator that training reads."""

import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_mm.core.batch import Batch
from dali_mm.core.recipe import Recipe
from dali_mm.core.step import Position
from dali_mm.errors import Error
from dali_mm.packer.formats import open_format
from dali_mm.plan.state import Run
from dali_mm.runtime.engine import Engine
from dali_mm.runtime.ledger import Ledger
from dali_mm.runtime.placement import Placement, require_whole
from dali_mm.sources import open_sources
from dali_mm.text.tokenizer import load_tokenizer, tokenizer_fingerprint


class Loader(DALIGenericIterator):
    """Packed training batches from a recipe.

    One ``for`` covers all epochs. After ``break`` the next one continues; after the end it starts again.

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
        sources = open_sources(self.recipe)
        self.tokenizer = load_tokenizer(self.recipe.tokenizer, self.recipe.folder)
        format_ = open_format(self.recipe, self.tokenizer)

        self._run = Run.of(
            self.recipe, sources, tokenizer_fingerprint(self.tokenizer), self.rank, self.world_size
        )
        self._position = self._start = Position.start(len(sources))
        self._has_ended = False
        self._length: int | None = None
        self._ledger = Ledger(self.recipe, {name: len(source) for name, source in sources.items()})
        self._engine = Engine(self.recipe, sources, format_, placement, prefetch)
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
        """This rank's batches over all epochs, found by planning them once without reading pixels.

        A step whose samples all turn out to be damaged is counted here, and gives no batch.
        """
        if self.recipe.epochs is None:
            raise TypeError("an endless Loader has no length; set `epochs` in the recipe")
        if self._length is None:
            self._length = sum(bool(step.items) for step in self._engine.new_planner().steps(self._start))
        return self._length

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
            self._move_to(self._start)

    def checkpoints(self) -> NoReturn:
        raise Error("DALI's pipeline checkpoints do not hold a Loader's position; use state_dict()")

    def state_dict(self) -> dict[str, Any]:
        """Plain data that describes the batches handed out so far."""
        return self._run.save(self._position)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Goes on where a state was saved. Takes this rank's state, or the list of all ranks' states."""
        self._move_to(self._run.load(state))

    def stats(self) -> dict[str, Any]:
        """Counts for the batches that this object has handed out."""
        return self._ledger.summary()

    def _move_to(self, position: Position) -> None:
        self._engine.stop()
        self._position, self._has_ended = position, False
