"""The model families of ``format: transformers``: the fused ones, and the learnt one for all others."""

from collections.abc import Callable
from typing import Any

from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.family import Family
from dali_mm.formats.transformers.gemma3 import Gemma3
from dali_mm.formats.transformers.glm4v import Glm4v
from dali_mm.formats.transformers.idefics3 import Idefics3
from dali_mm.formats.transformers.internvl import InternVL
from dali_mm.formats.transformers.learnt_family import LearntFamily
from dali_mm.formats.transformers.llava import Llava
from dali_mm.formats.transformers.llava_next import LlavaNext
from dali_mm.formats.transformers.llava_onevision import LlavaOnevision
from dali_mm.formats.transformers.mistral3 import Mistral3
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.processor import wrap_processor_errors
from dali_mm.formats.transformers.qwen2_5_vl import Qwen25VL
from dali_mm.formats.transformers.qwen2_vl import Qwen2VL
from dali_mm.formats.transformers.qwen3_5 import Qwen35
from dali_mm.formats.transformers.qwen3_vl import Qwen3VL
from dali_mm.formats.transformers.smolvlm import SmolVLM
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.util.versions import has_transformers

_CLASSES: tuple[type[Family], ...] = (
    Qwen2VL,
    Qwen25VL,
    Qwen3VL,
    Qwen35,
    Glm4v,
    Idefics3,
    SmolVLM,
    Llava,
    LlavaNext,
    LlavaOnevision,
    InternVL,
    Gemma3,
    Mistral3,
    LearntFamily,
)
FAMILIES = {family.name: family for family in _CLASSES}
"""The class of each family, by the name that ``format.family`` takes."""
DEFAULT_FAMILY = "qwen2_vl"


def open_family(
    recipe: ResolvedRecipe, tokenizer: Tokenizer, options: Any, use: Callable[[Family], None]
) -> Family:
    """Returns the family of the recipe's model, which ``use`` has accepted.

    A listed model whose processor has settings that its fused family cannot follow is learnt instead.
    """
    files = ModelFiles.of(recipe, options.processor)
    name = family_name(files, options.family)
    if files.config.get("model_type") not in (None, *FAMILIES[name].model_names) and files.is_encoder_decoder:
        raise RecipeError(f"format: {files.location} cannot be fed, because it is an encoder-decoder model")

    def opened(name: str) -> Family:
        with wrap_processor_errors(files, name):
            family = FAMILIES[name](files, recipe, tokenizer, options)
        use(family)
        return family

    try:
        family = opened(name)
    except RecipeError as error:
        is_about_processor = str(error).startswith((files.unusable_settings, f"format: the family {name} "))
        if options.family or name == LearntFamily.name or not is_about_processor:
            raise
        try:
            family = opened(LearntFamily.name)
        except RecipeError:
            raise error from None
        family.report(
            "learnt family", f"The model's own processor arranges the pixels, which is slower: {error}"
        )
    if files.location and not (options.family or files.model_name or family.recognises(files)):
        family.report(
            "assumed family",
            f"{files.location} does not name a family, so {name} is assumed; set format.family.",
        )
    return family


def family_name(files: ModelFiles, requested: str | None) -> str:
    """Returns the family that the recipe or the model's files name. If both name one, they must agree."""
    model_name = files.model_name
    recognised = next((name for name, family in FAMILIES.items() if family.recognises(files)), None)
    if recognised and requested not in (None, recognised, LearntFamily.name):
        raise RecipeError(f"format.family: {files.location} is a {recognised}, not a {requested}")
    if name := requested or recognised:
        # Older processors do not tell the other hand-written families their layouts.
        return name if has_transformers("5.27") or issubclass(FAMILIES[name], Qwen2VL) else LearntFamily.name
    if model_name:
        return LearntFamily.name
    return DEFAULT_FAMILY
