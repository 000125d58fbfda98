"""The text around each picture and frame of a markup row."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Pattern:
    """The text before and after the tokens of a picture or frame."""

    before: str
    after: str

    @classmethod
    def of(cls, text: str, placeholder: str, *, line_break: bool) -> "Pattern":
        """Splits the text at the placeholder. With ``line_break``, a line break is added at the end."""
        before, _, after = text.partition(placeholder)
        if line_break:
            after += "\n"
        return cls(before, after)

    def filled(self, number: int, seconds: int, *, has_tokens: bool = True) -> tuple[str, str]:
        """Returns the texts before and after, with ``{}``, ``<TIMEIDX>`` and ``<TIMESTAMP>`` filled in.

        For a frame without tokens of its own, line breaks at the start of the second text are dropped.
        """
        timestamp = time.strftime("%H:%M:%S", time.gmtime(seconds))
        before, after = (
            text.replace("{}", str(number))
            .replace("<TIMEIDX>", str(seconds))
            .replace("<TIMESTAMP>", timestamp)
            for text in (self.before, self.after if has_tokens else self.after.lstrip("\n"))
        )
        return before, after


def unit_tokens(image_tokens: int, pooling: int | None) -> int:
    """Returns the number of tokens that one picture has after spatial pooling."""
    return image_tokens if pooling is None else math.ceil(math.isqrt(image_tokens) / pooling) ** 2
