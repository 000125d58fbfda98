"""The sections of a recipe, such as ``packing`` and ``views``."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from typing_extensions import Self

from dali_mm.recipe.options import Options, as_several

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
