"""Turns prompts into a batch with the same preprocessing that training had."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from typing_extensions import Self

from dali_mm.core.batch import Batch
from dali_mm.core.pixels import Pixels
from dali_mm.core.position import Position
from dali_mm.core.sample import SampleId
from dali_mm.core.step import FramedStep, Item, PlannedStep
from dali_mm.errors import DataError, Error, RecipeError
from dali_mm.formats.padded.format import Padded
from dali_mm.plan.framer import Framer
from dali_mm.plan.items import ItemBuilder
from dali_mm.recipe.options import as_location, is_url
from dali_mm.recipe.recipe import FormatEntry, Recipe
from dali_mm.runtime.batch_maker import BatchMaker, collate_step
from dali_mm.runtime.engine import Engine
from dali_mm.runtime.placement import Placement
from dali_mm.sources import source_options
from dali_mm.sources.markup import MarkupOptions, MarkupParser
from dali_mm.sources.paths import Paths
from dali_mm.sources.rows.table import names_files
from dali_mm.storage.locations import kind_of
from dali_mm.text.tokenizer import load_tokenizer

_SOURCE = "prompts"


class InferenceProcessor:
    """Makes a batch from a markup string or a list of them.

    Only one thread at a time may call the processor.

    Args:
        recipe: The recipe with ``format: padded`` that the model was trained with. Its first source says
            where the media files are and which video frames are taken. The source's rows are not opened.
        dtype: The data type of the pictures in the batch.
        padding_side: The side on which shorter prompts are padded. The default is the recipe's. Generating
            from several prompts at once needs ``"left"``.
        control_tokens: Whether the text of a control token in a prompt becomes that token. In training it
            never does. Set this only if you trust every part of the prompts.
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
        recipe = Recipe.load(recipe).model_copy(update={"on_error": "raise"})
        options = source_options(recipe)[0]
        if recipe.format.name != "padded" or not isinstance(options, MarkupOptions):
            raise RecipeError(
                "format: InferenceProcessor needs format 'padded' and a source of kind 'markup'"
            )
        if padding_side:
            format_entry = FormatEntry(**dict(recipe.format) | {"padding_side": padding_side})
            recipe = recipe.model_copy(update={"format": format_entry})
        self.tokenizer = load_tokenizer(recipe.tokenizer, recipe.folder)
        format_ = Padded(recipe, self.tokenizer, for_prompts=True, control_tokens=control_tokens)
        self._items, self._dtype = ItemBuilder(recipe, format_), dtype
        paths = Paths(recipe.folder, "sources[0]")
        prompt_options = {
            "path": _media_location(options.path, paths),
            "min_side": 0,
            "bad_element": "skip_row",
        }
        self._parser = MarkupParser(options.model_copy(update=prompt_options), paths)
        self._format, self._placement = format_, Placement.resolve(device, render, 0, 1, num_threads)
        self._open_engine()

    def _open_engine(self) -> None:
        format_, device = self._format, self._placement.device

        def batch_of(step: FramedStep, pixels: Pixels) -> Batch | None:
            return collate_step(format_, step, pixels, device) if step.items else None

        # A damaged file raises at once, so the engine never needs the number of prompts.
        self._engine = Engine(
            format_.recipe,
            Framer(format_.recipe, format_, rank=0),
            {_SOURCE: 0},
            BatchMaker(format_, self._placement, batch_of, 1),
            threads=self._placement.threads,
            prefetch=1,
        )
        self._process = os.getpid()
        self._close = weakref.finalize(self, self._engine.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the threads and frees the pipelines. Batches that were already returned stay valid."""
        self._close()

    def __call__(self, prompts: str | Sequence[str]) -> Batch:
        """Returns a batch with one sequence for each prompt.

        Raises ``DataError`` if a prompt is over a limit or has an element that cannot be used.
        """
        if not self._close.alive:
            raise Error("this InferenceProcessor is closed")
        if os.getpid() != self._process:
            self._open_engine()  # A forked child does not have its parent's threads.
        texts = [prompts] if isinstance(prompts, str) else prompts
        items = tuple(self._item(number, text) for number, text in enumerate(texts))
        if not items:
            raise DataError("there is no prompt, because the list of prompts is empty")
        step = PlannedStep(0, None, items, (), Position.start(0))
        try:
            _, batch = self._engine.next(lambda fetchers: iter([step]))
        except DataError as error:
            message = str(error).replace(f"source {_SOURCE!r}, row", "prompt", 1)
            raise DataError(message, error.reason) from error.__cause__
        finally:
            self._engine.stop()
        assert batch is not None
        return batch if self._dtype is None else batch.to(self._dtype)

    def _item(self, number: int, prompt: str) -> Item:
        try:
            waiting = self._items.build(self._parser.parse(prompt), SampleId(_SOURCE, 0, number), number)
        except DataError as error:
            raise DataError(f"prompt {number}: {error}", error.reason) from error.__cause__
        return waiting.item._replace(sequence=number)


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
