"""Makes one batch of the rows that a caller gives, for ``InferenceProcessor`` and ``Collator``."""

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from dali_mm.core.batch import Batch
from dali_mm.core.format import Format
from dali_mm.core.pixels import Pixels
from dali_mm.core.position import Position
from dali_mm.core.sample import Sample, SampleId
from dali_mm.core.step import FramedStep, Item, PlannedStep
from dali_mm.errors import DataError
from dali_mm.plan.items import ItemBuilder
from dali_mm.plan.views.step import Framer
from dali_mm.runtime.batch_maker import BatchMaker, collate_step
from dali_mm.runtime.engine import Engine
from dali_mm.runtime.notices import Notices
from dali_mm.runtime.placement import Placement


class GivenRows:
    """Gives each sample a sequence of its own. Only one thread at a time may call it.

    Args:
        format_: The format, which also gives the recipe.
        read: A function that returns the sample of a row, given the row and its number.
        placement: The device, the renderer and the number of threads.
        noun: What an error calls a row.
        source: The name of the source whose settings apply, if the recipe has one of that name.
    """

    def __init__(
        self,
        format_: Format,
        read: Callable[[Any, int], Sample],
        placement: Placement,
        noun: str,
        source: str,
    ) -> None:
        # A call may have more rows than a loader's batch, and their pixels may then need copying.
        format_.computes_with_pixels = True
        self._format, self._read, self._placement = format_, read, placement
        self._noun, self._source = noun, source
        self._items = ItemBuilder(format_.recipe, format_)
        self._notices = Notices(logs=True)
        self._notices.add(None, None, format_.notices)
        self._open()

    def batch(self, rows: Sequence[Any], seed: int = 0) -> Batch:
        """Returns the batch, or raises ``DataError`` for a row that cannot be used."""
        if os.getpid() != self._process:
            self._open()  # A forked child does not have its parent's threads.
        laid_out = [item for number, row in enumerate(rows) for item in self._items_of(row, number, seed)]
        items = tuple(item._replace(sequence=number) for number, item in enumerate(laid_out))
        step, batch = self._engine.run(PlannedStep(0, None, items, (), Position.start(0)))
        if batch is None:
            lost = step.lost[0]
            raise DataError(f"{self._noun} {lost.row}: {lost.message}", lost.reason)
        batch.samples = tuple(id_._replace(epoch=0) for id_ in batch.samples)
        return batch

    def close(self) -> None:
        """Stops the threads and frees the pipelines."""
        self._close()

    def _open(self) -> None:
        format_, placement = self._format, self._placement
        if worker := get_worker_info():
            placement = replace(placement, threads=max(1, placement.threads // worker.num_workers))

        def batch_of(step: FramedStep, pixels: Pixels) -> Batch | None:
            return None if step.lost else collate_step(format_, step, pixels, placement.device)

        self._engine = Engine(
            format_.recipe,
            Framer(format_.recipe, format_, rank=0),
            {},
            BatchMaker(format_, placement, batch_of, 1),
            threads=placement.threads,
            prefetch=1,
            world_size=1,
            on_close=lambda: None,
        )
        self._process = os.getpid()
        self._close = weakref.finalize(self, self._engine.close)

    def _items_of(self, row: Any, number: int, seed: int) -> list[Item]:
        try:
            samples, errors = self._items.build_all(
                self._read(row, number), SampleId(self._source, seed, number), number
            )
            if errors:
                raise errors[0]
        except DataError as error:
            raise DataError(f"{self._noun} {number}: {error}", error.reason) from error.__cause__
        self._notices.add(self._source, number, samples[-1].item.notices)
        return [sample.item for sample in samples]
