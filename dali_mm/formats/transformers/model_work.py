"""Derives the rates of a model's work from its configuration, by counting multiplications."""

from collections.abc import Mapping
from typing import Any

from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.recipe.sections import WorkOptions

_VIEW_PIXEL = 24 * 12 * 1024**2 / 14**2
"""The multiplications for a pixel of a view, in an encoder of the size of DINOv2-L."""


def model_work(files: ModelFiles) -> WorkOptions:
    """Returns the model's rates. Where its configuration lacks a size, those of Qwen2.5-VL-3B stand in."""
    text, vision = files.tower_settings("text"), files.tower_settings("vision")
    width, layers = _size(text, "hidden_size"), _size(text, "num_hidden_layers")
    if not (width and layers):
        return WorkOptions()
    heads = _size(text, "num_attention_heads") or 1
    head = _size(text, "head_dim") or width // heads
    queries, keys = heads * head, (_size(text, "num_key_value_heads") or heads) * head
    experts = _size(text, "num_experts_per_tok") * _size(text, "moe_intermediate_size", "intermediate_size")
    inner = experts or _size(text, "intermediate_size") or 4 * width
    token = width * (layers * (2 * queries + 2 * keys + 3 * inner) + _size(text, "vocab_size"))
    full_layers = list(text.get("layer_types") or ["full_attention"] * layers).count("full_attention")
    # Each token meets half of the others, once for their keys and once for their values.
    rates = {"attention_tokens": token / (max(1, full_layers) * queries)}
    rates["view_pixels"] = token / _VIEW_PIXEL

    width, layers = _size(vision, "embed_dim", "hidden_size"), _size(vision, "depth", "num_hidden_layers")
    if width and layers and (area := _size(vision, "patch_size") ** 2):
        inner = _size(vision, "intermediate_size") or (_size(vision, "mlp_ratio") or 4) * width
        is_gated = vision.get("hidden_act") == "silu"
        patch = layers * width * (4 * width + (2 + is_gated) * inner)
        full_layers = len(vision.get("fullatt_block_indexes") or range(layers))
        rates["picture_pixels"] = area * token / patch
        rates["attention_pixels"] = area * patch / (2 * full_layers * width)
    return WorkOptions(**rates)


def pixels_per_token(files: ModelFiles) -> int:
    """Returns the number of pixels that the encoder turns into one token, as far as the config says."""
    settings = {**files.config, **files.tower_settings("vision")}
    merged = _size(settings, "spatial_merge_size", "pooling_kernel_size", "scale_factor", "downsample_factor")
    return ((_size(settings, "patch_size") or 14) * (merged or 1)) ** 2


def _size(settings: Mapping[str, Any], *names: str) -> int:
    """Returns the first of these settings that is a number or a list of numbers, or else 0."""
    for value in map(settings.get, names):
        value = value[0] if isinstance(value, list | tuple) and value else value
        if isinstance(value, int | float) and value > 0:
            return int(value)
    return 0
