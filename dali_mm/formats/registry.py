"""The formats that a recipe can name. To add a built-in format, list its class in ``BUILT_IN_FORMATS``."""

from collections.abc import Callable
from typing import TypeVar

from dali_mm.core.format import Capacity, Format
from dali_mm.core.notice import Notice
from dali_mm.core.tokenizer import Tokenizer
from dali_mm.errors import RecipeError
from dali_mm.formats.checked import with_checks
from dali_mm.formats.g2vlm.format import G2VLM
from dali_mm.formats.markup.format import Padded
from dali_mm.formats.nanovlm.format import NanoVLM
from dali_mm.formats.tokens.format import TokenBatches
from dali_mm.formats.transformers.format import Transformers
from dali_mm.formats.transformers.model_files import ModelFiles
from dali_mm.formats.views import ViewBatches
from dali_mm.recipe.options import unknown
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.usage import check_usage
from dali_mm.sources.kinds import KINDS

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


def open_format(recipe: ResolvedRecipe, tokenizer: Tokenizer) -> Format:
    """Builds the recipe's format, and checks that it can read the sources and honour the recipe's keys."""
    name = recipe.format.name
    if name not in FORMATS:
        raise RecipeError(
            f"format: {unknown('format', name, FORMATS)} (a format of your own needs its module imported, "
            "as by `dali-mm --import MODULE`)"
        )
    _check_source_kinds(recipe, FORMATS[name].source_kinds)
    _check_default_format(recipe)
    format_ = FORMATS[name](recipe, tokenizer)
    if not (isinstance(getattr(format_, "capacity", None), Capacity) and hasattr(format_, "options")):
        raise RecipeError(
            f"format: the constructor of format {name!r} must call super().__init__(recipe, tokenizer) and "
            "set self.capacity"
        )
    if any(
        entry.model_extra and entry.model_extra.get("colour") is not None for entry in recipe.written.sources
    ):
        format_.uses = (*format_.uses, "colour")
    for key in check_usage(recipe.written, format_.uses, format_.ignores):
        message = f"{key}: format {name!r} has no use for it, so it is ignored."
        if key == "colour" and "conversations" in recipe.contents.values():
            message += " To augment the pictures of a source of conversations, give it `colour: {}`."
        if key == "views" and name == "transformers":
            message += " To get views of the pictures, set `format.second_encoder`."
        format_.notices.append(Notice(f"unused {key}", message))
    if allow_in_text := getattr(tokenizer, "allow_in_text", None):
        # The format's own keys may spell the tokens that it puts around a picture.
        reserved = f"{format_.structure} {dict(recipe.format)}"
        format_.tokens_in_text = (*format_.tokens_in_text, *allow_in_text(reserved))
    return format_


def _check_default_format(recipe: ResolvedRecipe) -> None:
    model = None if "format" in recipe.model_fields_set else ModelFiles.of(recipe, None).model_name
    if model and not model.lower().startswith(("qwen2_vl", "qwen2vl", "g2vlm")):
        raise RecipeError(
            f"format: the tokenizer is that of a {model}, but the default format is G2VLM's, which is built "
            "on Qwen2-VL; set `format: transformers`"
        )


def _check_source_kinds(recipe: ResolvedRecipe, contents: tuple[str, ...]) -> None:
    for index, (name, options) in enumerate(recipe.source_options.items()):
        if recipe.contents[name] not in contents:
            kinds = " or ".join(repr(kind) for kind in KINDS if KINDS[kind].content in contents)
            can_be_named = recipe.contents[name] == "scenes" and "conversations" in contents
            raise RecipeError(
                f"format {recipe.format.name!r} reads sources of kind {kinds}, but sources[{index}] is of "
                f"kind {options.kind!r}" + ". Conversations can name scenes with `scenes_from`" * can_be_named
            )
