"""The recipe keys of every source that reads rows, and the user's function that may transform each row."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import Field, field_serializer

from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.recipe.options import unknown
from dali_mm.recipe.sources import SourceOptions
from dali_mm.sources.rows.fields import present_fields
from dali_mm.util.parent_calls import ParentFunction

ALL_SPLITS = "all"
"""The ``split`` that reads training and test data together."""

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
        raise RecipeError('register_transform: a name is required, as in @register_transform("mine")')

    def register(function: _Function) -> _Function:
        _TRANSFORMS[name] = function
        return function

    return register


class RowOptions(SourceOptions):
    """The recipe keys of every source that reads rows."""

    split: Annotated[str, Field(min_length=1)] | None = None
    """Reads only this one of the dataset's own splits, such as `train` or `validation`. A source with
    training and test data needs this key, and `all` reads both."""
    transform: str | RowFunction | None = None
    """Your function that converts each raw row to a row of this kind. Give the name under which it was
    registered with `register_transform`. A recipe that is a dict may also hold the function itself."""

    @field_serializer("transform", when_used="json-unless-none", check_fields=False)
    def _by_name(self, transform: Any) -> str:
        return transform if isinstance(transform, str) else "a function"


class Transform:
    """Applies the ``transform`` of a source to its rows."""

    def __init__(self, transform: str | RowFunction, where: str) -> None:
        if isinstance(transform, str) and transform not in _TRANSFORMS:
            cause = (
                unknown("transform", transform, _TRANSFORMS)
                if _TRANSFORMS
                else f"unknown transform {transform!r}"
            )
            raise RecipeError(
                f"{where}.transform: {cause} (its module must be imported, as by `dali-mm --import MODULE`)"
            )
        function = _TRANSFORMS[transform] if isinstance(transform, str) else transform
        parameters = inspect.signature(function).parameters.values()
        takes_number = any(
            parameter.name == "idx" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters
        )
        self._apply = ParentFunction(partial(_transformed, function, takes_number))

    def __call__(self, row: Mapping[str, Any], number: int) -> Mapping[str, Any]:
        """Returns the transformed row without its null fields.

        Raises ``DataError`` if the user's function raises an exception or returns None.
        """
        return self._apply(number, dict(row))


def _transformed(
    function: RowFunction, takes_number: bool, number: int, row: dict[str, Any]
) -> Mapping[str, Any]:
    try:
        result = function(row, idx=number) if takes_number else function(row)
    except DataError:
        raise
    except Exception as error:  # The user's function may raise anything.
        raise DataError(f"its transform raised {error!r}") from error
    if result is None:
        raise DataError("its transform returned None, so the row is left out", Reason.FILTERED)
    if not isinstance(result, Mapping | str):
        raise DataError(f"its transform must return a dict or None, not {result!r:.40}")
    return present_fields(result)
