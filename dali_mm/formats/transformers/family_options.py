"""The keys of ``format: transformers`` that select a model family and its settings."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from dali_mm.core.format import FormatOptions
from dali_mm.formats.transformers.families import FAMILIES


class FamilyOptions(FormatOptions):
    """The recipe keys that a ``Family`` reads."""

    family: Literal[tuple(FAMILIES)] | None = None  # type: ignore[valid-type]
    """Selects the model family whose inputs the batch holds. By default the family is read from the model's
    files, and without those it is `qwen2_vl`. Any other model is `learnt` from its processor. Name a
    fused family for a model that takes that family's inputs, which is faster."""
    processor: str | Path | None = None
    """The model's `config.json` and its processor's settings are read from this folder or Hugging Face name.
    By default they are read from the tokenizer's location, even if the tokenizer is given as an object."""
    image_processor: dict[str, Any] = Field(default_factory=dict)
    """These settings replace those that the model's image processor has saved, for example
    `{size: {longest_edge: 1024}}` for SmolVLM or `{max_patches: 4}` for InternVL. The fused Qwen and GLM
    families take the section `images` instead."""
    tokens_per_second: Annotated[float, Field(gt=0, le=1000)] | None = None
    """Qwen2.5-VL advances a video's position ids on the time axis by this much for each second of video. By
    default the value is read from `config.json`."""
