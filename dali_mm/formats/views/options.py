"""The recipe keys of ``format: views``."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from dali_mm.core.format import FormatOptions
from dali_mm.recipe.sections import Chance

_CUT3R_PATCH = 16


class ViewsOptions(FormatOptions):
    """The recipe keys of ``format: views``."""

    style: Literal["vggt", "pi3", "mapanything", "cut3r"] = "vggt"
    """Selects the trainer whose keys and layout the batch has: VGGT, Pi3, MapAnything or CUT3R."""
    normalise: bool = False
    """Moves each scene into the frame of its first camera, and divides all lengths by the mean distance of
    the scene's valid points from that camera. A scene without depth is moved but not scaled, which is
    reported."""
    patch: Annotated[int, Field(ge=1, le=256)] = 14
    """The width and height of each view are multiples of this number of pixels. For the style `cut3r`, the
    default is 16."""
    scene_flags: bool = False
    """Adds the keys `is_metric`, `has_depth`, `has_poses`, `has_intrinsics` and `is_normalised`, each with
    one boolean for each scene. If a source's `layout` is described without poses, the default is true."""
    data_norm_type: Literal["dinov2", "dust3r", "identity"] = "dinov2"
    """For the style `mapanything`, the normalisation of colour that the model's encoder expects. `dinov2` has
    ImageNet's mean and deviation, `dust3r` gives values from -1 to 1, and `identity` from 0 to 1."""
    rays_only: Chance = 0.15
    """For the style `cut3r`, the probability that the model gets a view's ray map instead of its image. This
    applies to metric scenes with poses, and never to the first view."""
    rays_and_image: Chance = 0.05
    """For the style `cut3r`, the probability that the model gets both the ray map and the image of such a
    view."""

    in_evaluation: ClassVar = {"rays_only": 0.0, "rays_and_image": 0.0}

    @model_validator(mode="before")
    @classmethod
    def _default_patch_of_the_style(cls, data: Any) -> Any:
        is_cut3r = isinstance(data, Mapping) and data.get("style") == "cut3r"
        return {"patch": _CUT3R_PATCH, **data} if is_cut3r else data

    @model_validator(mode="after")
    def _check_keys_of_styles(self) -> Self:
        if self.rays_only + self.rays_and_image > 1:
            raise ValueError("the probabilities rays_only and rays_and_image add up to more than 1")
        self._only_with(self.style == "cut3r", "style 'cut3r'", "rays_only", "rays_and_image")
        return self._only_with(self.style == "mapanything", "style 'mapanything'", "data_norm_type")
