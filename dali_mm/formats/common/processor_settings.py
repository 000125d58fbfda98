"""Reads the settings of a model's Hugging Face processor. One that a format cannot follow is refused."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, field_validator, model_validator
from typing_extensions import Self

from dali_mm.core.render import Filter, Normalisation
from dali_mm.recipe.options import Options
from dali_mm.recipe.sections import Side
from dali_mm.storage.models import read_model_json

FILTERS: dict[int, Filter] = {1: "lanczos", 2: "linear", 3: "cubic"}
"""The filters by the numbers that Pillow and the processors give them."""


def _for_each_channel(value: Any) -> Any:
    return (value,) * 3 if isinstance(value, int | float) else value


Resampling = Annotated[Literal[1, 2, 3], BeforeValidator(lambda value: getattr(value, "value", value))]
"""The number of a filter. A processor object holds it as a member of Pillow's enum."""
_Mean = Annotated[float, Field(ge=-1e6, le=1e6)]
_Deviation = Annotated[float, Field(ge=1e-6, le=1e6)]
Means = Annotated[tuple[_Mean, _Mean, _Mean], BeforeValidator(_for_each_channel)]
"""The means of red, green and blue. A single number stands for all three."""
Deviations = Annotated[tuple[_Deviation, _Deviation, _Deviation], BeforeValidator(_for_each_channel)]
"""The standard deviations of red, green and blue. A single number stands for all three."""


class ProcessorSettings(Options):
    """The base class of a processor's saved settings, which ignores unknown keys and null values.

    Processors save many keys that do not affect pixels, and write null for a key that has its default.
    """

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        return {key: cls._drop_nulls(value) for key, value in settings.items() if value is not None}  # type: ignore[operator]


def saved_settings(model: str, medium: str) -> Any:
    """Returns the settings of a model's ``image`` or ``video`` processor, or an empty dict if it has none.

    transformers 5 saves them inside ``processor_config.json``, and older versions in a file of their own.
    """
    separate_file = "preprocessor_config.json" if medium == "image" else "video_preprocessor_config.json"
    nested = read_model_json(model, "processor_config.json").get(f"{medium}_processor")
    return nested or read_model_json(model, separate_file)


class Sides(ProcessorSettings):
    """A size as a processor saves it. Which of its keys are set depends on the processor."""

    height: Side | None = None
    width: Side | None = None
    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None

    @property
    def square_side(self) -> int | None:
        """The side to which this size resizes a square, or None unless it is simply one number."""
        if self.longest_edge or self.height != self.width:
            return None
        return self.shortest_edge or self.height


class Square(Sides):
    """A size whose height and width are equal."""

    height: Side
    width: Side

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        if self.height != self.width:
            raise ValueError(f"must be a square, not {self.width}x{self.height}")
        return self


class LongestEdge(Sides):
    """A size that gives the longer side."""

    longest_edge: PositiveInt


class UsualSteps(ProcessorSettings):
    """The settings whose usual values are the only ones that give pixels which this format can make."""

    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    rescale_factor: float = 1 / 255

    @field_validator("rescale_factor")
    @classmethod
    def _scales_to_one(cls, factor: float) -> float:
        if not math.isclose(factor, 1 / 255, rel_tol=1e-3):
            raise ValueError(f"must be 1/255, not {factor}")
        return factor


class PixelSettings(UsualSteps):
    """The settings that every image and video processor has."""

    size: Sides
    resample: Resampling
    image_mean: Means
    image_std: Deviations
    do_center_crop: bool = False
    crop_size: Sides = Sides()
    pad_size: None = None

    follows_crop: ClassVar[bool] = False
    """Whether the family follows a centre crop that takes something away."""

    @model_validator(mode="after")
    def _crops_nothing(self) -> Self:
        if not self.do_center_crop or self.follows_crop:
            return self
        if self.size.square_side is None or self.size.square_side != self.crop_size.square_side:
            raise ValueError("do_center_crop: this family cannot crop to a crop_size that differs from size")
        return self

    @property
    def filter(self) -> Filter:
        """The filter with which pictures are resized."""
        return FILTERS[self.resample]

    @property
    def normalisation(self) -> Normalisation:
        """The mean and standard deviation of the pixels."""
        return Normalisation(self.image_mean, self.image_std)

    @property
    def mean_colour(self) -> tuple[int, int, int]:
        """The mean as levels from 0 to 255, which is the colour that pads a picture to a square."""
        red, green, blue = (int(255 * mean) for mean in self.image_mean)
        return red, green, blue

    def resume_key(self) -> dict[str, Any]:
        """Returns the settings that can differ between two processors."""
        return self.model_dump(mode="json", exclude={*UsualSteps.model_fields, "pad_size"})
