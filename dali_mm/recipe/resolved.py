"""A recipe after its sources have been validated by their kinds, for training or for evaluation."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from dali_mm.errors import RecipeError
from dali_mm.recipe.options import Options
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sampling import holds_rows_out
from dali_mm.recipe.sections import DropoutOptions
from dali_mm.recipe.sources import Content, SourceOptions
from dali_mm.recipe.view_settings import Augmentations, ViewSettings, augmentations_of, view_settings

_Section = TypeVar("_Section", bound=Options)
_DERIVED = Field(exclude=True)


class ResolvedRecipe(Recipe):
    """What everything after ``sources.open.resolve`` works from. Its mappings go by the sources' names.

    To change a source, the ``views`` or the ``colour``, resolve a changed copy.
    """

    mode: Annotated[Literal["train", "eval"], _DERIVED]
    """An evaluation gives each held-out row once, in file order and without augmentation."""
    written: Annotated[Recipe, _DERIVED]
    """The recipe before evaluation changed it, whose keys are those that the user set."""
    source_options: Annotated[Mapping[str, SourceOptions], _DERIVED]
    contents: Annotated[Mapping[str, Content], _DERIVED]
    view_settings: Annotated[Mapping[str, ViewSettings], _DERIVED]
    augmentations: Annotated[Augmentations, _DERIVED]
    is_packing_proven: Annotated[bool, _DERIVED] = False
    """Whether the model that is trained has shown that it keeps packed samples apart."""

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        options: Mapping[str, SourceOptions],
        contents: Mapping[str, Content],
        training: Recipe | None = None,
    ) -> "ResolvedRecipe":
        """Merges each source's settings with the recipe's. An evaluation has a ``training`` recipe."""
        if training:
            options = {name: without_augmentation(one) for name, one in options.items()}
        settings = view_settings(recipe, options, contents, is_evaluation=training is not None)
        keys: dict[str, Any] = {key: getattr(recipe, key) for key in Recipe.model_fields}
        resolved = cls.model_construct(
            recipe.model_fields_set,
            **keys,
            mode="eval" if training else "train",
            written=training or recipe,
            source_options=options,
            contents=contents,
            view_settings=settings,
            augmentations=augmentations_of(settings.values()),
        )
        resolved._folder = recipe.folder
        for name, content in contents.items():
            if recipe.weigh_by == "labels" and content in ("scenes", "tokens"):
                raise RecipeError(f"weigh_by: source {name!r} has no labelled tokens to count")
        return resolved

    @property
    def holds_rows_out(self) -> bool:
        """Whether any source sets some of its data aside for evaluation."""
        return any(map(holds_rows_out, self.source_options.values()))

    def for_evaluation(self) -> "ResolvedRecipe":
        """Returns the evaluation of the sources that hold rows out, or of all sources if none does."""
        if self.mode == "eval":
            return self
        entries, options, keeps_all = [], {}, not self.holds_rows_out
        for entry, (name, source) in zip(self.sources, self.source_options.items(), strict=True):
            if keeps_all or holds_rows_out(source):
                keys = {"name": name, "weight": 1.0, "mandatory": False, "repeat": 1}
                if not keeps_all:
                    keys |= {"limit": None, "subset": "first"}  # These keys count only training rows.
                entries.append(entry.model_copy(update=keys))
                options[name] = source.model_copy(update=keys)
        # The seed is fixed so that runs with different seeds are validated on the same frames.
        changes = {
            "seed": 0,
            "epochs": 1,
            "shuffle": False,
            "weigh_by": "samples",
            "colour": None,
            "dropout": DropoutOptions(),
        }
        recipe = without_augmentation(self).model_copy(update=changes | {"sources": tuple(entries)})
        return self.of(recipe, options, {name: self.contents[name] for name in options}, self.written)


def without_augmentation(options: _Section) -> _Section:
    """Returns a copy of a section with ``in_evaluation`` applied to it and to every section inside it."""
    inner_sections = {
        key: without_augmentation(value) for key, value in options if isinstance(value, Options)
    }
    return options.model_copy(update=inner_sections | dict(options.in_evaluation))
