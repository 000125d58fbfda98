"""References to depth maps whose values have not been read yet."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from dali_mm.core.media import Blob
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.undistortion import Undistortion

DepthForm = Literal["plain", "packed_float", "half", "points"]
"""How a depth file stores its numbers.

``plain`` uses the file format's own number type, ``packed_float`` holds a float32 in the bytes B, G, R and A,
and ``half`` holds a float16 in a 16-bit integer. ``points`` is sparse depth, which is a list of points.
"""


@dataclass(frozen=True, slots=True)
class DepthCoding:
    """How the stored values of a depth map are converted to metres, and which of them are valid."""

    scale: float = 1000.0
    """The number of stored units in one metre."""
    invalid: tuple[float, ...] = ()
    """Stored values that mean no depth, in addition to 0, negative and non-finite values."""
    far: float = float("inf")
    """The distance in metres from which depth is masked out."""
    percentile: float | None = None
    """Values above this percentile of a frame's values mean no depth."""
    form: DepthForm = "plain"
    sky: float = float("inf")
    """The distance in metres from which depth is sky. If it is finite, infinite depth is sky too. A source
    lowers ``far`` to this distance."""
    is_empty_sky: bool = False
    """Whether every pixel for which the file holds no depth is sky, as in many rendered datasets."""
    percentile_of: Literal["valid", "near", "all"] = "valid"
    """The values among which ``percentile`` is taken. ``valid`` are those that the masks and the sky
    leave, ``near`` are the valid ones that are nearer than ``far``, and ``all`` are all pixels before the
    masks, with 0 for those without depth."""
    masks_saturation: bool = True
    """Whether a frame's largest value is masked if it is the limit of a number type or a far background."""


class MaskRule(NamedTuple):
    """How the pixels of a mask file decide which depth is valid."""

    keeps: bool = True
    """Whether the light pixels mark valid depth. If not, they mark invalid depth."""
    threshold: float | None = None
    """The stored value above which a pixel is light. The default is half of the mask's largest value."""
    is_sky: bool = False
    """Whether the pixels that the mask removes are sky."""


class Registration(NamedTuple):
    """A depth sensor and a colour camera of the same size, which face the same way."""

    sensor: Camera
    colour: Camera
    baseline: float
    """The metres by which the colour camera sits to the right of the sensor."""

    def colour_poses(self, poses: Floats) -> Floats:
        """Returns the colour camera's camera-to-world poses [..., 4, 4], given those of the sensor."""
        moved = poses.copy()
        moved[..., 3] += self.baseline * poses[..., 0]
        return moved


class DepthMask(NamedTuple):
    """A mask or a confidence map that has the same field of view as its depth map."""

    blob: Blob
    rule: MaskRule = MaskRule()


@dataclass(frozen=True, slots=True)
class DepthRef:
    """A reference to a depth map."""

    blob: Blob
    size: Size
    coding: DepthCoding
    masks: tuple[DepthMask, ...] = ()
    rays: Camera | None = None
    """If the values are distances along a camera's rays instead of z, this is that camera."""
    valid_square: tuple[int, int, int] | None = None
    """The top, left and side of a square of valid depth, in a 16-bit TIFF whose values need no correction.

    The square can prove that a view has valid depth without decoding the file. Decoding can then be left to
    the DALI graph.
    """
    undistortion: Undistortion | None = None
    """The removal of lens distortion that is applied as the map is read, after its masks and cuts."""
    registration: Registration | None = None
    """The move into the colour camera that is applied as the map is read, after its masks and cuts."""

    @property
    def marks_sky(self) -> bool:
        """Whether the files tell sky from unknown depth."""
        coding = self.coding
        return (
            coding.sky < float("inf") or coding.is_empty_sky or any(mask.rule.is_sky for mask in self.masks)
        )
