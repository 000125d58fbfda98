"""The recipe keys of ``format: transformers``."""

from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator
from typing_extensions import Self

from dali_mm.errors import RecipeError
from dali_mm.formats.transformers.family_options import FamilyOptions
from dali_mm.recipe.options import Options, as_several
from dali_mm.recipe.recipe import FormatEntry
from dali_mm.recipe.resolved import ResolvedRecipe
from dali_mm.recipe.sections import Side, sides

_ARGUMENTS_OF_THE_LOADER = (
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages"),
    *("return_assistant_tokens_mask", "return_dict", "tokenize", "tools"),
)


_Channels = tuple[float, float, float]
_Deviation = Annotated[float, Field(gt=0)]


class SecondEncoderOptions(Options):
    """The key ``format.second_encoder``, which delivers each picture and video frame as a view too."""

    style: Literal["beside", "keyword", "vg_llm", "spatial_mllm"] = "beside"
    """With `beside`, the views are in `batch.views` and do not reach the model. With `keyword`, the model
    gets them as its argument `views`. `vg_llm` and `spatial_mllm` give the whole batch of those models."""
    size: Side | Annotated[tuple[Side, Side], sides("width", "height")] | None = None
    """The longer side of a view in pixels, or a fixed `{width, height}`. By default, a view for Qwen-VL or
    GLM has a patch for each patch of its picture, and any other has a longer side of 37 patches."""
    patch: Side = 14
    """The side of the second encoder's patches. A view's sides are multiples of it."""
    mean: _Channels = (0.0, 0.0, 0.0)
    """The values that are subtracted from red, green and blue, which run from 0 to 1."""
    std: tuple[_Deviation, _Deviation, _Deviation] = (1.0, 1.0, 1.0)
    """The values that the channels are divided by after that."""

    @model_validator(mode="after")
    def _fits_the_patch(self) -> Self:
        if any(side % self.patch for side in as_several(self.size) or ()):
            raise ValueError(f"size must be a multiple of the patch of {self.patch}, not {self.size}")
        is_free = self.style in ("beside", "keyword")
        return self._only_with(is_free, "style 'beside' or 'keyword'", "size", "patch", "mean", "std")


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
    second_encoder: SecondEncoderOptions | None = None
    """Delivers each picture and video frame once more, as a view for a geometry encoder, with any depth and
    camera that it has. `{}` takes the defaults."""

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
