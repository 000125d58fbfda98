"""The recipe keys of ``format: transformers``."""

from typing import Annotated

from pydantic import Field, field_validator

from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.family_options import FamilyOptions
from dali_mm.recipe.recipe import FormatEntry
from dali_mm.recipe.resolved import ResolvedRecipe

_ARGUMENTS_OF_THE_LOADER = (
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages"),
    *("return_assistant_tokens_mask", "return_dict", "tokenize", "tools"),
)


class TransformersOptions(FamilyOptions):
    """The recipe keys of ``format: transformers``."""

    always_image: bool | None = None
    """With `true`, each packed sequence or padded batch that has no picture gets the model's smallest
    picture, blank and without loss. By default, batches get such blanks only where DDP and FSDP need them, on
    several ranks. `false` turns that off."""
    tokens_in_text: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Where a row's text spells one of these control tokens, such as `<|box_start|>`, it is encoded as that
    token. The spelling of any other control token stays plain text, and is reported."""
    chat_template_kwargs: dict[str, bool | int | str] = Field(default_factory=dict)
    """The variables that the model's chat template is given, such as `{enable_thinking: false}`."""
    generate: bool = False
    """Gives left-padded prompts for `model.generate(**batch)` instead of batches for training. If a row ends
    with an answer, that answer is left out of the prompt and put in `batch.references`.
    `Loader(recipe, mode="generate")` sets this key."""

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_variables(cls, variables: dict[str, bool | int | str]) -> dict[str, bool | int | str]:
        for name in variables:
            if name in _ARGUMENTS_OF_THE_LOADER:
                raise ValueError(f"{name} cannot be set, because dali-mm sets it for each row")
        return variables


def for_generation(recipe: ResolvedRecipe) -> ResolvedRecipe:
    """Returns a recipe of ``format: transformers`` with the format's key ``generate`` set."""
    if recipe.format.name != "transformers":
        raise RecipeError(
            f"format: prompts for generation need format 'transformers', not {recipe.format.name!r}"
        )
    keys = dict(recipe.format) | {"generate": True}
    return recipe.model_copy(update={"format": FormatEntry.model_validate(keys)})
