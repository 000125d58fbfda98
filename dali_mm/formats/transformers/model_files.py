"""The configuration files of the model that a recipe names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from dali_mm.errors import RecipeError
from dali_mm.formats.common.processor_settings import saved_settings
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.storage.models import locate_model, read_model_json, read_model_text

_PACKING_LANGUAGE_MODELS = (
    *(
        "gemma3_text",
        "glm4v_text",
        "glm4v_moe_text",
        "glm_ocr_text",
        "granite",
        "llama",
        "ministral3",
        "mistral",
    ),
    *("qwen2", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
    *("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"),
)
"""The values of ``text_config.model_type`` whose attention masks follow restarts of ``position_ids``."""
_PIXEL_KEYS = (
    *("do_normalize", "do_rescale", "do_resize", "image_mean", "image_std", "resample", "rescale_factor"),
    *("merge_size", "patch_size", "temporal_patch_size"),
)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    """A model's saved settings. A field is empty if the model has no such file, or if no model is named."""

    location: str = ""
    config: Mapping[str, Any] = field(default_factory=dict)
    processor: Mapping[str, Any] = field(default_factory=dict)
    image: Mapping[str, Any] = field(default_factory=dict)
    video: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, recipe: ResolvedRecipe, processor: str | Path | None) -> "ModelFiles":
        """Reads the files of ``format.processor``, or else those of the recipe's tokenizer."""
        if processor is not None:
            files = cls.read(locate_model("format.processor", str(processor), recipe.folder))
            if not files.image:
                raise RecipeError(
                    f"format.processor: no settings of an image processor can be read from {files.location}"
                )
            return files
        if not isinstance(recipe.tokenizer, str):
            name = getattr(recipe.tokenizer, "name_or_path", "")
            return cls.read(name) if name else cls()
        if recipe.tokenizer == "bytes":
            return cls()
        return cls.read(locate_model("tokenizer", recipe.tokenizer, recipe.folder))

    @classmethod
    def read(cls, location: str) -> "ModelFiles":
        """Reads the settings in a model's folder or under its Hugging Face name.

        A model without video settings gets its image settings for videos too.
        """
        config = read_model_json(location, "config.json")
        image, video = saved_settings(location, "image"), saved_settings(location, "video")
        sections = image, video, config.get("text_config") or {}, config.get("vision_config") or {}
        if not all(isinstance(section, Mapping) for section in sections):
            raise RecipeError(f"{location}: a section of its settings is not a JSON object")
        return cls(
            location, config, read_model_json(location, "processor_config.json"), image, video or image
        )

    @property
    def model_name(self) -> str | None:
        """The ``model_type`` of a vision-language model, or else the class name of its processor."""
        if "vision_config" in self.config:
            name = self.config.get("model_type")
        else:
            name = {**self.image, **self.processor}.get("processor_class")
        return str(name) if name else None

    @property
    def unusable_settings(self) -> str:
        """The start of the message that refuses one of the processor's settings."""
        return f"{self.location}: its processor's settings cannot be used"

    @property
    def video_conflict(self) -> str | None:
        """The name of a setting for pixels or patches in which the video and image processors differ."""
        saved = (key for key in _PIXEL_KEYS if None not in (self.image.get(key), self.video.get(key)))
        return next((key for key in saved if self.image[key] != self.video[key]), None)

    @property
    def vision_type(self) -> str | None:
        """The ``model_type`` of the vision encoder, if the model's config gives it."""
        return (self.config.get("vision_config") or {}).get("model_type")

    @property
    def layer_types(self) -> Any:
        """The ``layer_types`` of the language model, or an empty tuple if its config lists none."""
        return (self.config.get("text_config") or self.config).get("layer_types") or ()

    @property
    def context_tokens(self) -> int | None:
        """The number of positions that the language model has, if its config or its class says so."""
        tokens = self.tower_settings("text").get("max_position_embeddings")
        if tokens is not None and not (isinstance(tokens, int) and tokens > 0):
            raise RecipeError(
                f"{self.location}: max_position_embeddings must be a whole number above 0, not {tokens!r:.40}"
            )
        return tokens

    def tower_settings(self, tower: str) -> dict[str, Any]:
        """Returns the config of the ``text`` or ``vision`` model, with the defaults that it may leave out."""
        from transformers import CONFIG_MAPPING

        saved = self.config.get(f"{tower}_config") or (self.config if tower == "text" else {})
        if saved.get("model_type") not in CONFIG_MAPPING:
            return dict(saved)
        defaults = CONFIG_MAPPING[saved["model_type"]]()
        defaults = (defaults.get_text_config() if tower == "text" else defaults).to_dict()
        # These follow from other sizes, so their defaults would belong to another model.
        derived = ("head_dim", "layer_types", "num_key_value_heads")
        return {key: value for key, value in defaults.items() if key not in derived} | dict(saved)

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the model's config, or the default of its class, says so."""
        from transformers import CONFIG_MAPPING

        model_type = self.config.get("model_type")
        is_by_default = model_type in CONFIG_MAPPING and getattr(
            CONFIG_MAPPING[model_type], "is_encoder_decoder", False
        )
        return bool(self.config.get("is_encoder_decoder", is_by_default))

    @property
    def has_own_positions(self) -> bool:
        """Whether the model computes its positions from the grids of its pictures, or may do so."""
        from transformers import CONFIG_MAPPING

        if (model_type := self.config.get("model_type")) not in CONFIG_MAPPING:
            return True
        module = import_module(CONFIG_MAPPING[model_type].__module__.replace(".configuration_", ".modeling_"))
        return any(hasattr(value, "get_rope_index") for value in vars(module).values())

    @property
    def has_plain_attention(self) -> bool:
        """Whether only attention that finds the borders of packed samples mixes the language model's tokens.

        Linear attention, convolutions and state-space layers carry one sample over into the next.
        """
        language_model = (self.config.get("text_config") or {}).get("model_type")
        is_known = language_model is None or language_model in _PACKING_LANGUAGE_MODELS
        return is_known and all(
            layer in ("full_attention", "sliding_attention") for layer in self.layer_types
        )

    def chat_template(self) -> str | None:
        """Returns the processor's chat template, from the first of the places that transformers tries."""
        if not self.location:
            return None
        template = read_model_json(self.location, "chat_template.json").get("chat_template")
        template = template or read_model_text(self.location, "chat_template.jinja")
        return template or self.processor.get("chat_template")
