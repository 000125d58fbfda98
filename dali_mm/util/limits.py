"""Limits on the memory and time that input data may take. An environment variable overrides each limit."""

import os
from enum import Enum, unique

from dali_mm.errors import DataError, Reason, RecipeError

_SET_VARIABLES = os.environ._data  # type: ignore[attr-defined]
"""Limits are read several times for each row, and ``os.environ`` takes 20 times as long to miss a name."""


@unique
class Limit(Enum):
    """A limit with its default value.

    The environment variable ``DALI_MM_MAX_<NAME>`` overrides the default.
    """

    PIXELS = 250_000_000
    SIDE_RATIO = 2000
    ROW_BYTES = 1 << 28
    CHARACTERS = 10_000_000
    TURNS = 1000
    FILE_BYTES = 1 << 32
    NESTING = 100
    YAML_VALUES = 1_000_000
    FRAMES = 2_000_000
    INDEX_ENTRIES = 2_000_000_000
    READ_SECONDS = 300
    GPU_BYTES = 1 << 30

    def __init__(self, default: int) -> None:
        self.variable = f"DALI_MM_MAX_{self._name_}"
        self._encoded_variable = os.fsencode(self.variable)

    @property
    def maximum(self) -> float:
        """The limit in effect: the value of the environment variable, or else the default."""
        if self._encoded_variable not in _SET_VARIABLES or not (text := os.environ[self.variable]):
            return self._value_
        try:
            if float(text) > 0:
                return float(text)
        except ValueError:
            pass
        raise RecipeError(f"{self.variable}: must be a number above 0, not {text!r}")

    def check(self, amount: float, what: object, unit: str) -> None:
        """Raises ``DataError`` if ``amount`` is over the limit. ``what`` and ``unit`` go into the message."""
        if amount > self.maximum:
            raise DataError(f"{what}: it has {_format_amount(amount)} {unit}; {self}", Reason.OVER_LIMIT)

    def __str__(self) -> str:
        return f"the limit is {_format_amount(self.maximum)} ({self.variable})"


def check_image(name: str, width: int, height: int) -> None:
    """Raises ``DataError`` if an image is empty, has too many pixels or has too extreme an aspect ratio."""
    if min(width, height) < 1:
        raise DataError(f"{name}: the image is {width}x{height}", Reason.BAD_FILE)
    Limit.PIXELS.check(width * height, name, "pixels")
    Limit.SIDE_RATIO.check(max(width, height) / min(width, height), name, "as the ratio of its sides")


def _format_amount(amount: float) -> str:
    return f"{amount:,.1f}".removesuffix(".0") if amount < 1e30 else "over 1e30"
