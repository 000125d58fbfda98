"""Lets Lightning train on a ``Loader``: exactly resumed, with the mean over labels, and without leaks."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from dali_mm.compat.label_weights import label_weight, without_filler_labels
from dali_mm.core.batch import Batch
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.packing_check import is_packed_for_transformers, require_samples_apart
from dali_mm.loader import Loader
from dali_mm.plan.checkpoint.state import read_states
from dali_mm.util.overriding import replaced

__all__ = ["LoaderCallback"]

_KEY = "dali_mm_loader"


class LoaderCallback(Callback):
    """Saves and restores the training ``Loader`` of every rank, and checks that the loaders fit the trainer.

    By itself, Lightning keeps only rank 0's state, and ignores it in a checkpoint from the end of an epoch.

    Args:
        weighs_by_labels: Whether the gradient of an optimizer step is that of the mean over all its labels,
            across accumulated batches and ranks. ``training_step`` then returns its own batch's mean.
        logits_of: A function that returns the logits of a batch, given the module and the batch. It serves to
            prove that packed samples stay apart. By default it calls the module's model of transformers.
    """

    def __init__(
        self, weighs_by_labels: bool = True, logits_of: Callable[[Any, Batch], torch.Tensor] | None = None
    ) -> None:
        self._weighs_by_labels, self._logits_of = weighs_by_labels, logits_of or _logits_of_inner_model
        self._saved: dict[str, Any] | None = None
        self._is_proven = False
        self._step_weight: float | None = None
        """The weight of all batches of the current optimizer step, on all ranks."""
        self._loss_factor = 1.0

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Stores all ranks' loader states in the checkpoint, instead of the state that Lightning stores."""
        loader = trainer.train_dataloader
        if not isinstance(loader, Loader) or "optimizer_states" not in checkpoint:
            return
        checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
        checkpoint[_KEY] = {
            "states": loader.checkpointable().state_dict()["states"],
            "world_size": loader.world_size,
            "is_finished": loader.recipe.epochs is not None and loader.state_dict()["step"] >= len(loader),
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Keeps the checkpoint's loader states until training starts. Refuses a checkpoint without them."""
        if trainer.state.fn != "fit":
            return
        if _KEY not in checkpoint:
            raise RecipeError(
                f"{trainer.ckpt_path}: it was saved without LoaderCallback, so it lacks the loader's "
                "position; load only its weights to start the data again"
            )
        self._saved = checkpoint[_KEY]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Checks the training loader, and restores its position if the run resumes from a checkpoint."""
        loader = _training_loader(trainer)
        self._adopt(trainer, loader)
        saved, self._saved, self._step_weight = self._saved, None, None
        if saved is None:
            return
        if loader.recipe.epochs is None or loader.world_size == saved["world_size"] or saved["is_finished"]:
            loader.load_state_dict(read_states(saved["states"], trainer.ckpt_path))
            _follow_length(trainer, loader)
        else:
            raise RecipeError(
                f"{trainer.ckpt_path}: it was saved inside an epoch by {saved['world_size']} ranks, and "
                f"Lightning cannot change that epoch's length for {loader.world_size}; resume from the end "
                "of an epoch"
            )
        _keep_finished_epoch_closed(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Gives the epoch the length of the loader's next loop."""
        _follow_length(trainer, _training_loader(trainer))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Works out the batch's share of the labels of its optimizer step."""
        if not (self._weighs_by_labels and pl_module.automatic_optimization):
            return
        loader: Any = trainer.train_dataloader
        accumulation, weight = trainer.accumulate_grad_batches, _weight(loader, batch)
        if batch_idx % accumulation == 0 or self._step_weight is None:
            left = int(min(accumulation - batch_idx % accumulation, trainer.num_training_batches - batch_idx))
            own = weight + sum(_weight(loader, later) for later in loader._peek(left - 1))
            total = torch.tensor(own, dtype=torch.float64, device=trainer.strategy.root_device)
            self._step_weight = float(trainer.strategy.reduce(total, reduce_op="sum"))
        # Lightning divides the loss by the accumulation, and the gradients are averaged over the processes.
        self._loss_factor = weight * accumulation * trainer.world_size / max(self._step_weight, 1)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        """Scales the gradient of the batch's loss by its share of the labels."""
        if (factor := self._loss_factor) != 1:
            loss.register_hook(lambda gradient: gradient * factor)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Checks the validation loaders, which must be built with ``mode="eval"``."""
        self._adopt_for_evaluation(trainer, trainer.val_dataloaders, "val_dataloader")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Checks the test loaders, which must be built with ``mode="eval"``."""
        self._adopt_for_evaluation(trainer, trainer.test_dataloaders, "test_dataloader")

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Takes the labels from a filler that repeats a sample, so that no metric counts it."""
        if isinstance(batch, Batch) and batch.is_filler and "use_cache" in batch and "labels" in batch:
            without_filler_labels(batch)["num_items_in_batch"] = 1  # A mean over no labels would be NaN.

    on_test_batch_start = on_validation_batch_start

    def _adopt_for_evaluation(self, trainer: Trainer, loaders: Any, method: str) -> None:
        if isinstance(loaders, dict):
            loaders = list(loaders.values())
        for loader in loaders if isinstance(loaders, list | tuple) else [loaders]:
            if not isinstance(loader, Loader):
                continue
            if loader.mode == "train":
                raise RecipeError(
                    f'{method}: this Loader gives training batches; use Loader(recipe, mode="eval")'
                )
            if loader.world_size > 1:  # Otherwise every process evaluates all rows, which is only slower.
                _require_rank(trainer, loader, method)
            self._adopt(trainer, loader)

    def _adopt(self, trainer: Trainer, loader: Loader) -> None:
        """Gives the loader the trainer's card, and proves once that the model keeps packed samples apart."""
        strategy, module = trainer.strategy, trainer.lightning_module
        loader._follow_device(strategy.root_device)
        if self._is_proven or not is_packed_for_transformers(loader._schedule.format):
            return

        def logits_of(batch: Batch) -> Any:
            # As one of the module's steps, the model runs inside the strategy's wrappers and precision.
            return strategy.predict_step(
                strategy.batch_to_device(strategy.precision_plugin.convert_input(batch))
            )

        with replaced(module, predict_step=lambda batch: self._logits_of(module, batch)):
            require_samples_apart(loader._schedule.format, loader.device, module, logits_of)
        self._is_proven = True


def _weight(loader: Loader, batch: Any) -> int:
    return label_weight(batch, are_labels_shifted=loader.recipe.format.name == "nanovlm")


def _logits_of_inner_model(module: torch.nn.Module, batch: Batch) -> Any:
    """Runs the outermost model inside the module that generates text, preferring one that is trained."""
    models = [inner for inner in module.modules() if inner is not module and hasattr(inner, "generate")]
    trained = [model for model in models if any(weight.requires_grad for weight in model.parameters())]
    if not models:
        raise LookupError("the module holds no model of transformers")
    return (trained or models)[0](**batch)["logits"]


def _training_loader(trainer: Trainer) -> Loader:
    """Returns the trainer's training ``Loader``, after checking that Lightning can resume it exactly."""
    loader = trainer.train_dataloader
    if not isinstance(loader, Loader):
        raise RecipeError(f"train_dataloader: must be one dali_mm.Loader, not {type(loader).__name__}")
    if loader.mode != "train":
        raise RecipeError(
            f'train_dataloader: this Loader has mode="{loader.mode}", so its rows are for evaluation'
        )
    if loader.recipe.epochs is None and loader.steps_per_epoch is None:
        raise RecipeError(
            "train_dataloader: Lightning reads one batch ahead of a loader without a length, and a resumed "
            "run would lose that batch; give the Loader steps_per_epoch, or the recipe `epochs`"
        )
    _require_rank(trainer, loader, "train_dataloader")
    return loader


def _require_rank(trainer: Trainer, loader: Loader, method: str) -> None:
    placement = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    rank, world_size = placement["rank"], placement["num_replicas"]
    if (loader.rank, loader.world_size) != (rank, world_size):
        advice = f"build it in {method}() or setup(), which run after Lightning has started its processes"
        if world_size < trainer.world_size:
            advice += ", and pass it group=self.device_mesh"
        raise RecipeError(
            f"{method}: this Loader is rank {loader.rank} of {loader.world_size}, but the process is "
            f"rank {rank} of {world_size}; {advice}"
        )


def _follow_length(trainer: Trainer, loader: Loader) -> None:
    """Begins a finished loader's next loop. Its rows are packed anew, so its length may differ a little."""
    if loader.recipe.epochs is None:
        return
    if loader._position.step >= len(loader):
        loader.reset()
    old_length, length = trainer.fit_loop.max_batches, len(loader)
    if length != old_length and repr(trainer.limit_train_batches) == "1.0":
        trainer.fit_loop.max_batches = length
        if fetcher := trainer.fit_loop._data_fetcher:
            fetcher.length = length
        if isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(1, int(length * trainer.val_check_interval))


def _keep_finished_epoch_closed(trainer: Trainer) -> None:
    """Keeps Lightning from adding batches to an epoch whose last batch was trained on before the resume."""
    epoch_loop = trainer.fit_loop.epoch_loop
    if not (epoch_loop.restarting and trainer.is_last_batch):
        return
    # Lightning compares the saved count with the present length of an epoch, which follows the world size.
    counts = epoch_loop.batch_progress.current
    counts.increment_by(int(trainer.num_training_batches) - counts.ready)
    if counts.completed < counts.ready:
        return  # The checkpoint is from on_train_batch_end, after which Lightning starts the next epoch.
    epochs = trainer.fit_loop.epoch_progress.total
    if epochs.completed == epochs.ready:
        epoch_loop.restarting = False  # It was saved after fit(), so the next epoch is a new one.
    elif trainer.fit_loop._data_fetcher is not None:
        trainer.fit_loop._data_fetcher.done = True  # Without validation, it would fetch one more batch.
