"""The recipe keys with which a source chooses its own scenes, frames, crops and colours."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from dali_mm.recipe.options import Options
from dali_mm.recipe.sections import Count, Range
from dali_mm.recipe.sources import SourceOptions
from dali_mm.recipe.views import ColourOptions, FrameOptions, ViewOptions


def keys_that_are_set(section: Options) -> dict[str, Any]:
    """Returns the keys that the recipe states in a section, with their values."""
    return {key: value for key, value in section if key in section.model_fields_set}


def _as_pairs(section: Options | None) -> list[tuple[str, Any]] | None:
    """Serialises a section for saved states. A key that is left out differs from one set to its default."""
    return None if section is None else list(keys_that_are_set(section).items())


def _refuse_keys_of_the_step(views: Any) -> Any:
    for key in views if isinstance(views, Mapping) else ():
        if key in ViewOptions.model_fields and key not in FrameOptions.model_fields:
            raise ValueError(
                f"all scenes of a step have the same number and size of views, so set {key!r} in the "
                "recipe's own `views` section"
            )
    return views


class SamplingOptions(Options):
    """The keys of a source that apply while it is loaded. They may change after its shards are prepared."""

    views: Annotated[FrameOptions, BeforeValidator(_refuse_keys_of_the_step), PlainSerializer(_as_pairs)] = (
        FrameOptions()
    )
    """The sampler and the framing of this source's scenes. Each key that is given here replaces the same key
    of the recipe's `views` section."""
    colour: Annotated[ColourOptions | None, PlainSerializer(_as_pairs)] = ColourOptions()
    """The colour augmentation of this source's views. Each key that is given here replaces the same key of
    the recipe's `colour` section, and `null` turns the augmentation off for this source."""
    min_frames: Count = 1
    """A scene with fewer usable frames than this is skipped, and counted as `too_small`."""
    scene_weights: Literal["equal", "frames"] = "equal"
    """How often each scene of the source is drawn in an endless run. With `frames`, a scene's share is
    proportional to its number of usable frames."""
    # Saved states leave these two paths out, because files may move between runs.
    eval_frames: Annotated[Path | None, Field(exclude=True)] = None
    """A file of frame tuples, each of which names a scene and some of its frames. `mode="eval"` gives exactly
    those tuples, and training leaves their scenes out."""
    covisibility_folder: Annotated[Path | None, Field(exclude=True)] = None
    """The folder in which `dali-mm covisibility` stores the matrices of this source's scenes. The default is
    `covisibility/NAME` beside the recipe, where NAME is the source's name."""


class PictureOptions(Options):
    """The keys that augment the pictures of a source of conversations while it is loaded."""

    colour: Annotated[ColourOptions | None, PlainSerializer(_as_pairs)] = None
    """Turns on the colour augmentation of this source's pictures and videos. `{}` takes the recipe's `colour`
    section as it is, and each key that is given here replaces the same key of that section."""
    crop: Range[Annotated[float, Field(ge=0.05, le=1)]] = (1.0, 1.0)
    """The share of a picture's area that a random crop keeps is drawn from this range, such as `[0.6, 1]`.
    The crop grows to hold all boxes and points of the row, and their coordinates follow it."""

    in_evaluation: ClassVar = {"colour": None, "crop": (1.0, 1.0)}


def sampling_of(options: Options) -> SamplingOptions:
    """Returns a source's sampling keys, with defaults for any that its kind does not have.

    A registered kind lacks those keys that its opener takes as arguments.
    """
    keys = SamplingOptions.model_fields.keys() & type(options).model_fields.keys()
    values = {key: getattr(options, key) for key in keys} if isinstance(options, SamplingOptions) else {}
    return SamplingOptions().model_copy(update=values)


def holds_rows_out(options: SourceOptions) -> bool:
    """Returns whether a source sets some of its data aside for evaluation."""
    return options.holdout is not None or sampling_of(options).eval_frames is not None
