"""The recipe, which says what data to load and how to lay it out in batches."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator
from typing_extensions import Self

from dali_mm.recipe.files import read_recipe_file, recipe_file_at
from dali_mm.recipe.options import Options, is_url
from dali_mm.recipe.sections import (
    Chance,
    Count,
    DropoutOptions,
    ImageOptions,
    OutputOptions,
    PackingOptions,
    VideoOptions,
)
from dali_mm.recipe.sources import SourceEntry
from dali_mm.recipe.views import ColourOptions, ViewOptions


class FormatEntry(Options):
    """The ``format`` section of a recipe.

    The format itself checks all keys but ``name`` when it is opened.
    """

    model_config = ConfigDict(extra="allow")

    name: str


def _as_format(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _as_tokenizer(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "encode"):
        raise ValueError(f"must be a name, a folder or a tokenizer of transformers, not {value!r:.60}")
    return value


class Recipe(Options):
    """A validated recipe. Make one with ``Recipe.load``."""

    sources: Annotated[tuple[SourceEntry, ...], Field(min_length=1)]
    """The datasets to read. A recipe needs at least one source."""
    seed: int = 0
    """The seed of every random choice, such as shuffling and augmentation. Give all ranks the same seed."""
    tokenizer: Annotated[Any, BeforeValidator(_as_tokenizer)] = "bytes"
    """A Hugging Face name, a folder, or `bytes`, a stand-in for trying a recipe out that needs no download. A
    recipe that is a Python dict may also hold a tokenizer object of transformers. A format that writes text
    needs this key."""
    format: Annotated[FormatEntry, BeforeValidator(_as_format)] = FormatEntry(name="g2vlm")
    """The format decides which keys and shapes a batch has. Give the format's name, or a mapping with `name`
    and the format's own keys."""
    epochs: Count | None = None
    """The number of epochs. The run is then finite, and gives each row exactly this many times. Without this
    key the run is endless."""
    weigh_by: Literal["samples", "tokens", "labels"] = "samples"
    """What the sources' weights are shares of: `samples`, all `tokens`, or the tokens that have `labels`."""
    shuffle: bool = True
    """Whether the rows are shuffled. If false, rows come in the order of their files, as far as packing
    allows."""
    on_error: Literal["skip", "raise"] = "skip"
    """What happens when a row or file is damaged. `skip` leaves it out and counts it, and `raise` stops the
    run with an error."""
    error_budget: Chance = 0.1
    """The run stops when it loses more than this fraction of a source, to damage or to the limits of
    `packing`."""
    accept_truncated: bool = False
    """Whether truncated JPEG and PNG files are decoded as far as their data goes. Otherwise they count as
    damaged."""
    fillers: Literal["blank", "repeat"] | None = None
    """The kind of batch that a rank gives when it has no sample for a step. A `blank` batch has no labels and
    no valid depth, and is the default in the format `transformers`. `repeat` repeats a real sample, and is
    the default in the other built-in formats, whose trainers' losses can be NaN on a blank batch."""
    packing: PackingOptions = PackingOptions()
    """The limits on how much goes into a batch, and how samples are packed into sequences."""
    views: ViewOptions = ViewOptions()
    """How frames of a scene are chosen, cropped and resized to become views. All scenes of a step have the
    same number of views and the same view size."""
    images: ImageOptions = ImageOptions()
    """The size of pictures in the formats `g2vlm` and `transformers`. Each picture is resized once, with a
    bicubic filter, by Qwen2-VL's rule."""
    videos: VideoOptions = VideoOptions()
    """How video frames are sampled and resized in the formats `g2vlm` and `transformers`."""
    colour: ColourOptions | None = ColourOptions()
    """Colour augmentation. It applies to the views of scenes, and to the pictures of a source of
    conversations that has the key `colour`. `null` turns it off for views."""
    dropout: DropoutOptions = DropoutOptions()
    """In the format `g2vlm`, randomly removes text and pictures from the user's turns before any pixel is
    read. Views are never removed."""
    outputs: OutputOptions = OutputOptions()
    """The data type of pixels, and the tensors to leave out of a batch."""

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @classmethod
    def load(cls, recipe: "str | os.PathLike[str] | Mapping[str, Any] | Recipe") -> "Recipe":
        """Returns the recipe from a YAML or JSON file, a folder with a ``recipe.yaml``, or a dict.

        A dict is not modified, and a ``Recipe`` is returned as it is.
        """
        if isinstance(recipe, Recipe):
            return recipe
        if not isinstance(recipe, str | os.PathLike):
            return cls.parse(recipe, "recipe")
        path = recipe_file_at(recipe)
        loaded = cls.parse(read_recipe_file(path), str(path))
        loaded._folder = path.absolute().parent
        return loaded

    @property
    def folder(self) -> Path:
        """The folder that relative paths start from: the recipe file's, or else the working directory."""
        return self._folder

    @property
    def source_names(self) -> tuple[str, ...]:
        """The name of each source.

        A source without a ``name`` is named after the stem of its path, or else after its kind. If that name
        is already in use, the source's index is appended.
        """
        used_names = {source.name for source in self.sources}
        names = []
        for index, source in enumerate(self.sources):
            stem = Path(source.path).stem if isinstance(source.path, Path) or is_url(source.path) else ""
            name = source.name or stem or source.kind
            while not source.name and name in used_names:
                name = f"{name}-{index}"
            used_names.add(name)
            names.append(name)
        return tuple(names)

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        names = self.source_names
        steps = {step for source in self.sources if isinstance(source.weight, dict) for step in source.weight}
        for step in sorted(steps) or [0]:
            if not any(source.weight_at(step, 1.0) for source in self.sources):
                raise ValueError(
                    f"sources: some source needs a weight above 0{f' at step {step}' * bool(steps)}"
                )
        if self.epochs is not None and self.weigh_by != "samples":
            raise ValueError("weigh_by is for endless runs; with `epochs` each row is used once per epoch")
        if self.packing.strategy == "balanced" and (
            self.packing.max_pixels or any(source.mandatory for source in self.sources)
        ):
            raise ValueError(
                "packing.strategy: 'balanced' supports neither max_pixels nor a mandatory source"
            )
        for index, source in enumerate(self.sources):
            if names.index(names[index]) != index:
                raise ValueError(f"sources[{index}].name: another source is named {source.name!r}")
            if self.epochs is None and source.repeat != 1:
                raise ValueError(f"sources[{index}].repeat needs `epochs`; in an endless run use `weight`")
            for key in ("weight", "mandatory"):
                if self.epochs is not None and key in source.model_fields_set:
                    raise ValueError(
                        f"sources[{index}].{key} is for endless runs; with `epochs` each row is used "
                        "once per epoch, or `repeat` times"
                    )
        return self
