"""Lets ``transformers.Trainer`` read a ``Loader``."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import PreTrainedModel
from transformers.trainer_utils import get_last_checkpoint

from dali_mm.compat.label_weights import without_filler_labels
from dali_mm.compat.trainer_epochs import RecipeEpochs
from dali_mm.compat.trainer_loss import TokenMeanLoss
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.packing_check import is_packed_for_transformers, require_samples_apart
from dali_mm.loader import Loader
from dali_mm.plan.checkpoint.state import read_states
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.storage.files import read_text
from dali_mm.util.overriding import replaced
from dali_mm.util.versions import has_transformers, require_transformers

__all__ = ["TrainerMixin"]

STATE_FILE = "dali_mm_loader.json"
OLDEST_TRANSFORMERS = "4.57"

_log = logging.getLogger("dali_mm")


class TrainerMixin(TokenMeanLoss):
    """Lets ``Trainer`` take a ``Loader`` as ``train_dataset`` and as ``eval_dataset``.

    Put it before ``Trainer`` among a class's bases. Batches reach the model whole and are not sharded again.
    The loss is the mean over all labels of an optimizer step, or of the evaluation, on all ranks. Each
    checkpoint holds all ranks' loader states.
    """

    callback_handler: Any
    control: Any
    eval_dataset: Any
    model: Any
    state: Any
    train_dataset: Any
    _batches_ahead = 0
    """The number of batches by which Trainer's count exceeds the loader's, after a resume with another
    ``gradient_accumulation_steps``."""
    _unproven: Loader | None = None
    """A loader of packed batches, until the model has shown that it keeps their samples apart."""
    _proven_model: Any = None
    _epochs: RecipeEpochs | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_transformers(
            OLDEST_TRANSFORMERS, "TrainerMixin", "an older Trainer lacks the methods that it overrides"
        )
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self) -> Loader:
        """Returns ``train_dataset`` itself, which must be a ``Loader`` in training mode."""
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            raise RecipeError(f"train_dataset: must be a dali_mm.Loader, not {type(loader).__name__}")
        _require_labels(loader, "train_dataset")
        if loader.mode != "train":
            raise RecipeError(
                f'train_dataset: this Loader has mode="{loader.mode}", so its rows are for evaluation; '
                "use Loader(recipe)"
            )
        self._adopt(loader, "train_dataset")
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Returns an evaluation ``Loader`` as it is, and leaves any other dataset to ``Trainer``."""
        loader = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(eval_dataset, str):
            loader = self.eval_dataset[eval_dataset]
        if not isinstance(loader, Loader):
            return self._base().get_eval_dataloader(eval_dataset)
        _require_eval_mode(loader)
        self._adopt(loader, "eval_dataset")
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Refuses a ``Loader``, and leaves any other dataset to ``Trainer``."""
        if isinstance(test_dataset, Loader):
            raise RecipeError(
                "predict() cannot take a Loader, since its packed sequences are not the dataset's rows; "
                'use evaluate() with compute_metrics, or Loader(recipe, mode="generate") for prompts'
            )
        return self._base().get_test_dataloader(test_dataset)

    def set_initial_training_values(self, args: Any, dataloader: Loader, *more: Any) -> Any:
        """Lets ``Trainer`` compute the run's length. Refuses a ``max_steps`` beyond a finite recipe's end."""
        if dataloader.recipe.epochs is None:
            return self._base().set_initial_training_values(args, dataloader, *more)
        batches = len(dataloader) + self._batches_ahead
        if args.max_steps > (steps := math.ceil(batches / args.gradient_accumulation_steps)):
            raise RecipeError(f"max_steps: the recipe's `epochs` last {steps} steps, not {args.max_steps}")
        self._epochs = RecipeEpochs(self.callback_handler, dataloader.recipe.epochs, steps)
        with replaced(args, num_train_epochs=min(args.num_train_epochs, 1)):
            return self._base().set_initial_training_values(args, range(batches), *more)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        """Returns the batches of one optimizer step, and the number of their labels."""
        if self._epochs:
            self._epochs.begin_step(self.args, self.state, self.control)
        if self.train_dataset.steps_per_epoch is not None:
            epoch_iterator = _across_passes(self.train_dataset)
        batches = [without_filler_labels(batch) for batch in islice(epoch_iterator, num_batches)]
        return batches, self._start_step(batches)

    def train(
        self, resume_from_checkpoint: Any = None, *args: Any, strict: bool = True, **kwargs: Any
    ) -> Any:
        """Restores the loader's position if a checkpoint is given, and then trains as ``Trainer`` does.

        ``strict`` is passed to ``Loader.load_state_dict``. If it is false, the recipe or the data may differ
        from those of the checkpoint.
        """
        loader = self.get_train_dataloader()
        # The evaluation loaders are checked now, so that a mistake does not wait for the first evaluation.
        for dataset in (
            self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        ):
            if isinstance(dataset, Loader):
                _require_eval_mode(dataset)
        epochs, asked = loader.recipe.epochs, self.args.num_train_epochs
        if epochs is not None and self.args.max_steps <= 0 and asked > 1 and asked != epochs:
            _log.warning(
                "the recipe's `epochs` sets the length of the run to %d, not num_train_epochs", epochs
            )
        folder = resume_from_checkpoint
        self._batches_ahead = 0
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and not self.args.ignore_data_skip:
            path = Path(folder, STATE_FILE)
            if not path.exists():
                raise RecipeError(f"{path}: no such file; set ignore_data_skip to start the data again")
            loader.load_state_dict(read_states(read_text(path), path), strict)
            steps_done = read_json(Path(folder, "trainer_state.json"))["global_step"]
            self._batches_ahead = (
                steps_done * self.args.gradient_accumulation_steps - loader.state_dict()["step"]
            )
        self._epochs, end_step = None, self.callback_handler.on_step_end

        def on_step_end(*arguments: Any) -> Any:
            return self._epochs.end_step(end_step, *arguments) if self._epochs else end_step(*arguments)

        # Loading its state has already moved the loader past the batches that Trainer would skip.
        with (
            replaced(transformers.trainer, skip_first_batches=lambda loader, count: loader),
            replaced(self.callback_handler, on_step_end=on_step_end),
        ):
            return self._base().train(resume_from_checkpoint, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Runs a step. Before the first, it proves that the model keeps packed samples apart."""
        self._prove_packing(model)
        return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs a step of evaluation, after the same proof as ``training_step``."""
        self._prove_packing(model)
        return super().prediction_step(model, *args, **kwargs)

    def logits_of(self, model: Any, batch: Any) -> Any:
        """Returns the logits of a batch without labels, for the proof that packed samples stay apart.

        Override it if your ``compute_loss`` does not call the model as ``model(**batch)``.
        """
        return model(**batch)["logits"]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model. For a checkpoint, it first saves the loader states of all ranks.

        ``Trainer`` starts a checkpoint with this call, so every complete checkpoint has the loader's state.
        """
        if not _internal_call or output_dir is None:
            self._base().save_model(output_dir, _internal_call)
            return
        states = self.get_train_dataloader().checkpointable().state_dict()["states"]
        if self.args.should_save:
            os.makedirs(output_dir, exist_ok=True)
            Path(output_dir, STATE_FILE).write_text(states)
        with _saving_current_weight_names(
            self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        ):
            self._base().save_model(output_dir, _internal_call)

    def _adopt(self, loader: Loader, argument: str) -> None:
        """Gives the loader the trainer's card and data-parallel rank, or refuses what it cannot follow."""
        trainer: Any = self
        if self.args.n_gpu > 1:
            raise RecipeError(
                "a packed batch cannot be split by DataParallel; use torchrun, or make only one GPU visible"
            )
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        if getattr(parallelism, "cp_size", 1) > 1 or getattr(parallelism, "sp_size", 1) > 1:
            raise RecipeError(
                "parallelism_config: context and sequence parallelism cannot be used with a Loader. They cut "
                "a batch's tokens but not its pictures, and they let packed samples attend to each other"
            )
        if (processes := self.accelerator.num_processes) > 1:
            # A mesh begins with the stages of a pipeline, and ends with tensor parallelism.
            sharing = trainer.get_tp_size()
            split = getattr(getattr(self.model, "config", None), "distributed_config", None)
            world_size = processes // sharing // (getattr(split, "pp_size", None) or 1)
            rank = self.accelerator.process_index // sharing % world_size
            evaluates_all_rows = loader.mode == "eval" and loader.world_size == 1 and not loader._chooses_rank
            if not (evaluates_all_rows or loader._follow_ranks(rank, world_size)):
                raise RecipeError(
                    f"{argument}: this Loader is rank {loader.rank} of {loader.world_size}, but the process "
                    f"is data-parallel rank {rank} of {world_size}; build it without rank, world_size and "
                    "group, and take no batch from it before training"
                )
        loader._follow_device(self.args.device)
        if is_packed_for_transformers(loader._schedule.format) and self._proven_model is not self.model:
            self._unproven = loader

    def _prove_packing(self, model: Any) -> None:
        trainer: Any = self
        if self._unproven is not None:
            with trainer.compute_loss_context_manager():
                require_samples_apart(
                    self._unproven._schedule.format,
                    self._unproven.device,
                    model,
                    lambda batch: self.logits_of(model, trainer._prepare_inputs(batch)),
                )
            self._unproven, self._proven_model = None, self.model


def _require_labels(loader: Loader, argument: str) -> None:
    if dict(loader.recipe.format).get("generate"):
        raise RecipeError(f"{argument}: this Loader gives prompts for generation, which have no labels")


def _require_eval_mode(loader: Loader) -> None:
    _require_labels(loader, "eval_dataset")
    if loader.mode != "eval":
        raise RecipeError('eval_dataset: this Loader gives training batches; use Loader(recipe, mode="eval")')


def _across_passes(loader: Loader) -> Iterator[Any]:
    """Yields batches endlessly, across the ends of the loader's epochs.

    After a resume with another gradient accumulation, Trainer's epochs do not end where the loader's do.
    """
    while True:
        # Not `yield from`, which would close the loader when this generator is dropped.
        for batch in loader:  # noqa: UP028
            yield batch


def _saving_current_weight_names(model: Any) -> AbstractContextManager[None]:
    """Returns a context in which the model saves its weights under the names that it has in memory.

    Qwen2-VL and Qwen2.5-VL otherwise save their weights under older names, which ``Trainer`` does not map
    back. ``Trainer`` would then resume with only a warning, and without any of the trained weights.
    """
    if not isinstance(model, PreTrainedModel):
        return nullcontext()
    if not has_transformers("5.0"):
        return replaced(model, _checkpoint_conversion_mapping={})
    return replaced(model, save_pretrained=partial(model.save_pretrained, save_original_format=False))
