"""A processor for each image-text model type of transformers, from its classes' defaults."""

import inspect
import re
import sys

import transformers
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    modeling_auto,
    processing_auto,
    video_processing_auto,
)

from tests.support.families import _HALVES, _template, _tokenizer

MODEL_TYPES = sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
# The processors of the released checkpoints, where transformers has no table of them.
PROCESSORS = {
    "cosmos3_omni": "Qwen3VLProcessor",
    "fast_vlm": "LlavaProcessor",
    "glm_ocr": "Glm46VProcessor",
    "glmga": "Glm46VProcessor",
    "mistral4": "PixtralProcessor",
    "qwen2_5_omni_thinker": "Qwen2_5OmniProcessor",
    "qwen3_omni_moe_thinker": "Qwen3OmniMoeProcessor",
}
_QWEN = "<|vision_start|>", "<|vision_end|>"
_GLM = "<|begin_of_{0}|>", "<|end_of_{0}|>"
# What the released chat templates write around a medium's token, by the start of the processor's name.
WRAPPERS = {
    "Qwen2_5Omni": ("<vision_bos_token>", "<vision_eos_token>"),
    "Qwen3Omni": ("<vision_bos_token>", "<vision_eos_token>"),
    "Qwen": _QWEN,
    "Cosmos": _QWEN,
    "Glm": _GLM,
    "GotOcr2": ("<img>", "</img>"),
    "HunYuan": ("<image_start_token>", "<image_end_token>"),
}
ARGUMENTS = {
    "LlavaProcessor": {
        "patch_size": 14,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    },
    "LlavaNextProcessor": {
        "patch_size": 14,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    },
    "LlavaNextVideoProcessor": {"patch_size": 14, "vision_feature_select_strategy": "default"},
    "LlavaOnevisionProcessor": {"num_image_tokens": 729, "vision_feature_select_strategy": "full"},
    "Granite4VisionProcessor": {"patch_size": 14, "vision_feature_select_strategy": "full"},
    "PerceptionLMProcessor": {"patch_size": 14},
    "Blip2Processor": {"num_query_tokens": 32},
}
PART_ARGUMENTS = {
    "Ernie4_5_VLMoeVideoProcessor": {"draw_on_frames": False},  # The font comes with the checkpoint.
    "LlavaNextImageProcessor": {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}},
    "SmolVLMVideoProcessor": {"fps": 1, "num_frames": 64, "max_image_size": {"longest_edge": 364}},
    "SiglipImageProcessor": {"image_seq_length": 256},
}


def _part(table, model_type, processor):
    """That of the model type, or else that of the type in whose module the processor lies."""
    for key in (
        model_type,
        processor.__module__.split(".")[2],
        {"LlavaProcessor": "llava", "InternVLProcessor": "got_ocr2"}.get(processor.__name__),
    ):
        if names := table.get(key):
            names = (
                [names]
                if isinstance(names, str)
                else [names.get("torchvision"), names.get("pil")]
                if isinstance(names, dict)
                else names[::-1]
            )
            name = next(filter(None, names))
            return getattr(transformers, name)(**PART_ARGUMENTS.get(name, {}))
    return None


def _words(processor, wrappers):
    """It has each token that the processor's source spells or asks its tokenizer for."""
    modules = {base.__module__ for base in processor.__mro__ if ".models." in base.__module__}
    source = "".join(inspect.getsource(sys.modules[module]) for module in sorted(modules))
    names = set(re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source))
    names -= {
        "add_bos_token",
        "add_eos_token",
        *transformers.PreTrainedTokenizerBase.SPECIAL_TOKENS_ATTRIBUTES,
    }
    spelt = re.findall(r'"(<[^\s<>"{}]+>|\[[A-Z_]+\]|<\uff5c[^\uff5c]+\uff5c>|\]<\][a-z ]+\[>\[)"', source)
    controls = {*spelt, "<turn>", "</turn>", "|SPEAKER|", "|NEWLINE|"} | {
        one.format(kind) for one in wrappers for kind in ("image", "video")
    }
    # Where the source also spells such a token, a released tokenizer has that spelling.
    spellings = dict(re.findall(r'self\.(\w+_token) = \(?\s*"(<[^"]+>)"', source))
    named = {name: spellings.get(name, f"<{name}>") for name in sorted(names)}
    return _tokenizer(sorted({*controls, *named.values()} - {""}), **named)


def write_processor(folder, model_type):
    """Raises ``LookupError`` if transformers has no processor with a tokenizer and pictures for the type."""
    name = PROCESSORS.get(model_type) or processing_auto.PROCESSOR_MAPPING_NAMES.get(model_type)
    if name is None:
        raise LookupError("transformers lists no processor for it")
    class_ = getattr(transformers, name)
    wrappers = next((pair for start, pair in WRAPPERS.items() if name.startswith(start)), ("", ""))
    parameters, parts = inspect.signature(class_.__init__).parameters, {"tokenizer": _words(class_, wrappers)}
    tables = {
        "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
        "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
        "feature_extractor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
        "audio_processor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
    }
    parts |= {key: _part(table, model_type, class_) for key, table in tables.items() if key in parameters}
    if name == "Qwen3VLProcessor":
        parts["image_processor"] = transformers.Qwen2VLImageProcessor(patch_size=16, **_HALVES)
    if not parts.get("image_processor"):
        raise LookupError("transformers lists no image processor for it")
    parts |= {key: parts["tokenizer"] for key in parameters if key.endswith("_tokenizer")}
    if "feature_extractor" in parts:
        parts["feature_extractor"] = parts["feature_extractor"] or transformers.WhisperFeatureExtractor()
    processor = class_(**parts, **ARGUMENTS.get(name, {}))
    markers = {
        kind: str(getattr(processor, f"{kind}_placeholder_token", token)).join(wrappers).format(kind)
        for kind in ("image", "video")
        if (token := getattr(processor, f"{kind}_token", None))
    }
    if name == "Gemma3Processor":
        markers = {"image": processor.boi_token}
    processor.chat_template = _template("", "<turn>%s\n", "</turn>\n", markers)
    processor.save_pretrained(folder)
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    return processor
