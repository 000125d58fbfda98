"""nanoVLM's packer and collator, for samples that a script has already tokenised.

This is the one place that takes a bare stream, and it has neither a length nor a state to resume from.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

import torch

from dali_mm.core.segments import IGNORED
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.formats.nanovlm.left_padded import left_padded
from dali_mm.plan.packing.knapsack import SPARE_BAGS, balanced_bags, fewest_bags
from dali_mm.recipe.options import unknown
from dali_mm.util.prefetcher import Prefetcher
from dali_mm.util.seeds import draws

__all__ = ["ConstantLengthDataset", "VQACollator"]

_Sample = Mapping[str, Any]
_LISTS = ("images", "model_patch_positions")

_log = logging.getLogger("dali_mm")


class ConstantLengthDataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Packs of a dataset's samples. It takes nanoVLM's arguments, and these:

    Args:
        strategy: ``"balanced"`` gives nanoVLM's own packs. ``"tight"`` gives no more, and mostly fewer.
        seed: Of the order of each window's packs. None leaves them unshuffled.
        shards_itself: Whether a stream gives each ``DataLoader`` worker its own part. By default, only one
            with ``iter_for_worker`` or from ``datasets`` is taken to; others are dealt out here.

    ``skipped`` counts by reason what this process has left out, and ``epoch`` the restarts of the dataset.
    """

    def __init__(
        self,
        dataset: Any,
        infinite: bool = False,
        max_sample_length: int = 1024,
        seq_length: int = 1024,
        num_of_sequences: int = 1024,
        queue_size: int = 2,
        max_images_per_example: int = 4,
        max_images_per_knapsack: int | None = 18,
        *,
        strategy: Literal["balanced", "tight"] = "balanced",
        seed: int | None = 0,
        shards_itself: bool | None = None,
    ) -> None:
        if strategy not in ("balanced", "tight"):
            raise RecipeError(f"strategy: {unknown('strategy', strategy, ('balanced', 'tight'))}")
        self.dataset, self.infinite, self.seq_length, self.queue_size = (
            dataset,
            infinite,
            seq_length,
            max(1, queue_size),
        )
        self.max_sample_length, self.num_of_sequences = max_sample_length, num_of_sequences
        self.max_images_per_example, self.max_images_per_knapsack = (
            max_images_per_example,
            max_images_per_knapsack,
        )
        self.epoch = 0
        self.skipped: Counter[str] = Counter()
        self._strategy, self._seed, self._shards_itself = strategy, seed, shards_itself
        self._pad = _pad_id(getattr(dataset, "tokenizer", None), "dataset.tokenizer")
        self._labels = _LabelCheck("ConstantLengthDataset")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        samples = self._admitted(*((worker.id, worker.num_workers) if worker else (0, 1)))
        windows = Prefetcher(self._windows(samples, worker.id if worker else 0), self.queue_size, "pack")
        try:
            for packs in windows:
                yield from packs
        finally:
            windows.stop()

    def _share(self, worker: int, workers: int) -> Iterable[_Sample | None]:
        data = self.dataset
        if hasattr(data, "__len__") and not isinstance(data, torch.utils.data.IterableDataset):
            with suppress(TypeError, AttributeError):  # A stream's wrapper may only have the method.
                return map(data.__getitem__, range(worker, len(data), workers))
        has_own = hasattr(data, "iter_for_worker")
        stream = data.iter_for_worker() if has_own else iter(data)
        shards_itself = (
            has_own or hasattr(data, "num_shards") if self._shards_itself is None else self._shards_itself
        )
        return stream if shards_itself else islice(stream, worker, None, workers)

    def _admitted(self, worker: int, workers: int) -> Iterator[_Sample]:
        while True:
            admitted = 0
            for sample in self._share(worker, workers):
                if reason := self._refusal(sample):
                    self.skipped[reason.value] += 1
                elif sample is not None:
                    admitted += 1
                    self._labels.check(sample)
                    yield sample
            if not self.infinite:
                return
            if not admitted:
                if workers > 1 and not all(map(self._refusal, self._share(0, 1))):
                    return  # Other workers have something.
                raise DataError(f"a whole pass gave no usable sample; skipped: {dict(self.skipped)}")
            self.epoch += 1

    def _refusal(self, sample: _Sample | None) -> Reason | None:
        if sample is None:
            return Reason.FILTERED
        if len(sample["input_ids"]) >= min(self.max_sample_length, self.seq_length):
            return Reason.TOO_LONG
        limits = (self.max_images_per_example, self.max_images_per_knapsack)
        return (
            Reason.TOO_MANY_IMAGES
            if any(n is not None and len(sample["images"]) > n for n in limits)
            else None
        )

    def _windows(self, samples: Iterator[_Sample], worker: int) -> Iterator[list[dict[str, Any]]]:
        window: list[_Sample] = []
        tokens, random = 0, draws(self._seed, "packs", worker)
        while (sample := next(samples, None)) is not None or window:
            if sample is not None:
                window.append(sample)
                tokens += len(sample["input_ids"]) + 1
            if sample is None or tokens >= self.seq_length * self.num_of_sequences:
                packs = [self._joined([window[index] for index in bag]) for bag in self._bags(window)]
                if self._seed is not None:
                    random.shuffle(packs)
                yield packs
                window, tokens = [], 0

    def _bags(self, window: Sequence[_Sample]) -> list[list[int]]:
        lengths, images = [len(s["input_ids"]) + 1 for s in window], [len(s["images"]) for s in window]
        most = self.max_images_per_knapsack
        if self._strategy == "balanced":
            return balanced_bags(lengths, images, self.seq_length, most, SPARE_BAGS)
        return fewest_bags(lengths, images, self.seq_length, sum(images) if most is None else most)

    def _joined(self, samples: Sequence[_Sample]) -> dict[str, Any]:
        pack: dict[str, Any] = {
            key: torch.cat(
                [part for s in samples for part in (torch.as_tensor(s[key]).long(), torch.tensor([last]))]
            )
            for key, last in (("input_ids", self._pad), ("labels", IGNORED), ("attention_mask", 0))
        }
        pack |= {key: [entry for sample in samples for entry in _listed(sample, key)] for key in _LISTS}
        return pack | {"sample_lengths": [len(sample["input_ids"]) + 1 for sample in samples]}


class VQACollator:
    """Pads packs, or single samples, on the left to ``max_length``. None and longer ones are left out."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._pad, self.max_length = _pad_id(tokenizer, "tokenizer"), max_length
        self._labels = _LabelCheck("VQACollator")

    def __call__(self, batch: Sequence[_Sample | None]) -> dict[str, Any]:
        rows = [row for row in batch if row is not None and len(row["input_ids"]) <= self.max_length]
        for row in rows:
            self._labels.check(row)
        borders = [row.get("sample_lengths", [len(row["input_ids"])]) for row in rows]
        lists = {key: [_listed(row, key) for row in rows] for key in _LISTS}
        return {**left_padded(rows, borders, self.max_length, self._pad), **lists}


class _LabelCheck:
    """Warns of the first sample in which no token has a label. Each ``DataLoader`` worker warns once."""

    def __init__(self, receiver: str) -> None:
        self._receiver = receiver
        self._has_warned = False

    def check(self, sample: _Sample) -> None:
        if self._has_warned or (torch.as_tensor(sample["labels"]) != IGNORED).any():
            return
        self._has_warned = True
        _log.warning(
            "%s was given a sample with no labels: every entry of its 'labels' is %d. A batch of such "
            "samples has a loss of NaN. nanoVLM's VQADataset gives only such samples under transformers 5; "
            "use transformers 4, or read the rows with dali_mm.Loader.",
            self._receiver,
            IGNORED,
        )


def _listed(sample: _Sample, key: str) -> list[Any]:
    return [] if sample.get(key) is None else list(sample[key])


def _pad_id(tokenizer: Any, name: str) -> int:
    pad = getattr(tokenizer, "pad_token_id", None)
    if pad is None:
        raise RecipeError(f"{name}: needs a pad_token_id, which separates samples and pads rows")
    return int(pad)
