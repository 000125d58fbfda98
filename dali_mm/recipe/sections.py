"""The sections of a recipe, such as ``packing`` and ``views``."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from typing_extensions import Self

from dali_mm.recipe.options import Options, as_several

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
Length = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
"""The length of a sequence, in tokens."""
Chance = Annotated[float, Field(ge=0, le=1)]
"""A probability or a fraction, from 0 to 1."""
Strength = Annotated[float, Field(ge=0, le=100)]


class PackingOptions(Options):
    """The ``packing`` section of a recipe, which limits how much goes into a batch."""

    max_tokens: Length | None = None
    """The maximum number of tokens in a sequence, which is never exceeded. The default is 36864, but 4096 for
    the format `nanovlm` and 32768 for `padded`."""
    max_sample_tokens: Count | None = None
    """The maximum number of tokens in one sample. The default is `max_tokens`. The number of views of a scene
    is drawn so that the scene fits this limit."""
    max_images: Annotated[int, Field(ge=1, le=2**16)] | None = None
    """The maximum number of pictures in a packed sequence (18 by default for the format `nanovlm`). For the
    format `views`, it is the maximum number of images in a step (48 by default). The format `g2vlm` does not
    take this key."""
    max_sample_images: Annotated[int, Field(ge=0)] | None = None
    """The maximum number of pictures in one sample (4 by default for the format `nanovlm`)."""
    max_pixels: Count | None = None
    """The maximum total number of pixels in all pictures and video frames of a batch."""
    rows: Annotated[int, Field(ge=1, le=2**16)] = 1
    """The number of sequences in a batch. The formats `g2vlm` and `views` do not take this key."""
    attention: Literal["flex", "dense"] = "flex"
    """How the format `g2vlm` describes attention. `flex` gives the split lengths for FlexAttention, and
    `dense` gives a mask for each sample."""
    too_long: Literal["skip", "shrink"] = "skip"
    """What happens to a sample that is over the limit on tokens or pixels. `skip` leaves it out, and `shrink`
    scales its pictures and videos down until it fits."""
    strategy: Literal["tight", "balanced"] = "tight"
    """The packing algorithm. `tight` fills each sequence as far as it can, and `balanced` is nanoVLM's
    algorithm. The formats `transformers`, `nanovlm` and packed `tokens` take this key."""
    window: Annotated[int, Field(ge=1, le=4096)] = 8
    """With `strategy: balanced`, enough samples to fill this many sequences are packed at a time. This is
    nanoVLM's `num_of_sequences`."""
    spare_bags: Annotated[int, Field(ge=0, le=4096)] = 5
    """With `strategy: balanced`, the samples of a window are spread over this many more sequences than their
    tokens need. This is nanoVLM's `delta`."""

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        return self._only_with(self.strategy == "balanced", "strategy 'balanced'", "window", "spare_bags")


class ViewOptions(Options):
    """The ``views`` section of a recipe, which says how the frames of a scene become views."""

    size: Side = 518
    """The width of a view in pixels. It must be a multiple of the format's patch size."""
    count: Range[Count] = (2, 24)
    """The number of views of each scene is drawn from this range, once for each step."""
    area: Range[Annotated[int, Field(ge=1, le=MAX_SIDE**2)]] | None = None
    """The range of the number of pixels in a view. If it is set, each step's view size is drawn from all
    multiples of the patch size that fit `area` and `aspect`, and `size` applies only to `scene_qa` rows."""
    aspect: Range[Annotated[float, Field(ge=0.1, le=10)]] = (0.5, 1.2)
    """The range of a view's height divided by its width. The height is rounded down to a multiple of the
    patch size."""
    framing: Literal["pi3", "vggt", "centre"] = "pi3"
    """How a frame is cropped and resized to make a view. `pi3` and `vggt` are the random crops of those
    trainers. `centre` crops around the principal point, without randomness."""
    turn_portraits: bool = False
    """With `framing: vggt`, half of the portrait frames are rotated by 90 degrees, to the left or to the
    right. Their intrinsics and poses are rotated with them."""
    sampler: Literal["mixed", "global", "window", "stratified", "nearby", "ranked", "pose_rank"] = "mixed"
    """How the frames of a scene are chosen. `global` draws from the whole scene. `window` draws near a random
    anchor frame, and `stratified` draws one frame from each equal part of that window. `mixed` picks `window`
    or `stratified` at random, and sometimes `global` for more than 16 views. `nearby` draws with replacement
    from a pool of frames around the anchor, and `ranked` and `pose_rank` from a pool of the frames whose
    poses are closest to the anchor's."""
    pool_ratio: Annotated[float, Field(gt=0, le=1e6)] = 2.0
    """The size of the sampler's pool, as a multiple of the number of views. `ranked` draws from that many
    frames, `nearby` from that many on each side of the anchor, and `pose_rank` from twice that many."""
    pool_size: Count | None = None
    """The size of the sampler's pool, in frames. For `nearby` and `ranked` it replaces the size that
    `pool_ratio` gives, and for `pose_rank` it is an upper limit on that size."""

    in_evaluation: ClassVar = {"framing": "centre", "turn_portraits": False}

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        has_pool = self.sampler in ("nearby", "ranked", "pose_rank")
        self._only_with(has_pool, "sampler 'nearby', 'ranked' or 'pose_rank'", "pool_ratio", "pool_size")
        return self._only_with(self.framing == "vggt", "framing 'vggt'", "turn_portraits")


class ImageOptions(Options):
    """The ``images`` section of a recipe, which sets the size of pictures."""

    min_pixels: Count = 3136
    """The minimum area of a resized picture, in pixels. Smaller pictures are scaled up."""
    max_pixels: Count = 1003520
    """The maximum area of a resized picture, in pixels. Larger pictures are scaled down."""
    size: Annotated[tuple[Side, Side], BeforeValidator(_as_range)] | None = None
    """A fixed `[height, width]` in pixels that is used instead of each picture's own size. It is still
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


class ColourOptions(Options):
    """The ``colour`` section of a recipe, which sets the colour augmentation of views."""

    brightness: Strength = 0.5
    """Brightness is multiplied by a random factor between 1 - `brightness` (at least 0) and 1 +
    `brightness`."""
    contrast: Strength = 0.5
    """Contrast is multiplied by a random factor between 1 - `contrast` (at least 0) and 1 + `contrast`."""
    saturation: Strength = 0.5
    """Saturation is multiplied by a random factor between 1 - `saturation` (at least 0) and 1 +
    `saturation`."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The HSV hue is shifted by a random amount between -`hue` and `hue`, where 1 is the full colour
    circle."""
    probability: Chance = 0.9
    """The probability that brightness, contrast, saturation and hue are jittered. The four are applied in a
    random order and values are clamped after each, as in torchvision."""
    grey: Chance = 0.05
    """The probability that a view is converted to greyscale, after the jitter."""
    shared: Chance = 0.7
    """The probability that all views of a step get the same colour augmentation. Otherwise it is drawn
    separately for each view."""
    gamma: Range[Annotated[float, Field(ge=0.1, le=10)]] = (1.0, 1.0)
    """Pixel values are raised to a power that is drawn from this range, before the jitter."""
    blur: Chance = 0.0
    """The probability of a Gaussian blur. The blur comes before all other colour augmentation, or after it if
    the recipe sets `jpeg`."""
    blur_sigma: Range[Annotated[float, Field(ge=0.01, le=4)]] = (0.1, 1.0)
    """The standard deviation of the blur is drawn from this range, in pixels."""
    jpeg: Chance = 0.0
    """The probability that a view gets the artefacts of JPEG compression. They are added after the jitter."""
    jpeg_quality: Range[Annotated[int, Field(ge=1, le=100)]] = (20, 99)
    """The quality of the simulated JPEG compression is drawn from this range."""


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

    @property
    def geometry(self) -> tuple[str, ...]:
        """The names of the outputs that are computed from depth. If there are none, no depth file is read."""
        return tuple([name for name in _GEOMETRY if name not in self.omit]) if self.omit else _GEOMETRY
