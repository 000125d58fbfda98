"""Checks for users' own tests."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any

import torch

from dali_mm.core.segments import IGNORED
from dali_mm.loader import Loader

__all__ = ["assert_no_leakage"]

_MEDIA = ((1, "pixel_values", "image_grid_thw"), (2, "pixel_values_videos", "video_grid_thw"))
_ADVICE = (
    "The model must get the batch's position_ids (all 4 rows) and use_cache=False, and no attention_mask. "
    "Layers with linear attention leak even so."
)


def assert_no_leakage(
    model: torch.nn.Module,
    loader: Iterable[Mapping[str, Any]],
    *,
    batches: int = 2,
    prepare: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    tolerance: float | None = None,
) -> None:
    """Raises ``AssertionError`` unless packed rows give the logits that their samples give one by one.

    Alone, a sample gets no position ids, so the model's own are the reference.

    Args:
        model: Called as ``model(**batch)``, in evaluation mode and without gradients.
        loader: Of ``format: transformers``. It is put back where it was. All logits of a batch are held, so
            give it a small ``max_tokens``.
        batches: How many to check.
        prepare: What your training step does to a batch before the model gets it.
        tolerance: The greatest error, as a part of the greatest logit. By default 0.001, or 0.05 in 16 bits.
    """
    device, neighbours = next(model.parameters()).device, 0
    with _evaluating(model), _put_back(loader), torch.no_grad():
        for number, given in enumerate(islice(loader, batches)):
            batch = {
                key: value.to(device) if torch.is_tensor(value) else value for key, value in given.items()
            }
            if "cu_seq_lens_q" not in batch:
                raise AssertionError("without cu_seq_lens_q, a batch does not tell where its samples start")
            samples = list(_samples(batch))
            neighbours += len(samples) - len(batch["input_ids"])
            inputs = prepare(dict(batch)) if prepare else batch
            _check(model, inputs, samples, tolerance, f"batch {number}")
    if not neighbours:
        raise AssertionError("no row held two samples, so nothing could leak; raise packing.max_tokens")


def _check(
    model: torch.nn.Module,
    inputs: Mapping[str, Any],
    samples: list[tuple[slice, dict[str, Any]]],
    tolerance: float | None,
    where: str,
) -> None:
    packed = model(**inputs).logits.flatten(0, 1)
    if tolerance is None:
        is_half = any(parameter.element_size() < 4 for parameter in model.parameters())
        tolerance = 0.05 if is_half or packed.element_size() < 4 else 0.001
    for place, (span, sample) in enumerate(samples):
        if "labels" in inputs and inputs["labels"].flatten()[span.start] != IGNORED:
            raise AssertionError(
                f"{where}: sample {place} has a label on its first token, which must be -100"
            )
        alone = model(**sample).logits[0].float()
        error, greatest = (packed[span].float() - alone).abs().max().item(), alone.abs().max().item()
        if not error <= tolerance * greatest:
            raise AssertionError(
                f"{where}: the logits of sample {place} differ by {error:.3g} between packed and alone, "
                f"where the greatest is {greatest:.3g}. {_ADVICE}"
            )


def _samples(batch: Mapping[str, Any]) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Each sample's place among all tokens, and its inputs as the model's processor would give them."""
    ids, types = batch["input_ids"].flatten(), batch["mm_token_type_ids"].flatten()
    spans = [slice(*ends) for ends in pairwise(batch["cu_seq_lens_q"].tolist())]
    for span in spans:
        sample = {"input_ids": ids[None, span], "mm_token_type_ids": types[None, span], "use_cache": False}
        sample["attention_mask"] = torch.ones_like(sample["input_ids"])
        for kind, pixels, grids in _MEDIA:
            slots = types == kind
            if not slots[span].any():
                continue
            per_slot = len(batch[pixels]) // int(slots.sum())
            first, stop = (per_slot * int(slots[:end].sum()) for end in (span.start, span.stop))
            ends = batch[grids].prod(1).cumsum(0)
            own = (ends > first) & (ends <= stop)
            sample |= {pixels: batch[pixels][first:stop], grids: batch[grids][own]}
            if kind == 2 and "second_per_grid_ts" in batch:
                sample["second_per_grid_ts"] = batch["second_per_grid_ts"][own]
        yield span, sample


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def _put_back(loader: object) -> Iterator[None]:
    state = loader.state_dict() if isinstance(loader, Loader) else {}
    try:
        yield
    finally:
        if isinstance(loader, Loader):
            loader.load_state_dict(state)
