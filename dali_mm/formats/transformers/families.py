"""The model families that ``format: transformers`` knows. A family is one file, and one line here."""

import logging

from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.family import Family
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.transformers.qwen2_5_vl import Qwen25VL
from dali_mm.formats.transformers.qwen2_vl import Qwen2VL
from dali_mm.formats.transformers.qwen3_vl import Qwen3VL

FAMILIES: dict[str, type[Family]] = {
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
}
DEFAULT_FAMILY = "qwen2_vl"


def family_name(files: ModelFiles, given: str | None) -> str:
    """Returns the family that the recipe or the model's files name. If both name one, they must agree."""
    model = files.model_name
    if (model or "").startswith("qwen3_5") or "linear_attention" in files.layer_types:
        raise RecipeError(
            f"format: {files.location} has linear attention, which leaks between packed samples"
        )
    recognised = next((name for name, family in FAMILIES.items() if model in family.model_names), None)
    if given and recognised and given != recognised:
        raise RecipeError(f"format.family: {files.location} is a {recognised}, not a {given}")
    if name := given or recognised:
        return name
    if model:
        raise RecipeError(
            f"format: {files.location} is a {model}, which is none of {', '.join(FAMILIES)}; "
            "set format.family if it reads the same inputs as one of them"
        )
    if files.location:
        message = "%s does not name a family, so %s is assumed; set format.family"
        logging.getLogger("dali_mm").warning(message, files.location, DEFAULT_FAMILY)
    return DEFAULT_FAMILY
