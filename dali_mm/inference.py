"""Turns prompts into a batch with the same preprocessing that training had."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from typing_extensions import Self

from dali_mm.core.batch import Batch
from dali_mm.core.format import Format
from dali_mm.core.sample import Sample
from dali_mm.errors import DataError, Error, RecipeError
from dali_mm.formats.markup.format import Padded
from dali_mm.formats.registry import open_format
from dali_mm.formats.transformers.options import for_generation
from dali_mm.recipe.options import as_location, is_url
from dali_mm.recipe.recipe import FormatEntry, Recipe
from dali_mm.runtime.given_rows import GivenRows
from dali_mm.runtime.placement import Placement
from dali_mm.sources.conversations.given import GivenConversations
from dali_mm.sources.conversations.messages import speaker_of
from dali_mm.sources.conversations.source import ConversationOptions
from dali_mm.sources.conversations.styles import MESSAGE_KEYS
from dali_mm.sources.markup.source import MarkupOptions, MarkupParser
from dali_mm.sources.open import resolve, scene_indexes
from dali_mm.sources.rows.table import names_files
from dali_mm.sources.selection.paths import Paths
from dali_mm.storage.locations import kind_of
from dali_mm.text.tokenizer import load_tokenizer

_Prompt = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class InferenceProcessor:
    """Makes a batch from a prompt or a list of prompts.

    Under ``format: transformers``, a prompt is a row of a conversation, a list of its messages, or the user's
    text. The batch is ready for ``model.generate(**batch)``. Under ``format: padded``, a prompt is a markup
    string. Only one thread at a time may call the processor.

    Args:
        recipe: The recipe that the model was trained with. Its first source says how prompts are read and
            where the media files are. The source's rows are not opened.
        dtype: The data type of the pictures in the batch.
        padding_side: The side on which shorter prompts are padded. Generating from several prompts at once
            needs ``"left"``. That is the only side under ``format: transformers``, and under
            ``format: padded`` the default is the recipe's.
        control_tokens: Whether the text of a control token in a prompt becomes that token. In training it
            never does. Set this only if you trust every part of the prompts. It is for ``format: padded``,
            whereas ``format: transformers`` has the key ``tokens_in_text``.
        device: The device on which tensors are delivered, as for ``Loader``.
        render: Whether DALI's operators or CPU kernels process the pixels, as for ``Loader``.
        num_threads: The number of threads for each of reading, decoding and rendering, as for ``Loader``.
    """

    def __init__(
        self,
        recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe,
        *,
        dtype: torch.dtype | None = None,
        padding_side: Literal["left", "right"] | None = None,
        control_tokens: bool = False,
        device: str | torch.device = "auto",
        render: str = "auto",
        num_threads: int | None = None,
    ) -> None:
        recipe = resolve(Recipe.load(recipe))
        recipe = recipe.model_copy(update={"view_settings": {}})  # Prompts are never augmented.
        options, paths = next(iter(recipe.source_options.values())), Paths(recipe.folder, "sources[0]")
        options = options.model_copy(update={"path": _media_location(options.path, paths)})
        if recipe.format.name == "padded" and isinstance(options, MarkupOptions):
            if padding_side:
                format_entry = FormatEntry(**dict(recipe.format) | {"padding_side": padding_side})
                recipe = recipe.model_copy(update={"format": format_entry})
            self.tokenizer = load_tokenizer(recipe.tokenizer, recipe.folder)
            format_: Format = Padded(recipe, self.tokenizer, for_prompts=True, control_tokens=control_tokens)
            parser = MarkupParser(
                options.model_copy(update={"min_side": 0, "bad_element": "skip_row"}), paths
            )

            def read(row: Any, number: int) -> Sample:
                return parser.parse(row)

        elif recipe.format.name == "transformers" and isinstance(options, ConversationOptions):
            if padding_side == "right":
                raise RecipeError("padding_side: format 'transformers' pads prompts on the left")
            if control_tokens:
                raise RecipeError(
                    "control_tokens: for format 'transformers', list them in format.tokens_in_text"
                )
            recipe = for_generation(recipe)
            self.tokenizer = load_tokenizer(recipe.tokenizer, recipe.folder)
            format_ = open_format(recipe, self.tokenizer)
            read = GivenConversations(options, paths, scene_indexes(recipe).get(recipe.source_names[0])).parse
        else:
            raise RecipeError(
                "format: InferenceProcessor needs format 'padded' and a source of kind 'markup', or format "
                "'transformers' and a source of kind 'conversations'"
            )
        placement = Placement.resolve(device, render, 0, 1, num_threads)
        self._rows, self._dtype = GivenRows(format_, read, placement, "prompt", "prompts"), dtype
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the threads and frees the pipelines. Batches that were already returned stay valid."""
        self._is_closed = True
        self._rows.close()

    def __call__(self, prompts: _Prompt | Sequence[_Prompt]) -> Batch:
        """Returns a batch with one sequence for each prompt.

        Raises ``DataError`` if a prompt is over a limit or has an element that cannot be used.
        """
        if self._is_closed:
            raise Error("this InferenceProcessor is closed")
        listed: list[Any] = [prompts] if _is_one_prompt(prompts) else list(prompts)
        if not listed:
            raise DataError("there is no prompt, because the list of prompts is empty")
        batch = self._rows.batch(listed)
        return batch if self._dtype is None else batch.to(self._dtype)


def _is_one_prompt(prompts: Any) -> bool:
    """Returns whether the argument is anything but a list of prompts, such as the messages of one prompt."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return True
    first = prompts[0] if isinstance(prompts, Sequence) and prompts else None
    return (
        isinstance(first, Mapping) and speaker_of(first) is not None and first.keys().isdisjoint(MESSAGE_KEYS)
    )


def _media_location(path: Any, paths: Paths) -> Any:
    """Returns the location from which the media files of prompts are looked up, or None.

    That is the location of the source's rows, or their folder if the file of rows no longer exists.
    """
    if isinstance(path, list | tuple) and names_files(path, paths):
        path = as_location(path[0])
    if isinstance(path, Path):
        path = paths.folder / path.expanduser()
        return next((location for location in (path, path.parent) if location.exists()), None)
    return path if is_url(path) and kind_of(path) else None
