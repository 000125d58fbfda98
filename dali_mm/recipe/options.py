"""The base class of a recipe's sections, whose validation errors name the key that is wrong."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from typing_extensions import Self

from dali_mm.errors import RecipeError

_URL = re.compile(r"[\w+.:-]+://")
_UNION_MEMBER = re.compile(r"\[|^constrained-|^(str|int|float|bool)$")


def unknown(what: str, value: object, known: Iterable[str]) -> str:
    """Returns the message for an unknown name, which suggests the closest known name or lists them all."""
    names = list(known)
    nearest = difflib.get_close_matches(
        str(value).replace("color", "colour").replace("gpu", "cuda"), names, n=1
    )
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {what} {value!r}; {advice}"


def is_url(location: object) -> bool:
    """Returns whether a value is a string that starts with a URL scheme, such as ``s3://``."""
    return isinstance(location, str) and "://" in location and bool(_URL.match(location))


def as_location(value: Any) -> Path | str:
    """Returns a URL as a string and a local path as a ``Path``. A ``file://`` URL is a local path."""
    if isinstance(value, str) and value.startswith("file://"):
        value = value.removeprefix("file://")
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"must be a path or a URL, not {value!r:.80}")
    return str(value) if is_url(value) else Path(value)


def _as_roots(value: Any) -> Any:
    return tuple(map(as_location, value)) if value and isinstance(value, list | tuple) else as_location(value)


def _as_data(value: Any) -> Any:
    if hasattr(value, "num_shards") and not hasattr(value, "__len__"):
        raise ValueError(
            "a streamed dataset cannot be resumed exactly; name its files instead, as in "
            "hf://datasets/OWNER/NAME/data/train-*.parquet"
        )
    is_rows = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return value if is_rows and not isinstance(value, str | bytes | Mapping) else as_location(value)


def as_several(value: Any) -> Any:
    """Wraps a single string or number in a tuple, so that a key takes either one value or a list."""
    return (value,) if isinstance(value, str | int | float) else value


PathOrUrl = Annotated[Any, BeforeValidator(as_location)]
"""The type of a key that holds a local path or a URL."""
Roots = Annotated[Any, BeforeValidator(_as_roots)]
"""The type of a key that holds a local path, a URL or a list of them."""
Data = Annotated[Any, BeforeValidator(_as_data)]
"""The type of a key that holds a path, a URL, a pattern, a list of those, or the rows themselves."""


class Options(BaseModel):
    """An immutable section of a recipe. Unknown keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    in_evaluation: ClassVar[Mapping[str, Any]] = {}
    """The values that turn this section's augmentation off."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and cls.model_config["extra"] == "forbid":
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(unknown("key", key, cls.model_fields))
        return data

    def _only_with(self, is_on: bool, switch: str, *keys: str) -> Self:
        """Refuses any of ``keys`` that is set, unless ``is_on``. ``switch`` names the setting they need."""
        if is_on:
            return self
        for key in keys:
            if is_off_default(self, key):
                raise ValueError(f"{key} needs {switch}")
        return self

    @classmethod
    def parse(cls, data: object, where: str) -> Self:
        """Returns the validated section. Raises a ``RecipeError`` whose message starts with ``where``."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise RecipeError(f"{where}: " + "; ".join(_describe_errors(error.errors()))) from None


def is_off_default(options: Options, key: str) -> bool:
    """Returns whether a key differs from its default. The key may be dotted, as in ``packing.rows``."""
    section, _, rest = key.partition(".")
    value = getattr(options, section)
    return is_off_default(value, rest) if rest else bool(value != type(options).model_fields[section].default)


def _describe_errors(errors: list[Any]) -> Iterator[str]:
    """Yields one message for each key that pydantic found wrong.

    Pydantic can report several errors for one key. A union gives an error for each of its members, and a list
    with a bad entry is also reported as too short.
    """
    causes: dict[str, list[str]] = {}
    for error in errors:
        parts = [part for part in error["loc"] if not _UNION_MEMBER.search(str(part))]
        if error["type"] == "missing" and isinstance(parts[-1], int):
            parts.pop()
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
        if not (error["type"] == "too_short" and any(other.startswith(f"{key}[") for other in causes)):
            causes.setdefault(key, []).append(_describe_cause(error))
    for key, key_causes in causes.items():
        prefix = f"{key}: " if key else ""
        yield prefix + ", or ".join(dict.fromkeys(key_causes))


def _describe_cause(error: Any) -> str:
    kind, given = error["type"], error["input"]
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if kind == "missing":
        return f"has too few values: {given!r:.80}" if isinstance(error["loc"][-1], int) else "is required"
    if kind == "model_type":
        return "is empty" if given is None else f"must hold keys, not {given!r:.80}"
    message = error["msg"].lower()[0] + error["msg"][1:]
    return f"{message.replace('tuple', 'list').partition(' after validation')[0]}, not {given!r:.80}"
