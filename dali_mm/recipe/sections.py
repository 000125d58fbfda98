"""The sections of a recipe, such as ``packing`` and ``images``."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from typing_extensions import Self, TypedDict

from dali_mm.recipe.options import Options, as_several
from dali_mm.recipe.rasters import RasterName

MAX_SIDE, MAX_TOKENS = 8192, 2**22


def _as_range(value: Any) -> Any:
    return (value, value) if isinstance(value, int | float) else value


def _check_range_order(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError(f"a range is [least, greatest], not {list(ends)}")
    return ends


_End = TypeVar("_End")
Range = Annotated[tuple[_End, _End], BeforeValidator(_as_range), AfterValidator(_check_range_order)]
"""A pair ``[least, greatest]``. A single number stands for both ends."""
Count = Annotated[int, Field(ge=1)]
"""A whole number of at least 1."""
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
"""The length of an image's side, in pixels."""


class Sides(TypedDict):
    """A size in pixels."""

    width: Side
    height: Side


def sides(*order: str) -> Any:
    """Returns the validator that turns ``{width, height}`` into a pair in this order, which it also takes."""

    def as_pair(size: Any) -> Any:
        if not isinstance(size, Mapping):
            return size
        if size.keys() != {"width", "height"}:
            raise ValueError(f"must have the keys width and height, not {size!r:.80}")
        return tuple(size[key] for key in order)

    return BeforeValidator(as_pair, json_schema_input_type=Sides | tuple[Side, Side])


Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
"""The length of a sequence, in tokens."""
Chance = Annotated[float, Field(ge=0, le=1)]
"""A probability or a fraction, from 0 to 1."""
Strength = Annotated[float, Field(ge=0, le=100)]


_Positive = Annotated[float, Field(gt=0)]


class WorkOptions(Options):
    """The key ``packing.work``, which says what a sample costs to train on. The unit is a token of text."""

    attention_tokens: _Positive = 45_000
    """The length of a sample at which attention doubles its cost."""
    picture_pixels: _Positive = 950
    """The number of pixels of a picture that cost its encoder as much as a token costs the language model."""
    view_pixels: _Positive = 2000
    """The same for the encoder of views."""
    attention_pixels: _Positive = 12_000_000
    """The area of a picture or a tile at which the encoder's attention doubles its cost."""


class PackingOptions(Options):
    """The ``packing`` section of a recipe, which limits how much goes into a batch."""

    max_tokens: Length | None = None
    """The maximum number of tokens in a sequence. The default is 36864 for the format `g2vlm`, 32768 for
    `padded`, and 4096 for `transformers` and `nanovlm`."""
    max_sample_tokens: Count | None = None
    """The maximum number of tokens in one sample. The default is `max_tokens`, or in the format
    `transformers` the model's context if that is shorter. The number of views of a scene is drawn so that the
    scene fits this limit."""
    max_images: Annotated[int, Field(ge=1, le=2**16)] | None = None
    """The maximum number of pictures in a packed sequence (18 by default for the format `nanovlm`). For the
    format `views`, it is the maximum number of images in a step (48 by default). The format `g2vlm` does not
    take this key."""
    max_sample_images: Annotated[int, Field(ge=0)] | None = None
    """The maximum number of pictures in one sample (4 by default for the format `nanovlm`)."""
    max_pixels: Count | None = None
    """The maximum total number of pixels in all pictures and video frames of a batch."""
    rows: Annotated[int, Field(ge=1, le=2**16)] = 1
    """The number of sequences in a batch. The formats `g2vlm` and `views` do not take this key. If the format
    `transformers` pads its batches and this key is not set, a batch has as many samples as fit in
    `max_tokens` together with their padding."""
    attention: Literal["flex", "dense"] = "flex"
    """How the format `g2vlm` describes attention. `flex` gives the split lengths for FlexAttention, and
    `dense` gives a mask for each sample."""
    too_long: Literal["skip", "shrink"] = "skip"
    """What happens to a sample that is over the limit on tokens or pixels. `skip` leaves it out, and `shrink`
    scales its pictures and videos down until it fits. The default is `shrink`, except in the format `tokens`
    or if the recipe sets `images.size`."""
    strategy: Literal["tight", "balanced", "padded"] = "tight"
    """The packing algorithm. `tight` fills each sequence as far as it can, and `balanced` is nanoVLM's
    algorithm. `padded` does not pack: each sample has its own sequence, and samples of similar length share a
    batch. It is the default for a model of the format `transformers` that is not known to keep packed samples
    apart. The formats `transformers`, `nanovlm` and packed `tokens` take this key."""
    window: Annotated[int, Field(ge=1, le=4096)] = 8
    """With `strategy: balanced`, enough samples to fill this many sequences are packed at a time. This is
    nanoVLM's `num_of_sequences`."""
    spare_bags: Annotated[int, Field(ge=0, le=4096)] = 5
    """With `strategy: balanced`, the samples of a window are spread over this many more sequences than their
    tokens need. This is nanoVLM's `delta`."""
    work: WorkOptions | None = WorkOptions()
    """On several ranks, batches are chosen so that all ranks have equal work. Its rates are derived from the
    model, and each key that is given here replaces one. `null` turns the balancing off."""
    pad_to: Length | Literal["max_tokens"] | None = None
    """In the format `transformers`, sequences are padded to a multiple of this number. With `max_tokens`,
    every batch has `rows` sequences of exactly that length."""

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        return self._only_with(self.strategy == "balanced", "strategy 'balanced'", "window", "spare_bags")


class ImageOptions(Options):
    """The ``images`` section of a recipe, which sets the size of pictures."""

    min_pixels: Count = 3136
    """The minimum area of a resized picture, in pixels. Smaller pictures are scaled up."""
    max_pixels: Count = 1003520
    """The maximum area of a resized picture, in pixels. Larger pictures are scaled down."""
    size: Annotated[tuple[Side, Side], BeforeValidator(_as_range), sides("height", "width")] | None = None
    """A fixed `{width, height}` in pixels that is used instead of each picture's own size. It is still
    rounded to whole patches and kept between `min_pixels` and `max_pixels`."""

    @model_validator(mode="after")
    def _check_pixel_limits(self) -> Self:
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


class VideoOptions(Options):
    """The ``videos`` section of a recipe, which says how video frames are sampled and resized."""

    fps: Annotated[float, Field(gt=0, le=1000)] | None = 2.0
    """The number of frames that are taken for each second of video. With `null`, the number of frames is
    drawn at random from the range `frames`."""
    frames: Range[Count] = (4, 768)
    """The minimum and maximum number of frames that are taken from a video. A video with too few frames gives
    all that it has."""
    sampling: Literal["even", "random"] = "even"
    """`even` takes frames at equal intervals. `random` divides the video into equal periods and takes a
    random frame from each."""
    min_pixels: Count | None = None
    """The minimum area of a resized frame, in pixels. The default is that of the model's processor, or
    `images.min_pixels` in the format `g2vlm`. `images.size` overrides this key."""
    max_pixels: Count | None = None
    """The maximum area of a resized frame, in pixels. The default is that of the model's processor, or
    `images.max_pixels` in the format `g2vlm`. `images.size` overrides this key."""

    in_evaluation: ClassVar = {"sampling": "even"}

    @model_validator(mode="after")
    def _check_pixel_limits(self) -> Self:
        if self.max_pixels and (self.min_pixels or 0) > self.max_pixels:
            raise ValueError(f"min_pixels ({self.min_pixels}) is above max_pixels ({self.max_pixels})")
        return self


class DropoutOptions(Options):
    """The ``dropout`` section of a recipe, which randomly removes parts of the user's turns."""

    text: Chance = 0.0
    """The probability that a run of text is removed from a user's turn."""
    images: Chance = 0.0
    """The probability that a picture is removed from a user's turn. A removed picture leaves one position id
    unused."""


_GEOMETRY = ("depth", "mask", "points")


class OutputOptions(Options):
    """The ``outputs`` section of a recipe, which sets the type of pixels and the tensors to leave out."""

    pixels: Literal["float32", "float16", "bfloat16", "uint8"] = "float32"
    """The data type of the pixels of views, pictures and video frames. `uint8` pixels range from 0 to 255 and
    are not normalised."""
    omit: Annotated[
        tuple[Literal["depth", "mask", "points", "cam_points"], ...],
        BeforeValidator(as_several),
    ] = ()
    """The tensors to leave out of a batch. Omitting `depth` also omits `cam_points`. If `depth`, `mask` and
    `points` are all omitted, no depth file is read."""
    rasters: Annotated[tuple[RasterName, ...], BeforeValidator(as_several)] = ()
    """The names of the per-view rasters to add to a batch, such as `sky_mask`, `labels` and `normals`. They
    are cropped, resized and turned like depth. A name must end in `_mask`, `labels` or `normals`."""

    @property
    def geometry(self) -> tuple[str, ...]:
        """The names of the outputs that are computed from depth. If there are none, no depth file is read."""
        return tuple([name for name in _GEOMETRY if name not in self.omit]) if self.omit else _GEOMETRY
