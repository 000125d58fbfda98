"""The sections of a recipe that say how the frames of a scene become views."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from dali_mm.recipe.options import Options, is_off_default
from dali_mm.recipe.sections import MAX_SIDE, Chance, Count, Range, Side, Strength, sides

_POOL_SAMPLERS = ("nearby", "ranked", "pose_rank")
_NEEDS = {
    "turn_portraits": ("framing", ("vggt",)),
    "reach": ("sampler", ("mixed", "window", "stratified")),
    "pool_ratio": ("sampler", _POOL_SAMPLERS),
    "pool_size": ("sampler", _POOL_SAMPLERS),
    "min_covisibility": ("sampler", ("covisibility",)),
    "stride": ("sampler", ("sequence",)),
    "even_stride": ("sampler", ("sequence",)),
    "in_order": ("sampler", ("sequence",)),
}
"""The keys that have an effect only when another key has one of some values."""


class FrameOptions(Options):
    """The keys of ``views`` that choose and crop frames. Each source can set them for itself."""

    framing: Literal["pi3", "vggt", "centre"] = "pi3"
    """How a frame is cropped and resized to make a view. `pi3` and `vggt` are the random crops of those
    trainers. `centre` crops around the principal point, without randomness."""
    turn_portraits: bool = False
    """With `framing: vggt`, half of the portrait frames are rotated by 90 degrees, to the left or to the
    right. Their intrinsics and poses are rotated with them."""
    sampler: Literal[
        "mixed",
        "global",
        "window",
        "stratified",
        "nearby",
        "ranked",
        "pose_rank",
        "covisibility",
        "sequence",
        "even",
    ] = "mixed"
    """How the frames of a scene are chosen. `global` draws from the whole scene. `window` draws near a random
    anchor frame, and `stratified` draws one frame from each equal part of that window. `mixed` picks `window`
    or `stratified` at random, and sometimes `global` for more than 16 views. `nearby` draws from a pool of
    frames around the anchor, and `ranked` and `pose_rank` from a pool of the frames whose poses are closest
    to the anchor's. `covisibility` walks at random from frame to overlapping frame. `sequence` takes frames
    in time order, `stride` frames apart. `even` takes them at even steps from the first to the last."""
    replacement: bool = True
    """Whether the samplers `nearby`, `ranked`, `pose_rank` and `covisibility` may draw a frame twice. If
    false, a frame is repeated only when the scene, or its overlapping part, has too few frames. The other
    samplers always draw without replacement."""
    reach: Count = 30
    """For the samplers `window`, `stratified` and `mixed`, the window reaches this many frames for each view
    to either side of the anchor."""
    pool_ratio: Annotated[float, Field(gt=0, le=1e6)] = 2.0
    """The size of the sampler's pool, as a multiple of the number of views. `ranked` draws from that many
    frames, `nearby` from that many on each side of the anchor, and `pose_rank` from twice that many."""
    pool_size: Count | None = None
    """The size of the sampler's pool, in frames. For `nearby` and `ranked` it replaces the size that
    `pool_ratio` gives, and for `pose_rank` it is an upper limit on that size."""
    min_covisibility: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """For the sampler `covisibility`, two frames overlap if they share more than this fraction of the pixels
    that have depth."""
    stride: Range[Count] = (1, 1)
    """For the sampler `sequence`, the step from one view to the next is drawn from this range, in frames. It
    is shortened for a scene that has too few frames."""
    even_stride: Chance = 1.0
    """For the sampler `sequence`, the probability that all steps of a sample have the same length. Otherwise
    each step is drawn separately."""
    in_order: Chance = 1.0
    """For the sampler `sequence`, the probability that the views stay in time order. Otherwise they are
    shuffled."""

    in_evaluation: ClassVar = {"framing": "centre", "turn_portraits": False}

    def unused_key(self, keys: Iterable[str]) -> str | None:
        """Returns a message about the first of ``keys`` that is set but has no effect, or else None."""
        for key in sorted(_NEEDS.keys() & keys):
            switch, values = _NEEDS[key]
            if is_off_default(self, key) and getattr(self, switch) not in values:
                *others, last = map(repr, values)
                return f"{key} needs {switch} " + (f"{', '.join(others)} or {last}" if others else last)
        return None


class ViewOptions(FrameOptions):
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
    sizes: (
        Annotated[tuple[Annotated[tuple[Side, Side], sides("width", "height")], ...], Field(min_length=1)]
        | None
    ) = None
    """A list of `{width, height}`, in multiples of the patch size. If it is set, each step's view size
    is drawn from the list, and `size` applies only to `scene_qa` rows. Evaluation uses the first."""

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        if message := self.unused_key(_NEEDS):
            raise ValueError(message)
        for key in ("area", "aspect"):
            if self.sizes and is_off_default(self, key):
                raise ValueError(f"`sizes` and `{key}` both set the size of the views, so give only one")
        return self


SAMPLING_KEYS = frozenset({"count", *FrameOptions.model_fields} - {"framing", "turn_portraits"})
"""The keys of ``views`` that choose frames, rather than crop them."""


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
    the recipe or any of its sources sets `jpeg`."""
    blur_sigma: Range[Annotated[float, Field(ge=0.01, le=4)]] = (0.1, 1.0)
    """The standard deviation of the blur is drawn from this range, in pixels."""
    jpeg: Chance = 0.0
    """The probability that a view gets the artefacts of JPEG compression. They are added after the jitter."""
    jpeg_quality: Range[Annotated[int, Field(ge=1, le=100)]] = (20, 99)
    """The quality of the simulated JPEG compression is drawn from this range."""
