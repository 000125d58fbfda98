"""Estimates the work of training on a sample, in units of one token of text."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dali_mm.core.segments import Segment, ViewSegment
from dali_mm.recipe.sampling import keys_that_are_set
from dali_mm.recipe.sections import WorkOptions


class Work(NamedTuple):
    """The rates of a model. ``WorkOptions`` says what each means."""

    attention_tokens: float
    picture_pixels: float
    view_pixels: float
    attention_pixels: float

    @classmethod
    def of(cls, stated: WorkOptions | None, derived: WorkOptions) -> "Work | None":
        """Returns a model's rates with those that a recipe states, or None if it turns balancing off."""
        return None if stated is None else cls(**dict(derived) | keys_that_are_set(stated))

    def of_tokens(self, tokens: int) -> int:
        """Returns the work of the language model for a sample of this length."""
        return tokens + int(tokens * tokens / self.attention_tokens)

    def of_lengths(self, lengths: Sequence[int], *, are_padded: bool) -> int:
        """Returns the work of the language model for the samples of a step. Padding costs as much as text."""
        return (
            len(lengths) * self.of_tokens(max(lengths, default=0))
            if are_padded
            else sum(map(self.of_tokens, lengths))
        )

    def of_encoding(self, segments: Iterable[Segment]) -> int:
        """Returns the work of the encoders for the pictures, videos and views among the segments."""
        total, view_pixels = 0.0, 0
        for segment in segments:
            if type(segment) is ViewSegment:
                view_pixels += segment.encoded_pixels[0]
            elif segment.renders:
                pixels, together = segment.encoded_pixels
                total += pixels * (1 + together / self.attention_pixels)
        return int(total / self.picture_pixels) + self.of_views(view_pixels)

    def of_views(self, pixels: int) -> int:
        """Returns the work of the encoder for views with so many pixels."""
        return int(pixels / self.view_pixels)
