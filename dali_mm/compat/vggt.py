"""A replacement for VGGT's ``data.dynamic_dataloader.DynamicTorchDataset``."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dali_mm.compat.epochs import TrainingEpochs, load_views_recipe, warn_of_differences
from dali_mm.core.batch import Batch
from dali_mm.errors import RecipeError
from dali_mm.formats.views import DEFAULT_IMAGES
from dali_mm.loader import Loader
from dali_mm.recipe.options import unknown
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.ranks import require_int

__all__ = ["DynamicTorchDataset"]

_STEPS_PER_EPOCH = 1_000_000
"""The length that VGGT's own loader reports. The trainer ends an epoch at ``limit_train_batches``."""

_REPLACED_OPTIONS = (
    "dataset",
    "num_workers",
    "shuffle",
    "pin_memory",
    "drop_last",
    "collate_fn",
    "worker_init_fn",
    "persistent_workers",
)
"""Arguments of VGGT's class. Its default configuration passes them, and the recipe takes their place."""


class DynamicTorchDataset:
    """The ``_target_`` of ``data.train`` and ``data.val`` in VGGT's configuration.

    Args:
        recipe: The path of a recipe with ``format: {name: views, style: vggt}``.
        common_config: VGGT's own section. With ``training: False``, the loader gives the held-out scenes.
        accum_steps: The number of parts into which the trainer splits the scenes of a training batch.
        device: Where tensors are delivered. VGGT's own normalisation takes only CPU tensors.
        num_threads: The number of threads, as for ``Loader``.
        seed: The trainer's seed. The trainer also assigns it to the attribute ``seed`` later.
        max_img_per_gpu: This has no effect, but causes a warning if it differs from the recipe's
            ``packing.max_images``.
    """

    def __init__(
        self,
        recipe: Any,
        common_config: Mapping[str, Any],
        *,
        accum_steps: int = 2,
        device: str = "cpu",
        num_threads: int | None = None,
        seed: int = 42,
        max_img_per_gpu: int | None = None,
        **replaced_options: Any,
    ) -> None:
        for key in replaced_options:
            if key not in _REPLACED_OPTIONS:
                raise RecipeError(unknown("argument", key, ("accum_steps", "device", "num_threads", "seed")))
        require_int("accum_steps", accum_steps, 1)
        self.seed, self._accum_steps = seed, accum_steps
        self._recipe = load_views_recipe(recipe, "vggt")
        self._loader_options: dict[str, Any] = {"device": device, "num_threads": num_threads}
        if device != "cpu":
            self._require_finished_batches(common_config)
        self._validation: Loader | None = None
        if not common_config.get("training", True):
            self._validation = Loader(self._recipe, mode="eval", **self._loader_options)
            return
        warn_of_differences(
            {
                "max_img_per_gpu": (max_img_per_gpu, self._recipe.packing.max_images or DEFAULT_IMAGES),
                "common_config.img_size": (common_config.get("img_size"), self._recipe.views.size),
                "common_config.img_nums": (common_config.get("img_nums"), self._recipe.views.count),
            }
        )

    def get_loader(self, epoch: int) -> "Loader | _SplittableBatches":
        """Returns the batches of an epoch. All ranks must call this together.

        Validation gives the same batches in every epoch.
        """
        if self._validation is not None:
            return self._validation
        # Newer versions of the trainer add the rank to the epoch. All ranks need the same seed to divide
        # the scenes among them, so they all take the smallest epoch number.
        (negated_epoch,) = Placement.resolve("cpu", "auto", None, None, None).max_over_ranks(-epoch)
        batches = TrainingEpochs(self._recipe, _STEPS_PER_EPOCH, self.seed, self._loader_options)
        batches.set_epoch(-negated_epoch, self.seed)
        return _SplittableBatches(batches, self._accum_steps)

    def _require_finished_batches(self, common_config: Mapping[str, Any]) -> None:
        """Refuses settings that need the trainer's ``_process_batch``.

        That method repeats a batch and then normalises it. The trainer must skip it for batches on a GPU.
        """
        if common_config.get("repeat_batch"):
            raise RecipeError(
                "common_config.repeat_batch needs device 'cpu': the reversed copy of a scene must be "
                "normalised to its own first camera, which VGGT does only on the CPU"
            )
        if not dict(self._recipe.format).get("normalise"):
            raise RecipeError(
                "format.normalise must be true unless device is 'cpu', since VGGT normalises only on the CPU"
            )


class _SplittableBatches:
    """Repeats the scenes of a batch that has too few of them to give one to each accumulation step."""

    def __init__(self, batches: TrainingEpochs, parts: int) -> None:
        self._batches, self._parts = batches, parts

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._batches:
            scenes = len(batch["seq_name"])
            if scenes < self._parts:
                order = [part % scenes for part in range(self._parts)]
                for key, value in batch.items():
                    batch[key] = value[order] if torch.is_tensor(value) else [value[index] for index in order]
            yield batch
