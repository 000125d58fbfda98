"""What a format may ask of a tokenizer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Controls(NamedTuple):
    """The ids of ChatML's control tokens."""

    turn_start: int
    turn_end: int
    image_start: int
    image_end: int


class UsualIds(NamedTuple):
    """The ids of the start, end and padding tokens, as far as the tokenizer has them."""

    start: int | None
    end: int | None
    pad: int | None


Messages = list[dict[str, Any]]
Template = Callable[[Messages, bool], str]
"""Turns messages into text. With True, the text ends with the opening of an answer."""


class Tokenizer(Protocol):
    """Encodes text as text: a control token is placed by its id, and is never parsed from a string."""

    specials: dict[str, int]
    """The id of every control token, by its spelling."""
    usual: UsualIds

    @property
    def controls(self) -> Controls:
        """The ids of ChatML's control tokens. Reading them adds those that the tokenizer lacks."""

    @property
    def vocab_size(self) -> int:
        """The number of ids, including the control tokens that were added."""

    def add_control(self, token: str) -> int:
        """Returns the id of a control token, and adds the token if it is new."""

    def template(self, fallback: str | None) -> Template | None:
        """Returns the tokenizer's own chat template, or else the one whose Jinja source is given."""

    def encode(self, text: str) -> tuple[int, ...]: ...

    def decode(self, ids: Any) -> str: ...
