"""The sizes, normalisation and frame sampling that a Qwen-VL processor's saved settings ask for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, Field, NonNegativeInt, model_validator

from dali_mm.core.render import Patches
from dali_mm.formats.common.processor_settings import (
    PixelSettings,
    ProcessorSettings,
)
from dali_mm.formats.common.visuals import Visuals
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sections import ImageOptions, VideoOptions

_PatchSize = Annotated[int, Field(ge=1, le=256)]


def _under_any_name(key: str, edge: str) -> AliasChoices:
    """Returns the three names under which different versions of the processors save a pixel limit."""
    return AliasChoices(key, AliasPath("size", edge), AliasPath("size", key))


class _PixelLimits(ProcessorSettings):
    min_pixels: float = Field(
        0, ge=0, allow_inf_nan=False, validation_alias=_under_any_name("min_pixels", "shortest_edge")
    )
    max_pixels: float = Field(
        0, ge=0, allow_inf_nan=False, validation_alias=_under_any_name("max_pixels", "longest_edge")
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_zero_limits(cls, settings: Any) -> Any:
        """A limit of 0 means that it is not set, so another of its names may still set it."""
        if not isinstance(settings, Mapping):
            return settings
        return {
            key: value for key, value in settings.items() if value or key not in _PixelLimits.model_fields
        }


class _ImageSettings(_PixelLimits, PixelSettings):
    size: Any = None
    """Its edges are areas, which ``_PixelLimits`` reads."""
    patch_size: _PatchSize
    merge_size: _PatchSize = 2
    temporal_patch_size: _PatchSize = 2
    resample: Literal[3] = 3
    do_center_crop: Literal[False] = False


class _VideoSettings(_PixelLimits):
    fps: float = 2
    min_frames: int = 4
    max_frames: int = 768
    num_frames: int | None = None
    cap_pixels_per_frame: bool = False
    max_video_tokens: NonNegativeInt | None = None


def visuals_of(
    files: ModelFiles, recipe: ResolvedRecipe, defaults: Visuals, max_video_tokens: int
) -> Visuals:
    """Returns the picture and video settings of a Qwen-VL model.

    The recipe's keys override the processor's settings, and those override the family's defaults.
    """
    error_prefix = files.unusable_settings
    mean, std = defaults.normalisation.mean, defaults.normalisation.std
    saved = {key: value for key, value in files.image.items() if value is not None}
    usual = {"patch_size": defaults.patches.side, "image_mean": mean, "image_std": std}
    image = _ImageSettings.parse(usual | saved, error_prefix)
    video = _VideoSettings.parse(files.video, error_prefix)

    min_pixels = int(image.min_pixels) or defaults.images.min_pixels
    max_pixels = int(image.max_pixels) or defaults.images.max_pixels
    if video.num_frames is None:
        sampling = {"fps": video.fps, "frames": (video.min_frames, video.max_frames)}
    else:
        sampling = {"fps": None, "frames": (video.num_frames, video.num_frames)}
    return Visuals(
        patches=Patches(image.patch_size, image.merge_size, image.temporal_patch_size),
        normalisation=image.normalisation,
        images=within_recipe_limits(min_pixels, max_pixels, recipe, error_prefix),
        videos=VideoOptions.parse(sampling | recipe.videos.model_dump(exclude_unset=True), error_prefix),
        rule=replace(
            defaults.rule,
            min_pixels=int(video.min_pixels) or defaults.rule.min_pixels,
            max_pixels=int(video.max_pixels) or defaults.rule.max_pixels,
            token_cap=(video.max_video_tokens or max_video_tokens) if video.cap_pixels_per_frame else None,
        ),
    )


def within_recipe_limits(
    min_pixels: int, max_pixels: int, recipe: ResolvedRecipe, error_prefix: str
) -> ImageOptions:
    """Returns the recipe's ``images`` section, with a processor's limits where it sets none of its own."""
    recipe_keys = recipe.images.model_dump(exclude_unset=True)
    limits = {
        "min_pixels": min(min_pixels, recipe_keys.get("max_pixels", min_pixels)),
        "max_pixels": max(max_pixels, recipe_keys.get("min_pixels", max_pixels)),
    }
    return ImageOptions.parse(limits | recipe_keys, error_prefix)
