"""A replacement for UniDisc's ``dataloader.get_dataloaders``, which reads a dali-mm recipe."""

import logging
import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Literal

import torch

from dali_mm.core.batch import Batch
from dali_mm.errors import RecipeError
from dali_mm.formats.tokens.options import TokensOptions
from dali_mm.loader import Loader
from dali_mm.recipe.recipe import FormatEntry, Recipe
from dali_mm.recipe.sections import PackingOptions

__all__ = ["get_dataloaders"]

_EMPTY_SLOT = -1
"""The id of a token slot that UniDisc later fills with a code of a raw picture."""

_log = logging.getLogger("dali_mm")


def get_dataloaders(
    config: Any,
    tokenizer: Any,
    skip_train: bool = False,
    skip_valid: bool = False,
    *,
    device: str | torch.device = "auto",
) -> tuple["_UniDiscLoader | None", "_UniDiscLoader | None"]:
    """Returns UniDisc's training and validation loaders. All ranks must call it together.

    The recipe names the data. The tokenizer, the batch sizes, the sequence length and the shift of image
    codes are UniDisc's, and replace those of the recipe. Fillers always repeat a real sample.

    Args:
        config: UniDisc's configuration, with the path of a recipe as ``data.recipe``. Validation reads that
            recipe's held-out rows, or the recipe that ``data.valid_recipe`` names.
        tokenizer: UniDisc's tokenizer.
        skip_train: If true, None is returned instead of the training loader.
        skip_valid: If true, None is returned instead of the validation loader.
        device: The device on which tensors are delivered.
    """
    train_recipe = getattr(config.data, "recipe", None)
    if train_recipe is None:
        raise RecipeError("data.recipe: name a recipe, as in `+data.recipe=/path/to/unidisc.yaml`")
    if not getattr(config.model, "image_model", False):
        raise RecipeError(
            "model.image_model: must be true, since UniDisc's text-only models are not supported"
        )

    train_loader = valid_loader = None
    if not skip_train:
        if not config.data.use_weighted_tensordict_sampler:
            _log.warning(
                "UniDisc saves the loader's position only with data.use_weighted_tensordict_sampler=true. "
                "Without it, a resumed run starts again at the first batch."
            )
        recipe = _fitted_recipe(train_recipe, config, tokenizer, config.loader.batch_size)
        train_loader = _UniDiscLoader(recipe, tokenizer, device, "train")
    if not skip_valid:
        valid_recipe = getattr(config.data, "valid_recipe", None) or train_recipe
        recipe = _fitted_recipe(valid_recipe, config, tokenizer, config.loader.eval_batch_size)
        valid_loader = _UniDiscLoader(recipe, tokenizer, device, "eval")
    return train_loader, valid_loader


def _fitted_recipe(recipe_or_path: Any, config: Any, tokenizer: Any, batch_size: int) -> Recipe:
    """Loads a recipe, and replaces its settings with those that UniDisc's configuration decides."""
    recipe = Recipe.load(recipe_or_path)
    if recipe.format.name != "tokens":
        raise RecipeError(f"format: UniDisc reads the format 'tokens', not {recipe.format.name!r}")
    format_keys = dict(recipe.format) | {"img_token_shift": config.data.img_token_shift}
    _check_format(TokensOptions.parse(format_keys, "format"), config)
    packing_keys = recipe.packing.model_dump(exclude_unset=True)
    packing_keys |= {"rows": batch_size, "max_tokens": config.model.length}
    changes = {
        "tokenizer": tokenizer or recipe.tokenizer,
        "format": FormatEntry.parse(format_keys, "format"),
        "packing": PackingOptions.parse(packing_keys, "packing"),
        "fillers": "repeat",
    }
    return recipe.model_copy(update=changes)


def _check_format(options: TokensOptions, config: Any) -> None:
    """Refuses settings with which UniDisc would train wrongly without raising an error."""
    if options.pack and not config.data.require_sample_ids:
        raise RecipeError(
            "format.pack: UniDisc keeps the samples of a sequence apart only in its interleaved "
            "configuration, which sets data.require_sample_ids; use that, or set `pack: false`"
        )
    shifts = ("force_shift_raw_image_batches", "force_shift_image_batches")
    is_shifted = any(getattr(config.trainer, key, False) for key in shifts)
    if options.image and options.img_token_shift and not is_shifted:
        raise RecipeError(
            "format.image: UniDisc would take the codes of raw pictures for text ids; "
            "run it with `++trainer.force_shift_raw_image_batches=true`"
        )


class _UniDiscLoader:
    """A ``Loader`` with the attributes that UniDisc reads of a ``DataLoader``."""

    def __init__(
        self, recipe: Recipe, tokenizer: Any, device: str | torch.device, mode: Literal["train", "eval"]
    ) -> None:
        self.loader = Loader(recipe, device=device, mode=mode)
        self.tokenizer = tokenizer
        # UniDisc takes only the length of the dataset.
        self.dataset = range(sum(map(len, self.loader._schedule.sources.values())))
        self.sampler = _AllRanksState(self.loader)

    def __len__(self) -> int:
        """Returns the batches in an epoch. An endless recipe's epoch has one sequence for each row."""
        if self.loader.recipe.epochs is not None:
            return len(self.loader)
        return math.ceil(len(self.dataset) / (self.loader.recipe.packing.rows * self.loader.world_size))

    def __iter__(self) -> Iterator[Batch]:
        is_endless = self.loader.recipe.epochs is None
        for batch in islice(self.loader, len(self) if is_endless else None):
            if self.loader.mode == "train":
                self.sampler.gather()
            if "img" in batch:
                _keep_real_pictures(batch)
            yield batch


class _AllRanksState:
    """The object that UniDisc saves and restores as its sampler.

    UniDisc asks only the first rank for a state, and later gives that state to every rank. The ranks
    therefore share their positions at each batch, so that any one of them can return the state of all.
    """

    def __init__(self, loader: Loader) -> None:
        self._checkpointable = loader.checkpointable()
        self.gather()

    def gather(self) -> None:
        self._state = self._checkpointable.state_dict()

    def state_dict(self) -> dict[str, str]:
        return dict(self._state)

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        if "states" not in state:
            raise RecipeError(
                "state: the checkpoint holds the state of UniDisc's own sampler, which dali-mm cannot "
                "continue; remove its weighted_dataset_sampler_train.bin to start at the first batch"
            )
        self._checkpointable.load_state_dict(state)
        self.gather()


def _keep_real_pictures(batch: Batch) -> None:
    """Removes from ``img`` the zeros that stand for samples without a raw picture.

    UniDisc encodes every entry of ``img`` and deals the codes out to the empty slots in order, so an entry
    too many would give each later caption the wrong picture.
    """
    is_empty = batch["input_ids"][batch["modality"] == 1] == _EMPTY_SLOT
    if is_empty.any() and not is_empty.all():
        raise RecipeError(
            "sources: UniDisc cannot take stored codes and raw pictures in one batch; "
            "give it a recipe with only one of the two"
        )
    assert batch._origin is not None
    has_picture = [any(item.renders) for item in batch._origin.step.shown]
    if not any(has_picture):
        del batch["img"]
    elif not all(has_picture):
        batch["img"] = batch["img"][has_picture]
