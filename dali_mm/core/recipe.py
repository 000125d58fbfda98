"""The recipe: what to load, and how to lay it out."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from dali_mm.core.options import Data, Options, is_url
from dali_mm.core.recipe_file import read_recipe_file
from dali_mm.errors import RecipeError


def _as_range(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError(f"a range is [least, greatest], not {list(ends)}")
    return ends


_End = TypeVar("_End")
Range = Annotated[tuple[_End, _End], BeforeValidator(_as_range), AfterValidator(_rising)]
Count = Annotated[int, Field(ge=1)]
Side = Annotated[int, Field(ge=1, le=8192)]
Chance = Annotated[float, Field(ge=0, le=1)]
Strength = Annotated[float, Field(ge=0, le=100)]


class PackingOptions(Options):
    max_tokens: Annotated[int, Field(ge=1, le=2**22)] | None = None
    max_sample_tokens: Count | None = None
    max_images: Annotated[int, Field(ge=1, le=2**16)] | None = None
    max_sample_images: Annotated[int, Field(ge=0)] | None = None
    max_pixels: Count | None = None
    rows: Annotated[int, Field(ge=1, le=2**16)] = 1
    attention: Literal["flex", "dense"] = "flex"
    too_long: Literal["skip", "shrink"] = "skip"
    strategy: Literal["tight", "balanced"] = "tight"
    window: Annotated[int, Field(ge=1, le=4096)] = 8
    spare_bags: Annotated[int, Field(ge=0, le=4096)] = 5


class ViewOptions(Options):
    size: Side = 518
    count: Range[Count] = (2, 24)
    aspect: Range[Annotated[float, Field(ge=0.1, le=10)]] = (0.5, 1.2)
    framing: Literal["pi3", "vggt", "centre"] = "pi3"
    turn_portraits: bool = False
    sampler: Literal["mixed", "global", "window", "stratified", "nearby", "ranked", "pose_rank"] = "mixed"
    pool_ratio: Annotated[float, Field(gt=0, le=1e6)] = 2.0
    pool_size: Count | None = None

    @model_validator(mode="after")
    def _only_vggt_turns(self) -> Self:
        if self.turn_portraits and self.framing != "vggt":
            raise ValueError(f"turn_portraits needs framing 'vggt', not {self.framing!r}")
        return self


class ImageOptions(Options):
    min_pixels: Count = 3136
    max_pixels: Count = 1003520
    size: Annotated[tuple[Side, Side], BeforeValidator(_as_range)] | None = None

    @model_validator(mode="after")
    def _limits_rise(self) -> Self:
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


class VideoOptions(Options):
    fps: Annotated[float, Field(gt=0, le=1000)] | None = 2.0
    frames: Range[Count] = (4, 768)
    sampling: Literal["even", "random"] = "even"
    min_pixels: Count | None = None
    max_pixels: Count | None = None

    @model_validator(mode="after")
    def _limits_rise(self) -> Self:
        if self.max_pixels and (self.min_pixels or 0) > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


class ColourOptions(Options):
    brightness: Strength = 0.5
    contrast: Strength = 0.5
    saturation: Strength = 0.5
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    probability: Chance = 0.9
    grey: Chance = 0.05
    shared: Chance = 0.7
    gamma: Range[Annotated[float, Field(ge=0.1, le=10)]] = (1.0, 1.0)
    blur: Chance = 0.0
    blur_sigma: Range[Annotated[float, Field(ge=0.01, le=4)]] = (0.1, 1.0)


class DropoutOptions(Options):
    text: Chance = 0.0
    images: Chance = 0.0


class OutputOptions(Options):
    pixels: Literal["float32", "float16", "bfloat16", "uint8"] = "float32"
    omit: Annotated[
        tuple[Literal["depth", "mask", "points", "camera_points"], ...],
        BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
    ] = ()

    @property
    def geometry(self) -> tuple[str, ...]:
        """What the graph makes of depth. With none of them, no depth file is read."""
        return tuple(name for name in ("depth", "mask", "points") if name not in self.omit)


class SourceOptions(Options):
    """The keys that every source has. Each kind adds its own in a subclass."""

    kind: str
    path: Data
    name: str = ""
    weight: Annotated[float, Field(ge=0)] | Literal["size"] = 1.0
    mandatory: bool = False
    repeat: Count = 1
    limit: Count | None = None
    subset: Literal["first", "random"] = "first"


class SourceEntry(SourceOptions):
    """A source as the recipe holds it: its kind checks the other keys when it is opened."""

    model_config = ConfigDict(extra="allow")

    path: Data = None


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
    seed: int = 0
    tokenizer: Annotated[Any, BeforeValidator(_as_tokenizer)] = "bytes"
    format: Annotated[FormatEntry, BeforeValidator(_as_format)] = FormatEntry(name="g2vlm")
    epochs: Count | None = None
    shuffle: bool = True
    on_error: Literal["skip", "raise"] = "skip"
    accept_truncated: bool = False
    packing: PackingOptions = PackingOptions()
    views: ViewOptions = ViewOptions()
    images: ImageOptions = ImageOptions()
    videos: VideoOptions = VideoOptions()
    colour: ColourOptions | None = ColourOptions()
    dropout: DropoutOptions = DropoutOptions()
    outputs: OutputOptions = OutputOptions()

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @classmethod
    def load(cls, recipe: "str | os.PathLike[str] | Mapping[str, Any] | Recipe") -> "Recipe":
        """From a YAML or JSON file, or from a dict, which is left as it is."""
        if isinstance(recipe, Recipe):
            return recipe
        if not isinstance(recipe, str | os.PathLike):
            return cls.parse(recipe, "recipe")
        path = Path(os.path.expanduser(recipe))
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

    def weights(self, rows: Sequence[int]) -> list[float]:
        """Each source's claim on the samples, given how many rows each has."""
        pairs = list(zip(self.sources, rows, strict=True))
        if self.epochs is not None:
            return [source.repeat * count for source, count in pairs]
        return [count / sum(rows) if source.weight == "size" else source.weight for source, count in pairs]

    def refuse(self, *keys: str) -> None:
        """Raises for any of these dotted keys that is off its default, since the format would ignore it."""
        for key in keys:
            section, _, name = key.partition(".")
            options = getattr(self, section)
            if getattr(options, name) != type(options).model_fields[name].default:
                raise RecipeError(f"{key}: format {self.format.name!r} has no use for it")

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
