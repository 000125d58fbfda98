"""The most that input may ask of this machine. Each limit has a variable in the environment."""

import os
from enum import Enum, unique

from dali_mm.errors import DataError, Reason, RecipeError


@unique
class Limit(Enum):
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

    def __init__(self, default: int) -> None:
        self.variable = f"DALI_MM_MAX_{self._name_}"

    @property
    def most(self) -> float:
        if not (given := os.environ.get(self.variable)):
            return self._value_
        try:
            if float(given) > 0:
                return float(given)
        except ValueError:
            pass
        raise RecipeError(f"{self.variable}: must be a number above 0, not {given!r}")

    def check(self, amount: float, what: object, unit: str) -> None:
        if amount > self.most:
            raise DataError(f"{what}: it has {_spelt(amount)} {unit}; {self}", Reason.OVER_LIMIT)

    def __str__(self) -> str:
        return f"the limit is {_spelt(self.most)} ({self.variable})"


def check_image(name: str, width: int, height: int) -> None:
    if min(width, height) < 1:
        raise DataError(f"{name}: the image is {width}x{height}", Reason.BAD_FILE)
    Limit.PIXELS.check(width * height, name, "pixels")
    Limit.SIDE_RATIO.check(max(width, height) / min(width, height), name, "as the ratio of its sides")


def _spelt(amount: float) -> str:
    return f"{amount:,.1f}".removesuffix(".0") if amount < 1e30 else "over 1e30"
