"""What each trainer reads. A format is one file here, and one line below."""

import logging
from collections.abc import Callable

from dali_mm.core.evaluation import EvaluationRecipe
from dali_mm.core.format import Format
from dali_mm.core.options import is_off_default, unknown
from dali_mm.core.recipe import Recipe
from dali_mm.errors import RecipeError
from dali_mm.packer.formats.g2vlm import G2VLM
from dali_mm.packer.formats.nanovlm import NanoVLM
from dali_mm.packer.formats.padded import Padded
from dali_mm.packer.formats.tokens import TokenBatches
from dali_mm.packer.formats.transformers import Transformers
from dali_mm.packer.formats.views import ViewBatches
from dali_mm.text.tokenizer import Tokenizer

FORMATS: dict[str, Callable[[Recipe, Tokenizer], Format]] = {
    "g2vlm": G2VLM,
    "nanovlm": NanoVLM,
    "padded": Padded,
    "tokens": TokenBatches,
    "transformers": Transformers,
    "views": ViewBatches,
}


def open_format(recipe: Recipe, tokenizer: Tokenizer) -> Format:
    if recipe.format.name not in FORMATS:
        raise RecipeError(f"format: {unknown('format', recipe.format.name, FORMATS)}")
    format_ = FORMATS[recipe.format.name](recipe, tokenizer)
    if isinstance(recipe, EvaluationRecipe):
        recipe = recipe.training  # The keys that evaluation changes are not the user's.
    for key in (key for key in (*format_.refuses, *format_.ignores) if is_off_default(recipe, key)):
        if key == "colour" and recipe.colour is None:
            continue  # Turning off what is not there asks for nothing.
        message = f"{key}: format {recipe.format.name!r} has no use for it"
        if key in format_.refuses:
            raise RecipeError(message)
        logging.getLogger("dali_mm").warning(message)
    return format_
