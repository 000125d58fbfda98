"""The recipe: what to load, and how to lay it out."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator
from typing_extensions import Self

from dali_mm.core.options import Data, Options, as_several, is_url
from dali_mm.core.recipe_file import read_recipe_file, recipe_file_at

MAX_SIDE, MAX_TOKENS = 8192, 2**22


def _as_range(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError(f"a range is [least, greatest], not {list(ends)}")
    return ends


_End = TypeVar("_End")
Range = Annotated[tuple[_End, _End], BeforeValidator(_as_range), AfterValidator(_rising)]
Count = Annotated[int, Field(ge=1)]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Chance = Annotated[float, Field(ge=0, le=1)]
Strength = Annotated[float, Field(ge=0, le=100)]


class PackingOptions(Options):
    max_tokens: Length | None = None
    """A row's budget, never exceeded. By default 36864; 4096 for `nanovlm`, 32768 for `padded`."""
    max_sample_tokens: Count | None = None
    """The longest sample, by default `max_tokens`. View counts are drawn to fit it."""
    max_images: Annotated[int, Field(ge=1, le=2**16)] | None = None
    """Pictures in a packed row (18 for `nanovlm`); for `views`, the images of a step (48). Not for
    `g2vlm`."""
    max_sample_images: Annotated[int, Field(ge=0)] | None = None
    """Pictures in a sample (4 for `nanovlm`)."""
    max_pixels: Count | None = None
    """Pixels in all pictures and clips of a step."""
    rows: Annotated[int, Field(ge=1, le=2**16)] = 1
    """Rows in a batch. Not for `g2vlm` or `views`."""
    attention: Literal["flex", "dense"] = "flex"
    """In `g2vlm`: `flex` gives split lengths, `dense` a mask for each sample."""
    too_long: Literal["skip", "shrink"] = "skip"
    """For a sample over the limit on tokens or pixels."""
    strategy: Literal["tight", "balanced"] = "tight"
    """`balanced` is nanoVLM's. For `transformers`, `nanovlm` and packed `tokens`."""
    window: Annotated[int, Field(ge=1, le=4096)] = 8
    """With `balanced`: nanoVLM's `num_of_sequences`."""
    spare_bags: Annotated[int, Field(ge=0, le=4096)] = 5
    """With `balanced`: nanoVLM's `delta`."""

    @model_validator(mode="after")
    def _keys_have_a_use(self) -> Self:
        return self._only_with(self.strategy == "balanced", "strategy 'balanced'", "window", "spare_bags")


class ViewOptions(Options):
    size: Side = 518
    """The width, a multiple of the patch."""
    count: Range[Count] = (2, 24)
    """Views of each scene."""
    area: Range[Annotated[int, Field(ge=1, le=MAX_SIDE**2)]] | None = None
    """The number of pixels in a view. With it, each step's size is drawn from all multiples of the patch that
    have such an area and `aspect`, and `size` applies only to `scene_qa` rows."""
    aspect: Range[Annotated[float, Field(ge=0.1, le=10)]] = (0.5, 1.2)
    """Height over width. The height is rounded down to a multiple of the patch."""
    framing: Literal["pi3", "vggt", "centre"] = "pi3"
    """How a view is cut from its frame."""
    turn_portraits: bool = False
    """With `vggt`: half of the portrait frames are turned by 90 degrees, either way, with K and pose."""
    sampler: Literal["mixed", "global", "window", "stratified", "nearby", "ranked", "pose_rank"] = "mixed"
    """How frames are chosen."""
    pool_ratio: Annotated[float, Field(gt=0, le=1e6)] = 2.0
    """The pool of the last three samplers, in view counts."""
    pool_size: Count | None = None
    """That pool, in frames."""

    in_evaluation: ClassVar = {"framing": "centre", "turn_portraits": False}

    @model_validator(mode="after")
    def _keys_have_a_use(self) -> Self:
        has_pool = self.sampler in ("nearby", "ranked", "pose_rank")
        self._only_with(has_pool, "sampler 'nearby', 'ranked' or 'pose_rank'", "pool_ratio", "pool_size")
        return self._only_with(self.framing == "vggt", "framing 'vggt'", "turn_portraits")


class ImageOptions(Options):
    min_pixels: Count = 3136
    """The least area."""
    max_pixels: Count = 1003520
    """The greatest area."""
    size: Annotated[tuple[Side, Side], BeforeValidator(_as_range)] | None = None
    """`[height, width]` that stands in for each picture's own. It is rounded and limited likewise."""

    @model_validator(mode="after")
    def _limits_rise(self) -> Self:
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


class VideoOptions(Options):
    fps: Annotated[float, Field(gt=0, le=1000)] | None = 2.0
    """Frames for each second. With `null`, the count is drawn from `frames`."""
    frames: Range[Count] = (4, 768)
    """Limits on the count. A video with fewer gives all that it has."""
    sampling: Literal["even", "random"] = "even"
    """`random` draws within each of equal periods."""
    min_pixels: Count | None = None
    """Of a frame. By default the processor's; in `g2vlm`, that of `images`."""
    max_pixels: Count | None = None
    """Likewise. `images.size` overrides both."""

    in_evaluation: ClassVar = {"sampling": "even"}

    @model_validator(mode="after")
    def _limits_rise(self) -> Self:
        if self.max_pixels and (self.min_pixels or 0) > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


class ColourOptions(Options):
    brightness: Strength = 0.5
    """A factor within this of 1."""
    contrast: Strength = 0.5
    """Likewise."""
    saturation: Strength = 0.5
    """Likewise."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """A shift of the HSV hue, in turns."""
    probability: Chance = 0.9
    """The chance of those four, in a random order and clamped after each, as in torchvision."""
    grey: Chance = 0.05
    """The chance of grey, afterwards."""
    shared: Chance = 0.7
    """The chance that one draw serves all views of a step."""
    gamma: Range[Annotated[float, Field(ge=0.1, le=10)]] = (1.0, 1.0)
    """The exponent, applied before the four."""
    blur: Chance = 0.0
    """The chance of a Gaussian blur. It comes first, or last in a recipe with `jpeg`."""
    blur_sigma: Range[Annotated[float, Field(ge=0.01, le=4)]] = (0.1, 1.0)
    """In pixels."""
    jpeg: Chance = 0.0
    """The chance that a view gets the artefacts of JPEG compression. They come after the jitter."""
    jpeg_quality: Range[Annotated[int, Field(ge=1, le=100)]] = (20, 99)
    """The quality of that compression is drawn from this range."""


class DropoutOptions(Options):
    text: Chance = 0.0
    """The chance that a run of text is removed."""
    images: Chance = 0.0
    """The chance that a picture is removed. It leaves one unused position."""


_GEOMETRY = ("depth", "mask", "points")


class OutputOptions(Options):
    pixels: Literal["float32", "float16", "bfloat16", "uint8"] = "float32"
    """Of views, pictures and clips. `uint8` is from 0 to 255, and not normalised."""
    omit: Annotated[
        tuple[Literal["depth", "mask", "points", "cam_points"], ...],
        BeforeValidator(as_several),
    ] = ()
    """`cam_points` also goes with `depth`. Without the first three, no depth file is read."""

    @property
    def geometry(self) -> tuple[str, ...]:
        """What the graph makes of depth. With none of them, no depth file is read."""
        return tuple([name for name in _GEOMETRY if name not in self.omit]) if self.omit else _GEOMETRY


class CommonSourceKeys(Options):
    """The keys of a source that a recipe checks without knowing the source's kind."""

    kind: str
    """One of those below, or a registered one."""
    path: Data
    """A file, a folder or a prepared folder; or a pattern or a list of them. Rows may also lie at a URL, and
    a recipe that is a dict may hold the rows themselves, as a list or a dataset."""
    name: str = ""
    """Names it in `batch.samples` and `stats()`, and seeds its order. By default the path's stem."""
    weight: Annotated[float, Field(ge=0)] | Literal["size"] = 1.0
    """In an endless run: its share of the samples. `size` is its share of all rows; 0 is only when
    mandatory."""
    mandatory: bool = False
    """In an endless run: every step is planned with a sample of it, even if that bends the weights."""
    repeat: Count = 1
    """In a finite run: how often an epoch gives each row."""
    limit: Count | None = None
    """Uses only that many of the rows that are not held out."""
    subset: Literal["first", "random"] = "first"
    """Which ones. A `random` subset is the same for every seed."""

    @model_validator(mode="after")
    def _keys_have_a_use(self) -> Self:
        return self._only_with(self.limit is not None, "limit", "subset")

    @property
    def has_urls(self) -> bool:
        values = [value for _, value in self]
        values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
        values += self.path[:1] if isinstance(self.path, list | tuple) else ()
        return any(map(is_url, values))


def _as_holdout(value: Any) -> Any:
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 1
    if not (is_count or (isinstance(value, float) and 0 < value < 1)):
        raise ValueError(f"must be a number of rows, or a fraction between 0 and 1, not {value!r:.60}")
    return value


class SourceOptions(CommonSourceKeys):
    """The keys that every source has. Each kind adds its own in a subclass."""

    holdout: Annotated[int | float, BeforeValidator(_as_holdout)] | None = None
    """A number of rows, or a fraction of them, that training never sees and `mode="eval"` gives. The choice
    depends only on the data, and a scene is held out whole."""


class SourceEntry(CommonSourceKeys):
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
