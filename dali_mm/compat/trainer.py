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

from transformers import PreTrainedModel
from transformers.trainer_utils import get_last_checkpoint

from dali_mm.compat.trainer_loss import TokenMeanLoss, replaced, without_filler_labels
from dali_mm.errors import RecipeError
from dali_mm.loader import Loader
from dali_mm.plan.state import read_states
from dali_mm.sources.number_files import read_json
from dali_mm.storage.files import read_text
from dali_mm.util.versions import require_transformers

__all__ = ["TrainerMixin"]

STATE_FILE = "dali_mm_loader.json"
OLDEST_TRANSFORMERS = "5.25"

_log = logging.getLogger("dali_mm")


class TrainerMixin(TokenMeanLoss):
    """Lets ``Trainer`` take a ``Loader`` as ``train_dataset`` and as ``eval_dataset``.

    Put it before ``Trainer`` among a class's bases. Batches reach the model whole and are not sharded again.
    The loss is the mean over all labels of an optimizer step, or of the evaluation, on all ranks. Each
    checkpoint holds all ranks' loader states.
    """

    eval_dataset: Any
    model: Any
    train_dataset: Any
    _batches_ahead = 0
    """How far Trainer's count of batches is beyond the loader's, after a change of accumulation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_transformers(OLDEST_TRANSFORMERS, "TrainerMixin", "an older Trainer cannot resume a Loader")
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self) -> Loader:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            raise RecipeError(f"train_dataset: must be a dali_mm.Loader, not {type(loader).__name__}")
        if loader.mode == "eval":
            raise RecipeError('train_dataset: this Loader has mode="eval", so its rows are for evaluation')
        self._require_whole_batches()
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(eval_dataset, str):
            loader = self.eval_dataset[eval_dataset]
        if not isinstance(loader, Loader):
            return self._base().get_eval_dataloader(eval_dataset)
        _require_eval_mode(loader)
        self._require_whole_batches()
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            raise RecipeError(
                "predict() cannot take a Loader, since its packed sequences are not the dataset's rows; "
                "use evaluate() with compute_metrics, or dali_mm.inference for prompts"
            )
        return self._base().get_test_dataloader(test_dataset)

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataloader  # Its state has put it there.

    def set_initial_training_values(self, args: Any, dataloader: Loader) -> Any:
        if dataloader.recipe.epochs is None:
            return self._base().set_initial_training_values(args, dataloader)
        batches = len(dataloader) + self._batches_ahead
        if args.max_steps > (steps := math.ceil(batches / args.gradient_accumulation_steps)):
            raise RecipeError(f"max_steps: the recipe's `epochs` last {steps} steps, not {args.max_steps}")
        return self._base().set_initial_training_values(args, range(batches))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        if self.train_dataset.steps_per_epoch is not None:
            epoch_iterator = _across_passes(self.train_dataset)
        batches = [without_filler_labels(batch) for batch in islice(epoch_iterator, num_batches)]
        return batches, self._start_step(batches)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        loader = self.get_train_dataloader()
        # Checked now, so that a mistake does not show only at the first evaluation.
        for dataset in (
            self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        ):
            if isinstance(dataset, Loader):
                _require_eval_mode(dataset)
        if loader.recipe.epochs is not None and self.args.max_steps <= 0 and self.args.num_train_epochs > 1:
            _log.warning("the recipe's `epochs` sets the length of the run; num_train_epochs is now 1")
            self.args.num_train_epochs = 1
        folder, self._batches_ahead = resume_from_checkpoint, 0
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and not self.args.ignore_data_skip:
            path = Path(folder, STATE_FILE)
            if not path.exists():
                raise RecipeError(f"{path}: no such file; set ignore_data_skip to start the data again")
            loader.load_state_dict(read_states(read_text(path), path))
            done = read_json(Path(folder, "trainer_state.json"))["global_step"]
            self._batches_ahead = done * self.args.gradient_accumulation_steps - loader.state_dict()["step"]
        return self._base().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint starts with this call, so one that is otherwise whole has the loader's state too."""
        if not _internal_call or output_dir is None:
            self._base().save_model(output_dir, _internal_call)
            return
        states = self.get_train_dataloader().checkpointable().state_dict()["states"]
        if self.args.should_save:
            os.makedirs(output_dir, exist_ok=True)
            Path(output_dir, STATE_FILE).write_text(states)
        with _saving_own_names(self.accelerator.unwrap_model(self.model, keep_torch_compile=False)):
            self._base().save_model(output_dir, _internal_call)

    def _require_whole_batches(self) -> None:
        if self.args.n_gpu > 1:
            raise RecipeError("a packed batch cannot be split by DataParallel; use torchrun, or show one GPU")


def _require_eval_mode(loader: Loader) -> None:
    if loader.mode != "eval":
        raise RecipeError('eval_dataset: this Loader gives training batches; use Loader(recipe, mode="eval")')


def _across_passes(loader: Loader) -> Iterator[Any]:
    """After a resume with another accumulation, Trainer's epochs do not end where the loader's do."""
    while True:
        # Not `yield from`, which would close the loader when this generator is dropped.
        for batch in loader:  # noqa: UP028
            yield batch


def _saving_own_names(model: Any) -> AbstractContextManager[None]:
    """Qwen2-VL and Qwen2.5-VL save their weights under older names, which ``Trainer`` does not map back.

    It would resume with only a warning, and with none of what was learnt.
    """
    if not isinstance(model, PreTrainedModel):
        return nullcontext()
    return replaced(model, save_pretrained=partial(model.save_pretrained, save_original_format=False))
