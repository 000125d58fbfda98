"""Prompts to a batch, by the preprocessing that training had."""

import os
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from typing_extensions import Self

from dali_mm.core.batch import Batch
from dali_mm.core.options import as_place, is_url
from dali_mm.core.recipe import FormatEntry, Recipe
from dali_mm.core.sample import SampleId
from dali_mm.core.step import Item, Position, Step
from dali_mm.core.threads import Workers
from dali_mm.errors import DataError, Error, RecipeError
from dali_mm.graph.jobs import read_jobs, reading_groups, rendered
from dali_mm.packer.formats.padded import Padded
from dali_mm.plan.items import Items
from dali_mm.runtime.engine import open_renderer
from dali_mm.runtime.placement import Placement
from dali_mm.sources import source_options
from dali_mm.sources.markup import MarkupOptions, MarkupParser
from dali_mm.sources.paths import Paths
from dali_mm.sources.rows.table import names_files
from dali_mm.storage.places import kind_of
from dali_mm.text.tokenizer import load_tokenizer


class InferenceProcessor:
    """Call it with a markup string, or a list of them. For one thread at a time.

    Args:
        recipe: The recipe of ``format: padded`` that the model was trained with. Its first source says where
            media lie and which frames are taken. Its rows are not opened.
        dtype: Of the pictures.
        padding_side: By default the recipe's. Generating from several prompts at once needs ``"left"``.
        control_tokens: Whether their spellings in a prompt count as control tokens. In training they do not.
            Set it only for prompts in which no part comes from someone else.
        device: As for ``Loader``; likewise ``render`` and ``num_threads``.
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
        recipe = Recipe.load(recipe)
        options = source_options(recipe)[0]
        if recipe.format.name != "padded" or not isinstance(options, MarkupOptions):
            raise RecipeError(
                "format: InferenceProcessor needs format 'padded' and a source of kind 'markup'"
            )
        if padding_side:
            format_ = FormatEntry(**dict(recipe.format) | {"padding_side": padding_side})
            recipe = recipe.model_copy(update={"format": format_})
        self.tokenizer = load_tokenizer(recipe.tokenizer, recipe.folder)
        self._format = Padded(recipe, self.tokenizer, for_prompts=True, control_tokens=control_tokens)
        self._items = Items(recipe, self._format, 0)
        for_prompts = {"path": _beside_rows(options.path, recipe), "min_side": 0, "bad_element": "skip_row"}
        self._parser = MarkupParser(
            options.model_copy(update=for_prompts), Paths(recipe.folder, "sources[0]")
        )
        self._placement = placement = Placement.resolve(device, render, 0, 1, num_threads)
        self._dtype, self._accepts_truncated = dtype, recipe.accept_truncated
        self._pool = Workers(placement.threads, "worker")
        self._stop = weakref.finalize(self, self._pool.shutdown, wait=False)
        self._renderer = open_renderer(recipe, placement, self._pool, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()
        self._pool.shutdown()
        self._renderer.close()

    def __call__(self, prompts: str | Sequence[str]) -> Batch:
        """Raises ``DataError`` for a prompt that is over a limit or has an element that cannot be used."""
        if not self._stop.alive:
            raise Error("this InferenceProcessor is closed")
        items = [self._item(*pair) for pair in enumerate([prompts] if isinstance(prompts, str) else prompts)]
        if not items:
            raise DataError("there is no prompt")
        step = Step(0, None, tuple(items), (), Position.start(0))
        groups = [group for item in items for group in reading_groups(list(item.renders))]
        read = self._pool.in_order(partial(read_jobs, accept_truncated=self._accepts_truncated), groups)
        jobs = {job.render: job for own in read for job in own}
        pixels = rendered(self._renderer, [jobs[render] for render in step.renders])
        entries = self._format.collate(step, pixels, self._placement.device)
        batch = Batch(entries, [item.id for item in items])
        return batch if self._dtype is None else batch.to(self._dtype)

    def _item(self, number: int, prompt: str) -> Item:
        try:
            sample, id_ = self._parser.parse(prompt), SampleId("prompts", 0, number)
            return self._items.lay_out(sample, id_, number, 0).item._replace(row=number)
        except DataError as error:
            raise DataError(f"prompt {number}: {error}", error.reason) from error.__cause__


def _beside_rows(path: Any, recipe: Recipe) -> Any:
    """The rows, or their folder if only that is left, since media are looked for there."""
    if isinstance(path, list | tuple) and names_files(path, Paths(recipe.folder, "sources[0]")):
        path = as_place(path[0])
    if isinstance(path, Path):
        path = recipe.folder / path.expanduser()
        return next((place for place in (path, path.parent) if place.exists()), None)
    return path if is_url(path) and kind_of(path) else None
