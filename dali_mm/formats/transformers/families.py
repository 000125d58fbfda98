"""The model families of ``format: transformers``. To add one, write its file and list it in ``FAMILIES``."""

from typing import Any

from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.family import Family
from dali_mm.formats.transformers.gemma3 import Gemma3
from dali_mm.formats.transformers.glm4v import Glm4v
from dali_mm.formats.transformers.idefics3 import Idefics3
from dali_mm.formats.transformers.internvl import InternVL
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
)
FAMILIES = {family.name: family for family in _CLASSES}
"""The class of each family, by the name that ``format.family`` takes."""
DEFAULT_FAMILY = "qwen2_vl"


def open_family(recipe: ResolvedRecipe, tokenizer: Tokenizer, options: Any) -> Family:
    """Reads the files of the recipe's model, and returns its family. ``options`` are ``FamilyOptions``."""
    files = ModelFiles.of(recipe, options.processor)
    name = family_name(files, options.family)
    with wrap_processor_errors(files, name):
        family = FAMILIES[name](files, recipe, tokenizer, options)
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
    if requested and recognised and requested != recognised:
        raise RecipeError(f"format.family: {files.location} is a {recognised}, not a {requested}")
    if name := requested or recognised:
        return name
    if model_name:
        raise RecipeError(
            f"format: {files.location} is a {model_name}, which is none of {', '.join(FAMILIES)}; "
            "set format.family if it reads the same inputs as one of them"
        )
    return DEFAULT_FAMILY
