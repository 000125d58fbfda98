"""G2VLM's batch object, and a ``DataLoader`` whose workers are threads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from typing_extensions import Self

from dali_mm.compat.g2vlm.dataset import PackedDataset
from dali_mm.core.batch import Batch
from dali_mm.errors import RecipeError


class SimpleCustomBatch:
    """G2VLM's batch object, with an attribute for each key of a pack. Its methods change it in place."""

    def __init__(self, batch: Sequence[Mapping[str, Any]]) -> None:
        if len(batch) != 1:
            raise RecipeError(f"batch_size: a pack is a whole batch, so it must be 1, not {len(batch)}")
        vars(self).update(batch[0])
        self._keys = list(batch[0])
        self.use_flex = "nested_attention_masks" not in self._keys
        self.is_filler = getattr(batch[0], "is_filler", False) or not batch[0]["batch_data_indexes"]

    def pin_memory(self) -> Self:
        """Pins the tensors that are on the CPU, and returns this batch."""
        vars(self).update(Batch(self.to_dict()).pin_memory())
        return self

    def cuda(self, device: torch.device | int | str | None = None, non_blocking: bool = False) -> Self:
        """Moves the tensors to a GPU, and returns this batch."""
        vars(self).update(
            Batch(self.to_dict()).to("cuda" if device is None else device, non_blocking=non_blocking)
        )
        return self

    def to_dict(self) -> dict[str, Any]:
        """Returns the entries of the pack as a dict."""
        return {key: getattr(self, key) for key in self._keys}


def collate_wrapper() -> Callable[[Sequence[Mapping[str, Any]]], SimpleCustomBatch]:
    """Returns the ``collate_fn`` that turns a list of one pack into a ``SimpleCustomBatch``."""
    return SimpleCustomBatch


class DataLoader(torch.utils.data.DataLoader[Any]):
    """A ``DataLoader`` that reads a ``PackedDataset`` with threads instead of worker processes.

    It takes the arguments of torch's class. ``num_workers`` is the number of threads, and 0 means all cores.
    With any other dataset, it behaves exactly like torch's class.
    """

    def __iter__(self) -> Any:
        return self._packs(self.dataset) if isinstance(self.dataset, PackedDataset) else super().__iter__()

    def check_worker_number_rationality(self) -> None:
        """Skips torch's warning about too many worker processes if the workers are threads."""
        if not isinstance(self.dataset, PackedDataset):
            super().check_worker_number_rationality()

    def _packs(self, dataset: PackedDataset) -> Iterator[Any]:
        if self.batch_size not in (1, None):
            raise RecipeError(f"batch_size: a pack is a whole batch, so it must be 1, not {self.batch_size}")
        with closing(
            dataset.packs(num_threads=self.num_workers or None, prefetch=self.prefetch_factor or 2)
        ) as packs:
            for pack in packs:  # With a GPU, the packs are already on it, so there is nothing to pin.
                collate_input: Any = pack if self.batch_size is None else [pack]
                yield self.collate_fn(collate_input)
