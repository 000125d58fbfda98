"""The recipe: what to load, and how to lay it out."""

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
    ColourOptions,
    Count,
    DropoutOptions,
    ImageOptions,
    OutputOptions,
    PackingOptions,
    VideoOptions,
    ViewOptions,
)
from dali_mm.recipe.sources import SourceEntry


class FormatEntry(Options):
    """A format as the recipe holds it: the format checks the other keys when it is opened."""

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
    """A checked recipe. Make one with ``Recipe.load``."""

    sources: Annotated[tuple[SourceEntry, ...], Field(min_length=1)]
    """The data: one or more sources."""
    seed: int = 0
    """Fixes every draw. Give all ranks the same one."""
    tokenizer: Annotated[Any, BeforeValidator(_as_tokenizer)] = "bytes"
    """`bytes` (UTF-8 bytes, no download), a Hugging Face name, a folder, or in a dict a tokenizer of
    transformers."""
    format: Annotated[FormatEntry, BeforeValidator(_as_format)] = FormatEntry(name="g2vlm")
    """The shape of a batch: a format's name, or its keys beside `name`."""
    epochs: Count | None = None
    """Gives each row exactly that often. Without it the run is endless."""
    shuffle: bool = True
    """False gives rows in their files' order, as far as packing allows."""
    on_error: Literal["skip", "raise"] = "skip"
    """What a damaged row or file does."""
    error_budget: Chance = 0.5
    """Under `skip`, the share of a source's recent samples that may be damaged before the run stops."""
    accept_truncated: bool = False
    """Uses JPEG and PNG pictures that are cut short, as far as they go."""
    fillers: Literal["blank", "repeat"] = "blank"
    """What a rank gives when it has no sample for a step. `blank` has no labels and no valid depth. `repeat`
    repeats a real sample, for losses that are NaN on a blank batch."""
    packing: PackingOptions = PackingOptions()
    """How much goes into a batch."""
    views: ViewOptions = ViewOptions()
    """The frames of scenes. A step has one count and one size of them."""
    images: ImageOptions = ImageOptions()
    """The pictures of `g2vlm` and `transformers`, resized once and bicubically by Qwen2-VL's rule."""
    videos: VideoOptions = VideoOptions()
    """The videos of `g2vlm` and `transformers`."""
    colour: ColourOptions | None = ColourOptions()
    """Jitter, of views alone. `null` turns it off."""
    dropout: DropoutOptions = DropoutOptions()
    """In `g2vlm`, removes pieces of the user's turns before any pixel is read. Views stay."""
    outputs: OutputOptions = OutputOptions()
    """The type of pixels, and tensors to leave out."""

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @classmethod
    def load(cls, recipe: "str | os.PathLike[str] | Mapping[str, Any] | Recipe") -> "Recipe":
        """From a YAML or JSON file, a folder with a ``recipe.yaml``, or a dict, which is left as it is."""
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
        """Where relative paths start."""
        return self._folder

    @property
    def source_names(self) -> tuple[str, ...]:
        """A source without a name takes its path's, numbered if that is taken."""
        taken = {source.name for source in self.sources}
        names = []
        for index, source in enumerate(self.sources):
            stem = Path(source.path).stem if isinstance(source.path, Path) or is_url(source.path) else ""
            name = source.name or stem or source.kind
            while not source.name and name in taken:
                name = f"{name}-{index}"
            taken.add(name)
            names.append(name)
        return tuple(names)

    @model_validator(mode="after")
    def _sources_suit_the_run(self) -> Self:
        names = self.source_names
        if not any(source.weight for source in self.sources):
            raise ValueError("sources: some source needs a weight above 0")
        if self.packing.strategy == "balanced" and (
            self.packing.max_pixels or any(s.mandatory for s in self.sources)
        ):
            raise ValueError("packing.strategy: 'balanced' keeps neither max_pixels nor a mandatory source")
        for index, source in enumerate(self.sources):
            if names.index(names[index]) != index:
                raise ValueError(f"sources[{index}].name: another source is named {source.name!r}")
            if self.epochs is None and source.repeat != 1:
                raise ValueError(f"sources[{index}].repeat needs `epochs`; in an endless run use `weight`")
            for key in ("weight", "mandatory"):
                if self.epochs is not None and key in source.model_fields_set:
                    raise ValueError(
                        f"sources[{index}].{key} is for endless runs; with `epochs` each row comes once "
                        "an epoch, or `repeat` times"
                    )
        return self
