"""Qwen2-VL. The later Qwen families are its subclasses."""

from typing import Any, ClassVar

from dali_mm.core.render import CLIP, PICTURES, Patches
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.common.visuals import ClipRule, Visuals
from dali_mm.formats.transformers.family import VIDEOS
from dali_mm.formats.transformers.grid_family import GridFamily, GridTokens
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.qwen_settings import visuals_of
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sections import ImageOptions, VideoOptions
from dali_mm.text.tokenizer import CONTROL_TOKENS
from dali_mm.util.versions import has_transformers

_PAD_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_DEFAULT_TOKENS_PER_SECOND = 4


class Qwen2VL(GridFamily):
    """The Qwen2-VL family. It reads the processor's saved settings, and works without any."""

    name: ClassVar[str] = "qwen2_vl"
    model_names: ClassVar[tuple[str, ...]] = ("qwen2_vl", "Qwen2VLProcessor")
    grounding: ClassVar[str | None] = "qwen2_vl"
    defaults: ClassVar[Visuals] = Visuals(
        Patches(14), CLIP, ImageOptions(), VideoOptions(), ClipRule(100352, 602112, count_multiple=2)
    )
    """The settings that apply where neither the recipe nor the model's processor gives a value."""
    max_video_tokens: ClassVar[int] = 128000
    """The default of the video processor's setting of the same name."""

    def __init__(self, files: ModelFiles, recipe: ResolvedRecipe, tokenizer: Tokenizer, options: Any) -> None:
        super().__init__(files, recipe, tokenizer, options)
        self.tokens_per_second = options.tokens_per_second or _saved_tokens_per_second(files)
        self.takes_borders = has_transformers("5.19") or not has_transformers("5.9")
        if (
            self.keeps_samples_apart
            and not self.is_listed
            and "strategy" not in recipe.packing.model_fields_set
        ):
            message = (
                f"{files.location} is packed for as a {self.name}, judging by its language model. Check it "
                "with dali_mm.testing.assert_no_leakage, and then set packing.strategy."
            )
            self.report("unproven packing", message)

    @property
    def keeps_samples_apart(self) -> bool:
        """Whether the language model is a known one. A recipe that only names the family is packed."""
        return self.files.has_plain_attention

    def read_visuals(self) -> Visuals:
        """Returns the recipe's settings, or else the processor's saved ones, or else the defaults."""
        if "vision_config" in self.files.config and not self.files.image:
            message = (
                f"{self.files.location} has no image processor, so default sizes apply; set format.processor."
            )
            self.report("no image processor", message)
        return visuals_of(self.files, self.recipe, self.defaults, self.max_video_tokens)

    def read_markers(self, tokenizer: Tokenizer) -> GridTokens:
        """Returns Qwen's markers, and adds to the tokenizer those that it lacks."""
        controls = tokenizer.controls
        return GridTokens(
            markers=(controls.image_start, controls.image_end),
            slot_ids={
                PICTURES: tokenizer.add_control(_PAD_TOKENS["image"]),
                VIDEOS: tokenizer.add_control(_PAD_TOKENS["video"]),
            },
            media_markers={
                medium: f"<|vision_start|>{pad}<|vision_end|>" for medium, pad in _PAD_TOKENS.items()
            },
            structural={*CONTROL_TOKENS, *_PAD_TOKENS.values()},
        )

    def resume_key(self) -> dict[str, Any]:
        """Returns the picture and video settings that a saved state must agree with."""
        return super().resume_key() | {"tokens_per_second": self.tokens_per_second}


def _saved_tokens_per_second(files: ModelFiles) -> float | None:
    vision = files.config.get("vision_config")
    rate = None if vision is None else vision.get("tokens_per_second", _DEFAULT_TOKENS_PER_SECOND)
    if rate is not None and not (isinstance(rate, int | float) and 0 < rate <= 1000):
        raise RecipeError(f"{files.location}: tokens_per_second must be from 0 to 1000, not {rate!r:.40}")
    return rate
