"""The recipe keys of every source that reads rows, and the user's function that may transform each row."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import Field, field_serializer

from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.recipe.options import unknown
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.fields import present_fields

RowFunction = Callable[..., Mapping[str, Any] | None]
_Function = TypeVar("_Function", bound=RowFunction)

_TRANSFORMS: dict[str, RowFunction] = {}


def register_transform(name: str) -> Callable[[_Function], _Function]:
    """Decorates a function from a raw row to a row that dali-mm reads, for ``transform: <name>`` in a source.

    The function gets the row as a dict without its null fields, and the row's number as ``idx`` if it has an
    argument of that name. It returns the new row, or None to leave the row out. It must give the same result
    every time, and is called on several threads at once. If it raises, the row counts as a bad row.

    Args:
        name: The name that recipe files use. Registering it again replaces the earlier function.
    """
    if not isinstance(name, str):
        raise RecipeError('register_transform: it takes a name, as in @register_transform("mine")')

    def register(function: _Function) -> _Function:
        _TRANSFORMS[name] = function
        return function

    return register


class RowOptions(SourceOptions):
    split: Annotated[str, Field(min_length=1)] | None = None
    """Reads only one of the data's own splits, such as `train` or `validation`."""
    transform: str | RowFunction | None = None
    """Your function from each raw row to a row of this kind. Give the name that `register_transform` gave it,
    or in a recipe that is a dict, the function itself."""

    @field_serializer("transform", when_used="json-unless-none", check_fields=False)
    def _by_name(self, transform: Any) -> str:
        return transform if isinstance(transform, str) else "a function"


class Transform:
    """Applies the ``transform`` of a source to its rows."""

    def __init__(self, given: str | RowFunction, where: str) -> None:
        if isinstance(given, str) and given not in _TRANSFORMS:
            known = (
                unknown("transform", given, _TRANSFORMS) if _TRANSFORMS else f"unknown transform {given!r}"
            )
            raise RecipeError(
                f"{where}.transform: {known} (its module must be imported, as by `dali-mm --import MODULE`)"
            )
        self._function = _TRANSFORMS[given] if isinstance(given, str) else given
        parameters = inspect.signature(self._function).parameters.values()
        self._takes_number = any(p.name == "idx" or p.kind is p.VAR_KEYWORD for p in parameters)

    def __call__(self, row: Mapping[str, Any], number: int) -> Mapping[str, Any]:
        try:
            result = (
                self._function(dict(row), idx=number) if self._takes_number else self._function(dict(row))
            )
        except DataError:
            raise
        except Exception as error:  # The user's function may raise anything.
            raise DataError(f"its transform raised {error!r}") from error
        if result is None:
            raise DataError("its transform left it out", Reason.FILTERED)
        return present_fields(result)
