"""Checks that you can call from the tests of your own training code."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any

import torch

from dali_mm.core.batch import Batch
from dali_mm.core.segments import IGNORED
from dali_mm.loader import Loader
from dali_mm.util.overriding import evaluating

__all__ = ["assert_no_leakage"]

_MEDIA = ((1, "pixel_values", "image_grid_thw"), (2, "pixel_values_videos", "video_grid_thw"))
_PACKED_ADVICE = (
    "The model must get the batch's position_ids (all 4 rows, if there are 4) and use_cache=False, and no "
    "attention_mask. Layers with linear attention leak even then, and need packing.strategy: padded."
)
_PADDED_ADVICE = "The model must get the batch's attention_mask and all its other entries."


def assert_no_leakage(
    model: torch.nn.Module,
    loader: Iterable[Mapping[str, Any]],
    *,
    batches: int = 2,
    prepare: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    tolerance: float | None = None,
) -> None:
    """Raises ``AssertionError`` unless batches give the logits that their samples give one by one.

    The batches may be packed or padded. A sample that is run alone gets no position ids, so those that the
    model computes are the reference.

    Args:
        model: The model. It is called as ``model(**batch)``, in evaluation mode and without gradients.
        loader: A loader with ``format: transformers``. Its position is restored afterwards. All logits of a
            batch are held in memory, so give the recipe a small ``max_tokens``.
        batches: The number of batches to check.
        prepare: A function that does to a batch what your training step does before it calls the model.
        tolerance: The largest allowed error, as a fraction of the largest absolute logit. The default is
            0.001, or 0.05 for a model that computes in 16 bits.
    """
    device = next(model.parameters()).device
    is_conclusive = False
    with evaluating(model), _restoring_position(loader), torch.no_grad():
        for batch_number, raw_batch in enumerate(islice(loader, batches)):
            batch = dict(Batch(dict(raw_batch)).to(device))
            is_packed = "attention_mask" not in batch
            if is_packed and "position_ids" not in batch:
                raise AssertionError("without position_ids, a batch does not tell where its samples start")
            has_grids = "mm_token_type_ids" in batch and not _needs_its_origin(raw_batch)
            samples = list(_grid_samples(batch) if has_grids else _collated_samples(raw_batch, device))
            if "views" in batch:
                samples = [*_with_own_views(samples, batch["views"])]
            is_conclusive |= len(samples) > len(batch["input_ids"]) if is_packed else bool(samples)
            inputs = prepare(dict(batch)) if prepare else batch
            _check_batch(model, inputs, samples, tolerance, f"batch {batch_number}", is_packed)
    if not is_conclusive:
        raise AssertionError("no sequence held two samples, so nothing could leak; raise packing.max_tokens")


def _check_batch(
    model: torch.nn.Module,
    inputs: Mapping[str, Any],
    samples: list[tuple[slice, dict[str, Any]]],
    tolerance: float | None,
    where: str,
    is_packed: bool,
) -> None:
    packed_logits = model(**inputs).logits.flatten(0, 1)
    if tolerance is None:
        is_half = any(parameter.element_size() < 4 for parameter in model.parameters())
        tolerance = 0.05 if is_half or packed_logits.element_size() < 4 else 0.001
    for index, (span, sample) in enumerate(samples):
        if "labels" in inputs and inputs["labels"].flatten()[span.start] != IGNORED:
            raise AssertionError(
                f"{where}: sample {index} has a label on its first token, which must be -100"
            )
        alone_logits = model(**sample).logits[0, : span.stop - span.start].float()
        error = (packed_logits[span].float() - alone_logits).abs().max().item()
        largest_logit = alone_logits.abs().max().item()
        if not error <= tolerance * largest_logit:
            raise AssertionError(
                f"{where}: the logits of sample {index} differ by {error:.3g} between the batch and the "
                f"sample alone, where the greatest is {largest_logit:.3g}. "
                + (_PACKED_ADVICE if is_packed else _PADDED_ADVICE)
            )


def _with_own_views(
    samples: list[tuple[slice, dict[str, Any]]], groups: list[dict[str, Any]]
) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Yields each sample with the views that it would have alone."""
    for number, (span, sample) in enumerate(samples):
        views = []
        for group in groups:
            if "tokens" not in group:
                views += [group | {"sample": 0}] * (group["sample"] == number)
            elif span.start <= group["tokens"].max() < span.stop:
                views.append(group | {"sample": 0, "tokens": group["tokens"] - span.start})
        yield span, sample | {"views": views}


def _needs_its_origin(batch: Any) -> bool:
    """Returns whether a processor has arranged the batch's pixels, or its videos have become pictures."""
    origin = getattr(batch, "_origin", None)
    if origin is not None and origin.format.pixel_path != "renderer":
        return True
    has_videos = origin is not None and any(render.is_video_frame for render in origin.step.renders)
    return has_videos and "pixel_values_videos" not in batch and "position_ids" in batch


def _collated_samples(batch: Any, device: torch.device) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Yields each sample's slice of the batch's tokens, and a batch of it alone without positions."""
    origin = getattr(batch, "_origin", None)
    if origin is None:
        if getattr(batch, "is_filler", False):
            return
        raise AssertionError(
            "for this model the batches must be as a Loader gave them; use prepare to change them"
        )
    format_, sequences = origin.format, origin.step.sequences
    values = {
        output: torch.cat([part.flatten() for part in format_.read_pixels(batch, sequences, output)])
        for output in {render.output for render in origin.step.renders if render.patches}
    }
    for number, items in enumerate(sequences):
        padding = int(batch["attention_mask"][number].argmax()) if "attention_mask" in batch else 0
        start = number * batch["input_ids"].shape[1] + padding
        for item in items:
            counts: Counter[str] = Counter()
            widths = {}
            for render in (render for render in item.renders if render.patches):
                widths[render.output], frames = render.patches.values_per_patch, render.patches.frames
                counts[render.output] += 3 * math.prod(render.size) * frames // render.renders_per_patch
            pixels = {
                output: values[output][:count].view(-1, widths[output]) for output, count in counts.items()
            }
            values |= {output: values[output][count:] for output, count in counts.items()}
            yield slice(start, start + item.tokens), format_.entries_alone(item, pixels, device)
            start += item.tokens


def _spans(batch: Mapping[str, Any]) -> list[slice]:
    """Returns each sample's slice of the flattened tokens of a packed or padded batch."""
    if "attention_mask" not in batch:
        indexes = batch["position_ids"][0].flatten()
        return [slice(*ends) for ends in pairwise([*(indexes == 0).nonzero()[:, 0].tolist(), len(indexes)])]
    mask = batch["attention_mask"]
    starts = [number * mask.shape[1] + int(row.argmax()) for number, row in enumerate(mask)]
    return [slice(start, start + length) for start, length in zip(starts, mask.sum(1).tolist(), strict=True)]


def _grid_samples(batch: Mapping[str, Any]) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Yields each sample's slice of the batch's tokens, and its inputs as the processor would give them."""
    ids, types = batch["input_ids"].flatten(), batch["mm_token_type_ids"].flatten()
    for span in _spans(batch):
        sample = {"input_ids": ids[None, span], "mm_token_type_ids": types[None, span], "use_cache": False}
        sample["attention_mask"] = torch.ones_like(sample["input_ids"])
        for token_type, pixels_key, grids_key in _MEDIA:
            slots = types == token_type
            if not slots[span].any():
                continue
            patches_per_slot = len(batch[pixels_key]) // int(slots.sum())
            start, stop = (patches_per_slot * int(slots[:end].sum()) for end in (span.start, span.stop))
            ends = batch[grids_key].prod(1).cumsum(0)
            is_in_sample = (ends > start) & (ends <= stop)
            sample |= {pixels_key: batch[pixels_key][start:stop], grids_key: batch[grids_key][is_in_sample]}
            if token_type == 2 and "second_per_grid_ts" in batch:
                sample["second_per_grid_ts"] = batch["second_per_grid_ts"][is_in_sample]
        yield span, sample


@contextmanager
def _restoring_position(loader: object) -> Iterator[None]:
    state = loader.state_dict() if isinstance(loader, Loader) else {}
    try:
        yield
    finally:
        if isinstance(loader, Loader):
            loader.load_state_dict(state)
