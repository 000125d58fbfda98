"""The formats that a recipe can name. To add a built-in format, list its class in ``BUILT_IN_FORMATS``."""

from collections.abc import Callable
from typing import TypeVar

from dali_mm.core.format import Capacity, Format
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.checked import with_checks
from dali_mm.formats.g2vlm.format import G2VLM
from dali_mm.formats.nanovlm.format import NanoVLM
from dali_mm.formats.padded.format import Padded
from dali_mm.formats.tokens.format import TokenBatches
from dali_mm.formats.transformers.format import Transformers
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.views import ViewBatches
from dali_mm.recipe.evaluation import EvaluationRecipe
from dali_mm.recipe.options import unknown
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.usage import check_usage
from dali_mm.sources import source_options
from dali_mm.sources.kinds import KINDS, named_kinds

_FormatType = TypeVar("_FormatType", bound=type[Format])

BUILT_IN_FORMATS: dict[str, type[Format]] = {
    "g2vlm": G2VLM,
    "nanovlm": NanoVLM,
    "padded": Padded,
    "tokens": TokenBatches,
    "transformers": Transformers,
    "views": ViewBatches,
}
"""The formats that come with dali-mm, by name."""
FORMATS = dict(BUILT_IN_FORMATS)
"""The built-in formats and those that users have registered, by name."""


def register_format(name: str) -> Callable[[_FormatType], _FormatType]:
    """Returns a decorator that registers a ``dali_mm.formats.Format`` subclass as ``format: <name>``.

    Args:
        name: A name that no built-in format has. Registering it again replaces the earlier class.
    """
    if not isinstance(name, str):
        raise RecipeError('register_format: it takes the name of the format, as in @register_format("mine")')
    if name in BUILT_IN_FORMATS:
        raise RecipeError(f"register_format: {name!r} is the name of a built-in format")

    def register(format_type: _FormatType) -> _FormatType:
        if not (isinstance(format_type, type) and issubclass(format_type, Format)):
            raise RecipeError(f"register_format: {format_type!r} is not a subclass of dali_mm.formats.Format")
        FORMATS[name] = with_checks(format_type, name)
        return format_type

    return register


def open_format(recipe: Recipe, tokenizer: Tokenizer) -> Format:
    """Builds the recipe's format, and checks that it can read the sources and honour the recipe's keys."""
    name = recipe.format.name
    if name not in FORMATS:
        raise RecipeError(
            f"format: {unknown('format', name, FORMATS)} (a format of your own needs its module imported, "
            "as by `dali-mm --import MODULE`)"
        )
    # Evaluation overrides some keys, so the checks use the training recipe that the user wrote.
    user_recipe = recipe.training if isinstance(recipe, EvaluationRecipe) else recipe
    _check_source_kinds(user_recipe, FORMATS[name].source_kinds)
    _check_default_format(user_recipe)
    format_ = FORMATS[name](recipe, tokenizer)
    if not (isinstance(getattr(format_, "capacity", None), Capacity) and hasattr(format_, "options")):
        raise RecipeError(
            f"format: the constructor of format {name!r} must call super().__init__(recipe, tokenizer) and "
            "set self.capacity"
        )
    check_usage(user_recipe, format_.uses, format_.ignores)
    if allow_in_text := getattr(tokenizer, "allow_in_text", None):
        # The format's own keys may spell the tokens that it puts around a picture.
        reserved = f"{format_.structure} {dict(recipe.format)}"
        format_.tokens_in_text = (*format_.tokens_in_text, *allow_in_text(reserved))
    return format_


def _check_default_format(recipe: Recipe) -> None:
    model = None if "format" in recipe.model_fields_set else ModelFiles.of(recipe, None).model_name
    if model and not model.lower().startswith(("qwen2_vl", "qwen2vl", "g2vlm")):
        raise RecipeError(
            f"format: the tokenizer is that of a {model}, but the default format is G2VLM's, which is built "
            "on Qwen2-VL; set `format: transformers`"
        )


def _check_source_kinds(recipe: Recipe, contents: tuple[str, ...]) -> None:
    for index, options in enumerate(source_options(recipe)):
        if KINDS[options.kind].content not in contents:
            kinds = " or ".join(repr(kind) for kind in named_kinds() if KINDS[kind].content in contents)
            raise RecipeError(
                f"format {recipe.format.name!r} reads sources of kind {kinds}, but sources[{index}] is of "
                f"kind {options.kind!r}"
            )
