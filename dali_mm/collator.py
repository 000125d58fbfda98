"""``Collator``, which makes a model's batches of the rows of the user's own dataset."""

import os
import random
from collections.abc import Mapping, Sequence
from typing import Any

from dali_mm.core.batch import Batch
from dali_mm.errors import DataError, RecipeError
from dali_mm.formats.registry import open_format
from dali_mm.recipe.options import unknown
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sections import MAX_TOKENS
from dali_mm.recipe.sources import SourceOptions
from dali_mm.runtime.given_rows import GivenRows
from dali_mm.runtime.placement import Placement
from dali_mm.runtime.ranks import resolve_ranks
from dali_mm.sources.conversations.given import GivenConversations
from dali_mm.sources.conversations.source import ConversationOptions
from dali_mm.sources.open import resolve, scene_indexes
from dali_mm.sources.selection.paths import Paths
from dali_mm.text.tokenizer import load_tokenizer

_SOURCE = "rows"
_SOURCE_KEYS = ConversationOptions.model_fields.keys() - {*SourceOptions.model_fields, "split"}
_RECIPE_KEYS = {"format", "views", "images", "videos", "outputs", "accept_truncated"}


class Collator:
    """Turns a list of rows into a padded batch with labels, for ``model(**batch)``.

    It is a ``collate_fn`` for a ``DataLoader``, and a ``data_collator`` for ``Trainer`` and ``SFTTrainer``.
    The rows are those of a source of conversations. Only one thread at a time may call it.

    Args:
        model: The name or the folder of a model of transformers, or a model that was loaded from one.
        tokenizer: A tokenizer to use instead of the model's saved one, such as one with added tokens.
        max_tokens: A longer sample gets smaller pictures, and raises ``DataError`` if that is not enough. The
            default is the model's context.
        render: ``"host"`` processes pixels with CPU kernels, and ``"dali"`` with DALI's operators.
        device: The device on which tensors are delivered. In a ``DataLoader`` worker it must be the CPU.
        num_threads: The number of threads that decode, which a ``DataLoader``'s workers share. The default is
            this rank's share of the CPU cores.
        **keys: The keys of a source of conversations, such as ``media_root``, ``columns`` and ``crop``, and a
            recipe's ``format``, ``views``, ``images``, ``videos``, ``outputs`` and ``accept_truncated``.
    """

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        max_tokens: int | None = None,
        render: str = "auto",
        device: str = "cpu",
        num_threads: int | None = None,
        **keys: Any,
    ) -> None:
        self._recipe = _recipe(_location(model), tokenizer, max_tokens, keys)
        self._placement = Placement.resolve(device, render, 0, 1, num_threads)
        self._has_several_ranks = resolve_ranks(None, None, None).world_size > 1
        self._rows: GivenRows | None = self._open()

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        """Returns the batch. Raises ``DataError`` if a row cannot be used, and says which and why."""
        if isinstance(rows, Mapping | str) or not len(rows):
            raise DataError(f"a Collator takes a list of one or more rows, not {rows!r:.60}")
        if isinstance(rows[0], Mapping) and (not rows[0] or "input_ids" in rows[0]):
            raise DataError(
                "the trainer has emptied or tokenised the rows. Set remove_unused_columns=False, and for TRL "
                "also dataset_kwargs={'skip_prepare_dataset': True}"
            )
        self._rows = self._rows or self._open()
        # A DataLoader seeds this generator in each worker, and a Trainer saves it with its checkpoints.
        return self._rows.batch(rows, random.getrandbits(48))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": None}

    def _open(self) -> GivenRows:
        recipe = resolve(self._recipe)
        format_ = open_format(recipe, load_tokenizer(recipe.tokenizer, recipe.folder))
        if self._has_several_ranks:
            format_.train_on_several_ranks()
        options = recipe.source_options[_SOURCE]
        assert isinstance(options, ConversationOptions)
        parser = GivenConversations(
            options, Paths(recipe.folder, "Collator"), scene_indexes(recipe).get(_SOURCE)
        )
        return GivenRows(format_, parser.parse, self._placement, "row", _SOURCE)


def _location(model: Any) -> str:
    location = model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", None)
    if not location:
        raise RecipeError(
            "model: must be the name or the folder of a model, or a model that was loaded from one, not "
            f"{model!r:.60}. Save a processor that you have changed, and give its folder"
        )
    return os.fspath(location)


def _recipe(location: str, tokenizer: Any, max_tokens: int | None, keys: Mapping[str, Any]) -> Recipe:
    for key in keys.keys() - _SOURCE_KEYS - _RECIPE_KEYS:
        raise RecipeError(f"Collator: {unknown('key', key, sorted(_SOURCE_KEYS | _RECIPE_KEYS))}")
    source = {key: keys[key] for key in keys.keys() & _SOURCE_KEYS}
    format_keys = keys.get("format", {})
    if not isinstance(format_keys, Mapping) or "name" in format_keys:
        raise RecipeError("format: must hold keys of the format 'transformers', without its name")
    processor = {} if tokenizer is None else {"processor": location}
    return Recipe.load(
        {key: keys[key] for key in keys.keys() & _RECIPE_KEYS}
        | {
            "format": {"name": "transformers", **processor, **format_keys},
            "tokenizer": location if tokenizer is None else tokenizer,
            "packing": {"strategy": "padded", "max_tokens": max_tokens or MAX_TOKENS},
            "sources": [{"kind": "conversations", "name": _SOURCE, "path": [{}], **source}],
        }
    )
