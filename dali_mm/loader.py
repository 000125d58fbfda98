"""``Loader``, the iterator that a training loop reads its batches from."""

import os
import time
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Literal, NoReturn

import torch
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from typing_extensions import Self

from dali_mm.core.batch import Batch
from dali_mm.core.position import Position
from dali_mm.errors import Error, RecipeError
from dali_mm.formats.transformers.options import for_generation
from dali_mm.formats.transformers.packing_check import packed_if_proven
from dali_mm.plan.checkpoint.resume import saved_states
from dali_mm.plan.checkpoint.state import States, unset_kept_values
from dali_mm.plan.tally import Tally
from dali_mm.recipe.options import unknown
from dali_mm.recipe.recipe import Recipe
from dali_mm.render.private_api import release_pipelines
from dali_mm.runtime.batch_maker import BatchMaker
from dali_mm.runtime.checkpointable import Checkpointable
from dali_mm.runtime.placement import Placement, resolve_device
from dali_mm.runtime.ranks import require_int
from dali_mm.runtime.resumed_holdouts import kept_by_training, note_training
from dali_mm.runtime.resuming import resume, save
from dali_mm.runtime.schedule import Schedule
from dali_mm.runtime.stats import Stats
from dali_mm.runtime.supply import Supply
from dali_mm.sources.open import resolve

_MODES = ("train", "eval", "generate")


class Loader(DALIGenericIterator):
    """Iterates over the packed batches that a recipe describes.

    One ``for`` loop covers all epochs. After a ``break``, the next loop continues with the next batch. After
    the last batch, the next loop gives new epochs. All ranks of a finite run give the same number of
    batches. They count them in the background, and ``len()`` waits for that.

    Args:
        recipe: The path of a recipe file, a dict or a ``Recipe``.
        mode: With ``"eval"``, the loader gives each held-out row once, without augmentation, and starts
            again at every ``iter()``. If no source has a ``holdout``, it gives all rows. With ``"generate"``,
            it gives the same rows as left-padded prompts for ``model.generate``, with their reference answers
            in ``batch.references``.
        model: A model of transformers, on its device. Four tiny batches are run through it. If it keeps their
            samples apart, the loader packs for it, and otherwise the batches are padded.
        steps_per_epoch: Gives an endless run a length. A loop ends when the number of batches so far is a
            multiple of this number, and the next loop continues from there.
        device: The device on which tensors are delivered. ``"auto"`` takes the trainer's GPU if there is
            one, and otherwise the CPU.
        render: ``"dali"`` processes pixels with DALI's operators, and ``"host"`` with CPU kernels. ``"auto"``
            chooses between them by the device, and goes on with the kernels if the operators fail.
        rank: The data-parallel rank. The default comes from the process group, or else from torchrun.
        world_size: The number of data-parallel ranks. The default comes from the process group, or else from
            torchrun.
        group: The trainer's ``DeviceMesh``, or its data-parallel process group, instead of ``rank`` and
            ``world_size``. The processes that share one copy of the model then get the same batches.
        num_threads: The number of threads for each of reading, decoding and rendering. The default follows
            this rank's share of the CPU cores.
        prefetch: The number of batches that are made ahead of training.
    """

    def __init__(
        self,
        recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe,
        *,
        mode: Literal["train", "eval", "generate"] = "train",
        model: torch.nn.Module | None = None,
        steps_per_epoch: int | None = None,
        device: str | torch.device = "auto",
        render: str = "auto",
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        num_threads: int | None = None,
        prefetch: int = 2,
    ) -> None:
        if mode not in _MODES:
            raise RecipeError(f"mode: {unknown('mode', mode, _MODES)}")
        self.recipe = resolve(Recipe.load(recipe))
        if mode == "generate":
            self.recipe = for_generation(self.recipe)
        if mode != "train":
            self.recipe = self.recipe.for_evaluation()
        if model is not None:
            self.recipe = packed_if_proven(self.recipe, model)
        self.mode = self.recipe.mode if mode == "train" else mode
        if steps_per_epoch is not None:
            require_int("steps_per_epoch", steps_per_epoch, 1)
            if self.recipe.epochs is not None:
                reason = "the recipe's `epochs`" if self.mode == "train" else f"mode={self.mode!r}"
                raise RecipeError(
                    f"steps_per_epoch: it is for endless runs, but {reason} makes this one finite"
                )
        self.steps_per_epoch = steps_per_epoch
        require_int("prefetch", prefetch, 1)
        self._written_recipe, self._prefetch = self.recipe, prefetch
        self._chooses_card = str(device) in ("auto", "cuda")
        self._chooses_rank = rank is None and world_size is None and group is None
        schedule = self._open(
            Placement.resolve(device, render, rank, world_size, num_threads, group), self._kept_by_training()
        )
        schedule.require_agreement()
        self._use(schedule)
        schedule.begin_counting(schedule.start)
        # The base class would run its pipelines in every step. Here the engine runs them when they have work.
        super().__init__(self._batch_maker.renderer.pipeline, output_map=[], prepare_first_batch=False)
        self.batch_size = None  # A batch holds as many samples as fit.

    @property
    def render(self) -> str:
        """The renderer that makes the pixels, which is ``"dali"`` or ``"host"``."""
        return self._batch_maker.renderer.name

    def _open(self, placement: Placement, kept: Mapping[str, Any]) -> Schedule:
        return Schedule(self._written_recipe, placement, has_length=bool(self.steps_per_epoch), kept=kept)

    def _use(self, schedule: Schedule) -> None:
        """Starts at the beginning of a schedule."""
        self._schedule, self.recipe, self.tokenizer = schedule, schedule.recipe, schedule.tokenizer
        self.rank, self.world_size = schedule.placement.rank, schedule.placement.world_size
        self._position = schedule.start
        self._ahead: deque[tuple[Tally, Batch | None]] = deque()  # Made, but not returned yet.
        self._has_ended = False  # Whether next() has raised StopIteration.
        # Whether a batch was returned since the start or since a state was loaded.
        self._has_advanced = False
        self._restarts_at_end = False  # Whether reset() was called after the latest batch.
        self._is_checked = False
        if self.mode == "train":
            note_training(schedule)
        self._stats = Stats(schedule)
        self._open_engine()

    def _open_engine(self) -> None:
        schedule = self._schedule
        self.device = schedule.placement.device
        self._batch_maker = BatchMaker(
            schedule.format, schedule.placement, schedule.batch, self._prefetch + 2
        )
        self._stats.times = self._batch_maker.times
        self._supply = Supply(schedule, self._batch_maker, self._prefetch)
        self._close = weakref.finalize(self, self._supply.close)

    def _follow_device(self, device: torch.device) -> None:
        """Delivers later batches on the trainer's card, unless the loader was given a device of its own."""
        chooses_card, self._chooses_card = self._chooses_card, False
        if chooses_card and device.type == self.device.type == "cuda" and device != self.device:
            self._close()
            self._ahead.clear()
            self._schedule.placement = replace(self._schedule.placement, device=device)
            self._open_engine()

    def _follow_ranks(self, rank: int, world_size: int) -> bool:
        """Takes the trainer's data-parallel rank if it can, and returns whether the loader has that rank."""
        if (
            (self.rank, self.world_size) != (rank, world_size)
            and self._chooses_rank
            and not self._position.step
        ):
            schedule = self._open(
                replace(self._schedule.placement, rank=rank, world_size=world_size), self._schedule.kept
            )
            self._close()
            self._use(schedule)
        return (self.rank, self.world_size) == (rank, world_size)

    def _kept_by_training(self) -> dict[str, Any]:
        return {} if self.mode == "train" else kept_by_training(self._written_recipe)

    def _follow_training(self) -> None:
        """Holds out the same rows as the training loader, which may have resumed since this one was built."""
        if (kept := self._kept_by_training()) and kept != self._schedule.kept and self._close.alive:
            schedule = self._open(self._schedule.placement, kept)
            self._close()
            self._use(schedule)

    def _peek(self, count: int) -> list[Batch]:
        """Returns the next batches, or as many as are left, and does not move past them."""
        with suppress(StopIteration):
            while sum(batch is not None for _, batch in self._ahead) < count:
                self._ahead.append(self._next_step())
        return [batch for _, batch in self._ahead if batch is not None][:count]

    def __iter__(self) -> Iterator[Batch]:
        """Returns an iterator over the remaining batches.

        In evaluation, it always starts at the first batch.
        """
        if self.mode != "train":
            self._follow_training()
            self._move_to(self._schedule.start)
            return iter(self.__next__, None)  # Calling iter() on this iterator does not start again.
        if self.steps_per_epoch:
            remaining = self.steps_per_epoch - self._position.step % self.steps_per_epoch
            return islice(iter(self.__next__, None), remaining)
        if self._has_advanced or self._has_ended:
            self.reset()
        return self

    def __next__(self) -> Batch:
        """Returns the next batch. After an error, the next call tries the same step again."""
        if not self._close.alive:
            raise Error("this Loader is closed")
        try:
            batch = self._next_batch()
        except StopIteration:
            # A single rank does not count its batches in advance, so only now is it known that the latest
            # batch was the last.
            if not self._restarts_at_end:
                raise
            self._supply.stop()
            self._move_to(self._schedule.next_loop())
            batch = self._next_batch()
        self._has_advanced, self._restarts_at_end = True, False
        return batch

    def _next_batch(self) -> Batch:
        while True:
            try:
                tally, batch = self._ahead.popleft() if self._ahead else self._next_step()
            except StopIteration:
                self._has_ended = True
                raise
            self._position = tally.after
            self._stats.record(tally)
            if batch is not None:
                return batch

    def _next_step(self) -> tuple[Tally, Batch | None]:
        if self._chooses_card and self.device.type == "cuda":  # The trainer may have chosen since.
            self._follow_device(resolve_device("cuda"))
        if not self._is_checked:
            self._schedule.require_safe_recipe()
            self._is_checked = True
        started = time.perf_counter()
        try:
            return self._supply.next(self._ahead[-1][0].after if self._ahead else self._position)
        except StopIteration:
            raise
        except BaseException:
            self._supply.stop()  # The next call tries the same step again, even after Ctrl-C.
            self._ahead.clear()
            raise
        finally:
            self._stats.wait_seconds += time.perf_counter() - started

    def __len__(self) -> int:
        """Returns ``steps_per_epoch``, or the number of batches in all epochs of a finite run.

        The length is the same on all ranks. An endless run without ``steps_per_epoch`` raises ``TypeError``.
        """
        if self.steps_per_epoch:
            return self.steps_per_epoch
        if self.recipe.epochs is None:
            raise TypeError("an endless Loader has no length; set `epochs` in the recipe, or steps_per_epoch")
        if self.mode != "train":
            self._follow_training()
        return self._schedule.end.total(self._position)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Loader cannot be pickled or copied; save state_dict() and build another")

    def close(self) -> None:
        """Stops the threads and frees the pipelines. Batches that were already returned stay valid."""
        self._close()
        self._ahead.clear()
        release_pipelines(self)

    def reset(self) -> None:
        """Begins new epochs if the last batch has been returned.

        Before the last batch it has no effect, as with every DALI iterator.
        """
        if self._has_ended or self._schedule.is_at_end(self._position):
            self._supply.stop()
            self._move_to(self._schedule.next_loop())
        else:
            self._restarts_at_end = True

    def checkpoints(self) -> NoReturn:
        """Always raises, because DALI's checkpoints lack the loader's position. Use ``state_dict``."""
        raise Error("DALI's pipeline checkpoints do not hold a Loader's position; use state_dict()")

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's position after the batches returned so far, as plain data."""
        return save(self._schedule, self._position)

    def load_state_dict(self, state: States, strict: bool = True) -> list[str]:
        """Resumes from a saved state, and returns a sentence for each change since it was saved.

        If the world size, the recipe or the data has changed, all ranks must load their states together.

        Args:
            state: This rank's state, or the list of all ranks' states. The list may come from a run with
                another world size.
            strict: Whether a state of another recipe or other data is refused. If false, each source keeps
                its position across any change but that of ``seed`` or ``shuffle``.
        """
        self._supply.stop()
        self._ahead.clear()
        schedule, kept = self._schedule, unset_kept_values(self._written_recipe, saved_states(state)[0])
        if kept != schedule.kept:
            schedule = self._open(schedule.placement, kept)
        position, changes = resume(schedule, state, strict)
        if schedule is not self._schedule:
            self._close()
            self._use(schedule)
        self._supply.replan()
        self._move_to(position)
        return changes

    def checkpointable(
        self, group: torch.distributed.ProcessGroup | None = None, strict: bool = True
    ) -> Checkpointable:
        """Returns an object through which ``torch.distributed.checkpoint`` saves and loads the position.

        ``group`` is the group of processes that have a loader. By default it is the loader's own, or else all
        processes. ``strict`` is passed to ``load_state_dict``.
        """
        return Checkpointable(self, partial(self._schedule.placement.gathered, group=group), strict)

    def stats(self) -> dict[str, Any]:
        """Returns statistics of the batches that this object has returned, such as counts of skipped rows."""
        return self._stats.summary()

    def _move_to(self, position: Position) -> None:
        self._supply.stop()
        self._ahead.clear()
        self._position = position
        self._has_ended = self._has_advanced = self._restarts_at_end = False
