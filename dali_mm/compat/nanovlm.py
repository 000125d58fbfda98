"""Replacements for nanoVLM's packer and collator, for samples that a script has already tokenised.

Only this module accepts a plain stream of samples. Its dataset has neither a length nor a state to resume
from.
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
_LIST_KEYS = ("images", "model_patch_positions")

_log = logging.getLogger("dali_mm")


class ConstantLengthDataset(torch.utils.data.IterableDataset[dict[str, Any]]):
    """Packs a dataset's samples into sequences. It takes nanoVLM's arguments and the three below.

    Args:
        strategy: ``"balanced"`` gives the same packs as nanoVLM. ``"tight"`` never needs more packs than
            that, and usually needs fewer.
        seed: The seed that shuffles the packs of each window. None leaves them unshuffled.
        shards_itself: Whether a stream gives each ``DataLoader`` worker its own part of the data. By default
            this is assumed only if the stream has ``iter_for_worker`` or comes from ``datasets``. This class
            divides the samples of other streams among the workers.

    ``skipped`` counts the samples that this process has skipped, by reason. ``epoch`` counts how often the
    dataset was restarted.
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
        self.dataset, self.infinite, self.seq_length = dataset, infinite, seq_length
        self.queue_size = max(1, queue_size)
        self.max_sample_length, self.num_of_sequences = max_sample_length, num_of_sequences
        self.max_images_per_example = max_images_per_example
        self.max_images_per_knapsack = max_images_per_knapsack
        self.epoch = 0
        self.skipped: Counter[str] = Counter()
        self._strategy, self._seed, self._shards_itself = strategy, seed, shards_itself
        self._pad = _pad_id(getattr(dataset, "tokenizer", None), "dataset.tokenizer")
        self._labels = _LabelCheck("ConstantLengthDataset")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = torch.utils.data.get_worker_info()
        samples = self._usable_samples(*((worker.id, worker.num_workers) if worker else (0, 1)))
        windows = Prefetcher(self._windows(samples, worker.id if worker else 0), self.queue_size, "pack")
        try:
            for packs in windows:
                yield from packs
        finally:
            windows.stop()

    def _worker_samples(self, worker: int, workers: int) -> Iterable[_Sample | None]:
        data = self.dataset
        if hasattr(data, "__len__") and not isinstance(data, torch.utils.data.IterableDataset):
            # A wrapper around a stream may define __len__ and still fail when it is called.
            with suppress(TypeError, AttributeError):
                return map(data.__getitem__, range(worker, len(data), workers))
        has_iter_for_worker = hasattr(data, "iter_for_worker")
        stream = data.iter_for_worker() if has_iter_for_worker else iter(data)
        shards_itself = self._shards_itself
        if shards_itself is None:
            shards_itself = has_iter_for_worker or hasattr(data, "num_shards")
        return stream if shards_itself else islice(stream, worker, None, workers)

    def _usable_samples(self, worker: int, workers: int) -> Iterator[_Sample]:
        while True:
            usable = 0
            for sample in self._worker_samples(worker, workers):
                if reason := self._skip_reason(sample):
                    self.skipped[reason.value] += 1
                elif sample is not None:
                    usable += 1
                    self._labels.check(sample)
                    yield sample
            if not self.infinite:
                return
            if not usable:
                if workers > 1 and not all(map(self._skip_reason, self._worker_samples(0, 1))):
                    return  # Other workers have usable samples.
                raise DataError(f"a whole pass gave no usable sample; skipped: {dict(self.skipped)}")
            self.epoch += 1

    def _skip_reason(self, sample: _Sample | None) -> Reason | None:
        if sample is None:
            return Reason.FILTERED
        if len(sample["input_ids"]) >= min(self.max_sample_length, self.seq_length):
            return Reason.TOO_LONG
        limits = (self.max_images_per_example, self.max_images_per_knapsack)
        if any(limit is not None and len(sample["images"]) > limit for limit in limits):
            return Reason.TOO_MANY_IMAGES
        return None

    def _windows(self, samples: Iterator[_Sample], worker: int) -> Iterator[list[dict[str, Any]]]:
        window: list[_Sample] = []
        tokens = 0
        random = draws(self._seed, "packs", worker)
        while (sample := next(samples, None)) is not None or window:
            if sample is not None:
                window.append(sample)
                tokens += len(sample["input_ids"]) + 1
            if sample is None or tokens >= self.seq_length * self.num_of_sequences:
                packs = [self._join_samples([window[index] for index in bag]) for bag in self._bags(window)]
                if self._seed is not None:
                    random.shuffle(packs)
                yield packs
                window, tokens = [], 0

    def _bags(self, window: Sequence[_Sample]) -> list[list[int]]:
        lengths = [len(sample["input_ids"]) + 1 for sample in window]
        images = [len(sample["images"]) for sample in window]
        max_images = self.max_images_per_knapsack
        if self._strategy == "balanced":
            return balanced_bags(lengths, images, self.seq_length, max_images, SPARE_BAGS)
        return fewest_bags(
            lengths, images, self.seq_length, sum(images) if max_images is None else max_images
        )

    def _join_samples(self, samples: Sequence[_Sample]) -> dict[str, Any]:
        pack: dict[str, Any] = {
            key: torch.cat(
                [
                    part
                    for sample in samples
                    for part in (torch.as_tensor(sample[key]).long(), torch.tensor([separator]))
                ]
            )
            for key, separator in (("input_ids", self._pad), ("labels", IGNORED), ("attention_mask", 0))
        }
        pack |= {
            key: [entry for sample in samples for entry in _list_entry(sample, key)] for key in _LIST_KEYS
        }
        return pack | {"sample_lengths": [len(sample["input_ids"]) + 1 for sample in samples]}


class VQACollator:
    """Pads packs or single samples on the left to ``max_length``.

    An entry that is None or longer than ``max_length`` is left out of the batch.
    """

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._pad, self.max_length = _pad_id(tokenizer, "tokenizer"), max_length
        self._labels = _LabelCheck("VQACollator")

    def __call__(self, batch: Sequence[_Sample | None]) -> dict[str, Any]:
        sequences = [
            sequence
            for sequence in batch
            if sequence is not None and len(sequence["input_ids"]) <= self.max_length
        ]
        for sequence in sequences:
            self._labels.check(sequence)
        sample_lengths = [
            sequence.get("sample_lengths", [len(sequence["input_ids"])]) for sequence in sequences
        ]
        lists = {key: [_list_entry(sequence, key) for sequence in sequences] for key in _LIST_KEYS}
        return {**left_padded(sequences, sample_lengths, self.max_length, self._pad), **lists}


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


def _list_entry(sample: _Sample, key: str) -> list[Any]:
    return [] if sample.get(key) is None else list(sample[key])


def _pad_id(tokenizer: Any, name: str) -> int:
    pad = getattr(tokenizer, "pad_token_id", None)
    if pad is None:
        raise RecipeError(f"{name}: needs a pad_token_id, which separates samples and pads sequences")
    return int(pad)
