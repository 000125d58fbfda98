"""TRL's ``SFTTrainer``, reading a ``Loader``."""

import logging
from dataclasses import fields
from typing import Any

import datasets
from trl.trainer import sft_trainer
from trl.trainer.sft_config import SFTConfig

from dali_mm.compat.trainer import TrainerMixin
from dali_mm.errors import RecipeError
from dali_mm.loader import Loader

__all__ = ["SFTTrainer"]

# The options of SFTConfig that say how TRL turns rows into batches, which is the recipe's job here.
_BATCHING_OPTIONS = (
    "assistant_only_loss",
    "completion_only_loss",
    "dataset_kwargs",
    "dataset_num_proc",
    "dataset_text_field",
    "eval_packing",
    "max_length",
    "packing",
    "packing_strategy",
    "pad_to_multiple_of",
    "padding_free",
    "shuffle_dataset",
    "truncation_mode",
)
_METRICS_PER_LABEL = ("entropy", "mean_token_accuracy")

_log = logging.getLogger("dali_mm")


class SFTTrainer(TrainerMixin, sft_trainer.SFTTrainer):
    """Takes the arguments of ``trl.SFTTrainer``, with ``Loader`` objects as its datasets."""

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(train_dataset, Loader):
            raise RecipeError(f"train_dataset: must be a dali_mm.Loader, not {type(train_dataset).__name__}")
        refused = {
            "data_collator": data_collator,
            "formatting_func": kwargs.get("formatting_func"),
            "chat_template_path": getattr(args, "chat_template_path", None),
        }
        for name, value in refused.items():
            if value is not None:
                raise RecipeError(f"{name}: cannot be used with a Loader, whose recipe makes the batches")
        if isinstance(args, SFTConfig):
            _reset_batching_options(args)
        # TRL checks the type of its dataset and reads the first row, before anything could override it.
        self._placeholder = datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        super().__init__(model, args, None, self._placeholder, eval_dataset, processing_class, **kwargs)
        self.train_dataset = train_dataset
        self._labels_since_log: dict[str, list[float]] = {"train": [], "eval": []}

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Returns TRL's loss, and records the batch's numbers of labels and tokens for the metrics."""
        labels = self._weight(inputs)
        tokens = (
            int(inputs["attention_mask"].sum()) if "attention_mask" in inputs else inputs["input_ids"].numel()
        )
        labels_on_all_ranks, tokens_on_all_ranks = self._summed_over_ranks(labels, tokens if labels else 0)
        tokens_before: int = self._total_train_tokens
        loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        mode = "train" if self.model.training else "eval"
        self._labels_since_log[mode].append(labels_on_all_ranks)
        if mode == "train":
            # TRL counts position ids, of which Qwen-VL has four for each token.
            self._total_train_tokens: int = tokens_before + int(tokens_on_all_ranks)
            self._metrics[mode]["num_tokens"] = [self._total_train_tokens]
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Logs the metrics, with entropy and token accuracy averaged over labels.

        TRL would average them over batches, which depend on the packing and the world size.
        """
        mode = "train" if self.model.training else "eval"
        weights, metrics = self._labels_since_log[mode], self._metrics[mode]
        for name in _METRICS_PER_LABEL:
            if name in metrics and sum(weights) > 0:
                total = sum(value * weight for value, weight in zip(metrics[name], weights, strict=True))
                metrics[name] = [total / sum(weights)]
        weights.clear()
        super().log(logs, start_time)

    def _with_defined_loss(self, batch: Any) -> Any:
        return batch  # TRL's losses are 0 without labels, and an added label would count in its metrics.

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if dataset is not self._placeholder and not isinstance(dataset, Loader):
            raise RecipeError(f"eval_dataset: must be a dali_mm.Loader, not {type(dataset).__name__}")
        return dataset


def _reset_batching_options(args: SFTConfig) -> None:
    """Resets TRL's batching options to their defaults, since TRL would check them against the placeholder."""
    defaults = {field.name: field.default for field in fields(SFTConfig) if field.name in _BATCHING_OPTIONS}
    changed = [name for name, default in defaults.items() if getattr(args, name) not in (default, None)]
    if changed:
        names = ", ".join(changed)
        _log.warning("the recipe makes the batches, so these options of SFTConfig have no effect: %s", names)
    for name in changed:
        setattr(args, name, defaults[name])
