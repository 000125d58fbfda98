"""A training recipe as validation runs it."""

from typing import TypeVar

from pydantic import PrivateAttr

from dali_mm.recipe.options import Options
from dali_mm.recipe.recipe import Recipe
from dali_mm.recipe.sections import DropoutOptions
from dali_mm.recipe.sources import SourceEntry

_Section = TypeVar("_Section", bound=Options)


class EvaluationRecipe(Recipe):
    """Gives each held-out row once, in its files' order and without augmentation."""

    _training: Recipe = PrivateAttr()

    @property
    def training(self) -> Recipe:
        """The recipe as the user wrote it."""
        return self._training

    @classmethod
    def of(cls, recipe: Recipe, holding_out: list[bool]) -> "EvaluationRecipe":
        """``holding_out`` says for each source whether it has a ``holdout``."""
        named = zip(recipe.sources, recipe.source_names, holding_out, strict=True)
        sources = [
            _given_once(source, name, has_holdout)
            for source, name, has_holdout in named
            if has_holdout or not any(holding_out)
        ]
        # The seed is fixed so that runs with different seeds are validated on the same frames.
        changes = {"seed": 0, "epochs": 1, "shuffle": False, "colour": None, "dropout": DropoutOptions()}
        settings = dict(without_augmentation(recipe))
        settings.update(changes, sources=tuple(sources))
        evaluation = cls.model_construct(**settings)
        evaluation._folder, evaluation._training = recipe.folder, recipe
        return evaluation


def without_augmentation(options: _Section) -> _Section:
    """Applies ``in_evaluation`` of a section of a recipe, and of every section inside it."""
    inner = {key: without_augmentation(value) for key, value in options if isinstance(value, Options)}
    return options.model_copy(update=inner | dict(options.in_evaluation))


def _given_once(source: SourceEntry, name: str, has_holdout: bool) -> SourceEntry:
    changes = {"name": name, "weight": 1.0, "mandatory": False, "repeat": 1}
    if has_holdout:
        changes |= {"limit": None, "subset": "first"}  # They count training rows.
    return source.model_copy(update=changes)
