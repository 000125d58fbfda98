"""The text that stands around each picture and frame of a markup row, and which frames are kept."""

import math
import time
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Pattern:
    before: str
    after: str

    @classmethod
    def of(cls, text: str, slot: str, *, line_break: bool) -> "Pattern":
        before, _, after = text.partition(slot)
        return cls(before, after + "\n" * line_break)

    def filled(self, number: int, label: int, *, has_slots: bool = True) -> tuple[str, str]:
        stamp = time.strftime("%H:%M:%S", time.gmtime(label))
        before, after = (
            text.replace("{}", str(number)).replace("<TIMEIDX>", str(label)).replace("<TIMESTAMP>", stamp)
            for text in (self.before, self.after if has_slots else self.after.lstrip("\n"))
        )
        return before, after


def kept_frames(count: int, cap: int | None) -> list[int]:
    """Spread evenly from the first to the last, by a float64 quotient as in the original loader."""
    return list(np.linspace(0, count - 1, min(count, cap or count), dtype=int).tolist())


def unit_tokens(image_tokens: int, pooling: int | None) -> int:
    return image_tokens if pooling is None else math.ceil(math.isqrt(image_tokens) / pooling) ** 2
