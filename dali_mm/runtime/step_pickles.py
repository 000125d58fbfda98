"""Pickles a step for a preview, which few batches get, without the samples that can be laid out again."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from dali_mm.core.sample import SampleId, Source
from dali_mm.core.step import FramedStep, Item
from dali_mm.errors import DataError
from dali_mm.plan.items import ItemBuilder
from dali_mm.runtime.pickling import pickled


@dataclass(frozen=True, slots=True)
class StepPickles:
    """``sources`` are those whose rows are quick to read again. Pickling would add a third to their cost."""

    sources: Mapping[str, Source]
    items: ItemBuilder

    def dumps(self, step: FramedStep) -> memoryview:
        """Returns the step's pickle. A sample with views, or with spares for bad frames, stays whole."""
        items = [
            (*item.id, item.draw_index, item.part, item.sequence, item.tokens)
            if item.id.source in self.sources and item.sample.geometry is None and not step.lost
            else item
            for item in step.items
        ]
        return pickled((replace(step, planned=replace(step.planned, items=()), items=()), items))

    def loads(self, data: memoryview) -> FramedStep:
        """Returns the step, without its planned samples. Raises ``DataError`` if a row has changed."""
        step, items = pickle.loads(data)  # Only our own fork has written these bytes.
        items = [item if isinstance(item, Item) else self._laid_out_again(*item) for item in items]
        return replace(step, items=tuple(items))  # type: ignore[no-any-return]

    def _laid_out_again(self, *values: Any) -> Item:
        *fields, draw_index, part, sequence, tokens = values
        id_ = SampleId(*fields)
        for sample in self.items.build_all(self.sources[id_.source].sample(id_.row), id_, draw_index)[0]:
            if (sample.item.part, sample.tokens) == (part, tokens):
                return sample.item._replace(sequence=sequence)
        raise DataError(f"source {id_.source!r}: row {id_.row} has changed since the batch was made")
