"""What each trainer reads. A format is one file here, and one line below."""

from collections.abc import Callable

from dali_mm.core.format import Format
from dali_mm.core.options import unknown
from dali_mm.core.recipe import Recipe
from dali_mm.errors import RecipeError
from dali_mm.packer.formats.g2vlm import G2VLM
from dali_mm.packer.formats.nanovlm import NanoVLM
from dali_mm.packer.formats.padded import Padded
from dali_mm.packer.formats.tokens import TokenBatches
from dali_mm.packer.formats.transformers import Transformers
from dali_mm.packer.formats.views import Views
from dali_mm.text.tokenizer import Tokenizer

FORMATS: dict[str, Callable[[Recipe, Tokenizer], Format]] = {
    "g2vlm": G2VLM,
    "nanovlm": NanoVLM,
    "padded": Padded,
    "tokens": TokenBatches,
    "transformers": Transformers,
    "views": Views,
}


def open_format(recipe: Recipe, tokenizer: Tokenizer) -> Format:
    if recipe.format.name not in FORMATS:
        raise RecipeError(f"format: {unknown('format', recipe.format.name, FORMATS)}")
    return FORMATS[recipe.format.name](recipe, tokenizer)
