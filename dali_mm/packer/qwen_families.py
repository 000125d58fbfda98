"""What Qwen2-VL, Qwen2.5-VL and Qwen3-VL ask of their inputs: by default, and by a model's own files."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import ValidationError

from dali_mm.core.recipe import ImageOptions, Recipe, VideoOptions
from dali_mm.core.render import CLIP, Normalisation, Patches
from dali_mm.errors import RecipeError
from dali_mm.packer.visuals import ClipRule, Visuals
from dali_mm.storage.models import read_model_json, read_model_text

Family = Literal["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]

_QWEN2 = Visuals(
    Patches(14), CLIP, ImageOptions(), VideoOptions(), ClipRule(100352, 602112, count_multiple=2)
)
_QWEN3 = Visuals(
    Patches(16),
    Normalisation((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ImageOptions(),
    VideoOptions(),
    ClipRule(131072, 786432, is_budget_shared=True, ends_on_last=True),
)
_BY_NAME: dict[str, Family] = {
    "qwen2_vl": "qwen2_vl",
    "Qwen2VLProcessor": "qwen2_vl",
    "qwen2_5_vl": "qwen2_5_vl",
    "Qwen2_5_VLProcessor": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "Qwen3VLProcessor": "qwen3_vl",
}
_DEFAULT_TOKENS_PER_SECOND = 4
_LARGEST_PATCH = 256

_log = logging.getLogger("dali_mm")


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """A model's settings. Each is empty where it has none."""

    place: str
    config: Mapping[str, Any]
    processor: Mapping[str, Any]
    image: Mapping[str, Any]
    video: Mapping[str, Any]

    @classmethod
    def read(cls, place: str | None) -> "ModelFiles":
        if place is None:
            return cls("", {}, {}, {}, {})
        processor = read_model_json(place, "processor_config.json")
        image = processor.get("image_processor") or read_model_json(place, "preprocessor_config.json")
        video = processor.get("video_processor") or read_model_json(place, "video_preprocessor_config.json")
        config = read_model_json(place, "config.json")
        sections = image, video, config.get("text_config") or {}, config.get("vision_config") or {}
        if not all(isinstance(section, Mapping) for section in sections):
            raise RecipeError(f"{place}: a section of its settings is not a JSON object")
        return cls(place, config, processor, image, video or image)

    def chat_template(self) -> str | None:
        """The processor's, for a tokenizer without one."""
        if not self.place:
            return None
        text = read_model_text(self.place, "chat_template.jinja")
        return text or read_model_json(self.place, "chat_template.json").get("chat_template")

    def family(self, given: Family | None) -> Family:
        is_visual = "vision_config" in self.config
        name = (
            self.config.get("model_type")
            if is_visual
            else {**self.image, **self.processor}.get("processor_class")
        )
        layers = (self.config.get("text_config") or self.config).get("layer_types") or ()
        if str(name).startswith("qwen3_5") or "linear_attention" in layers:
            raise RecipeError(
                f"format: {self.place} has linear attention, which leaks between packed samples"
            )
        found = _BY_NAME.get(str(name))
        if given and found and given != found:
            raise RecipeError(f"format.family: {self.place} is a {found}, not a {given}")
        if not (given or found) and name:
            raise RecipeError(
                f"format: {self.place} is a {name}, which is none of qwen2_vl, qwen2_5_vl and qwen3_vl; "
                "set format.family if it reads the same inputs as one of them"
            )
        if not (given or found) and self.place:
            _log.warning("%s does not name a family, so qwen2_vl is assumed; set format.family", self.place)
        return given or found or "qwen2_vl"

    def tokens_per_second(self) -> float | None:
        vision = self.config.get("vision_config")
        rate = None if vision is None else vision.get("tokens_per_second", _DEFAULT_TOKENS_PER_SECOND)
        if rate is not None and not (isinstance(rate, int | float) and 0 < rate <= 1000):
            raise RecipeError(f"{self.place}: tokens_per_second must be from 0 to 1000, not {rate!r:.40}")
        return rate

    def visuals(self, family: Family, recipe: Recipe) -> Visuals:
        """The recipe's keys win over the processor's, and those over the family's defaults."""
        if "vision_config" in self.config and not self.image:
            _log.warning(
                "%s has no image processor, so default sizes apply; set format.processor", self.place
            )
        try:
            return self._visuals(_QWEN3 if family == "qwen3_vl" else _QWEN2, recipe)
        except (ValidationError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise RecipeError(f"{self.place}: its processor's settings cannot be used: {error}") from None

    def _visuals(self, default: Visuals, recipe: Recipe) -> Visuals:
        image, video = ({k: v for k, v in own.items() if v is not None} for own in (self.image, self.video))
        for key, usual in (
            ("do_resize", True),
            ("do_rescale", True),
            ("do_normalize", True),
            ("resample", 3),
        ):
            if image.get(key, usual) != usual:
                raise ValueError(f"{key} is {image[key]}, and only {usual} is supported")
        side, merge = image.get("patch_size", default.patches.side), image.get("merge_size", 2)
        patches = Patches(int(side), int(merge), int(image.get("temporal_patch_size", 2)))
        if not all(1 <= value <= _LARGEST_PATCH for value in (patches.side, patches.merge, patches.frames)):
            raise ValueError(f"sizes of patches must be from 1 to {_LARGEST_PATCH}")
        mean = image.get("image_mean", default.normalisation.mean)
        std = image.get("image_std", default.normalisation.std)

        least, most = _pixel_limits(image, default.images.min_pixels, default.images.max_pixels)
        given = recipe.images.model_dump(exclude_unset=True)
        least, most = min(least, given.get("max_pixels", least)), max(most, given.get("min_pixels", most))
        images = ImageOptions.model_validate({"min_pixels": least, "max_pixels": most} | given)

        sampling = {
            "fps": video.get("fps", 2),
            "frames": (video.get("min_frames", 4), video.get("max_frames", 768)),
        }
        if "num_frames" in video:
            sampling = {"fps": None, "frames": video["num_frames"]}
        videos = VideoOptions.model_validate(sampling | recipe.videos.model_dump(exclude_unset=True))

        least, most = _pixel_limits(video, default.rule.min_pixels, default.rule.max_pixels)
        cap = video.get("max_video_tokens", 768 if default.rule.is_budget_shared else 128000)
        rule = replace(
            default.rule,
            min_pixels=least,
            max_pixels=most,
            token_cap=cap if video.get("cap_pixels_per_frame") else None,
        )
        return Visuals(patches, Normalisation.of(mean, std), images, videos, rule)


def _pixel_limits(settings: Mapping[str, Any], least: int, most: int) -> tuple[int, int]:
    """Processors have kept them under three pairs of names."""
    size = settings.get("size") or {}
    return (
        int(settings.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels") or least),
        int(settings.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or most),
    )
