"""Makes the loss of ``transformers.Trainer`` a mean over labels, in training and in evaluation.

Packed batches differ widely in their number of labels, so a mean of their mean losses weighs labels
unequally. ``Trainer`` corrects that only for models that say they accept its count, which Qwen2.5-VL and
Qwen3-VL do not. Here ``compute_loss`` is shown each batch as if it were the only one. It then returns that
batch's mean whether or not it uses the count, and the mean is multiplied by the batch's share of all labels.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from dali_mm.compat.label_weights import label_weight, without_filler_labels
from dali_mm.core.segments import IGNORED
from dali_mm.errors import DataError, RecipeError
from dali_mm.loader import Loader
from dali_mm.util.overriding import replaced


@dataclass
class _EvaluationSums:
    loss: float = 0.0
    weight: int = 0
    samples: int = 0


class TokenMeanLoss:
    """The part of ``TrainerMixin`` that weights each batch's loss by its number of labels."""

    accelerator: Any
    args: Any
    compute_loss: Any
    compute_metrics: Any
    label_smoother: Any
    model: Any

    _step_weight: int | None = None
    """The weight of all batches of the current optimizer step."""
    _evaluation: _EvaluationSums | None = None
    """Set while a ``Loader`` is being evaluated."""

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Runs ``Trainer``'s step, with the loss scaled by the batch's share of the step's labels."""
        if self._step_weight is None:
            return self._base().training_step(model, inputs, num_items_in_batch)
        # DDP divides the summed gradients by the number of processes.
        processes = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        share = self._weight(inputs) * processes / self._step_weight
        with self._as_only_batch(inputs, share):
            return self._base().training_step(model, self._with_defined_loss(inputs), num_items_in_batch)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None, **kwargs: Any
    ) -> Any:
        """Runs ``Trainer``'s step, and adds the batch's weighted loss to the sums of the evaluation."""
        step = partial(self._base().prediction_step, ignore_keys=ignore_keys, **kwargs)
        if self._evaluation is None:
            return step(model, inputs, prediction_loss_only)
        inputs = without_filler_labels(inputs)
        with self._as_only_batch(inputs, share=1.0):
            loss, logits, labels = step(model, inputs.copy(), prediction_loss_only)
        weight = self._weight(inputs)
        self._evaluation.samples += len(getattr(inputs, "samples", ()))
        if loss is not None and weight > 0:
            self._evaluation.loss += loss.item() * weight
            self._evaluation.weight += weight
        # Trainer gathers these, which needs the same number of sequences on every rank.
        pad = partial(self.accelerator.pad_across_processes, dim=0, pad_index=IGNORED)
        return loss, None if logits is None else pad(logits), None if labels is None else pad(labels)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: Any = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Runs ``Trainer``'s loop. For a ``Loader``, the loss is the mean over all labels on all ranks."""
        arguments = (dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if not isinstance(dataloader, Loader):
            return self._base().evaluation_loop(*arguments)
        for option in ("batch_eval_metrics", "include_for_metrics", "predict_with_generate"):
            if self.compute_metrics is not None and getattr(self.args, option, None):
                raise RecipeError(
                    f"{option}: cannot be used when eval_dataset is a Loader; compute_metrics then gets the "
                    "logits and labels of all packed sequences at once"
                )
        self._evaluation = sums = _EvaluationSums()
        try:
            output = self._base().evaluation_loop(*arguments)
        finally:
            self._evaluation = None
        loss, weight, samples = self._summed_over_ranks(sums.loss, sums.weight, sums.samples)
        if f"{metric_key_prefix}_loss" in output.metrics:
            if weight == 0:
                raise DataError("eval_dataset: none of its batches has a label, so it has no loss")
            output.metrics[f"{metric_key_prefix}_loss"] = loss / weight
        # The processes that share one model have each counted its samples.
        return output._replace(
            num_samples=int(samples) // max(1, self.accelerator.num_processes // dataloader.world_size)
        )

    def _start_step(self, batches: list[Any]) -> torch.Tensor | None:
        """Adds up the weights of an optimizer step's batches. Returns the sum, or None without ``labels``."""
        weight = sum(self._weight(batch) for batch in batches)
        if self.args.average_tokens_across_devices:
            weight = int(self._summed_over_ranks(weight)[0])
        self._step_weight = max(weight, 1)  # A step may hold nothing but fillers.
        if not any("labels" in batch for batch in batches):
            return None
        return torch.tensor(self._step_weight, device=self.args.device)

    def _weight(self, batch: Mapping[str, Any]) -> int:
        return label_weight(batch, are_labels_shifted=not self._shifts_labels())

    def _shifts_labels(self) -> bool:
        """Returns whether the loss shifts the labels. Older versions of ``Trainer`` do not work that out."""
        return bool(getattr(self, "_loss_shifts_labels", hasattr(self.model, "loss_type")))

    def _with_defined_loss(self, batch: Any) -> Any:
        """Adds one label to a batch that has none, since a mean over no labels is NaN even at weight 0."""
        if "labels" not in batch or self._weight(batch) > 0:
            return batch
        labels = batch["labels"].clone()
        labels[..., -1] = 0
        return {**batch, "labels": labels}

    @contextmanager
    def _as_only_batch(self, batch: Mapping[str, Any], share: float) -> Iterator[None]:
        """Makes ``compute_loss``, also a subclass's, return the batch's mean loss times ``share``."""
        compute_loss, count = self.compute_loss, None
        if "labels" in batch:
            count = torch.tensor(max(self._weight(batch), 1), device=self.args.device)

        def weighted_loss(model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
            kwargs["num_items_in_batch"] = count
            if return_outputs:
                loss, outputs = compute_loss(model, inputs, return_outputs=True, **kwargs)
                return loss * share, outputs
            return compute_loss(model, inputs, **kwargs) * share

        changes = {"compute_loss": weighted_loss, "current_gradient_accumulation_steps": 1}
        if self.label_smoother is not None and self._shifts_labels():
            # Trainer shifts only for text models, and would teach Qwen-VL to copy its input.
            changes["label_smoother"] = partial(self.label_smoother, shift_labels=True)
        with replaced(self, **changes), replaced(self.args, average_tokens_across_devices=False):
            yield

    def _summed_over_ranks(self, *numbers: float) -> list[float]:
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.args.device)
        return list(self.accelerator.reduce(tensor, "sum").tolist())

    def _base(self) -> Any:
        """Returns a proxy for the ``Trainer`` class that follows the mixin among the base classes."""
        return super()
