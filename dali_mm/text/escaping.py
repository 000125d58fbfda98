"""Keeps a row's text from being read as control tokens once a chat template has put its own around it."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dali_mm.core.sample import Part, ToolCall, Turn
from dali_mm.core.tokenizer import Tools
from dali_mm.errors import DataError
from dali_mm.text.row_text import row_strings, spellings_pattern

_ESCAPES = [
    (character, ascii(character)[1:-1], json.dumps(character)[1:-1])
    for character in map(chr, range(0xF0000, 0xF0100))
]
"""Private-use characters, each with the ways in which a template writes it inside Python or JSON text."""


class Verbatim(str):
    """Text that a format has written itself. In it, the spelling of a control token stands for that token."""

    __slots__ = ()


class ControlSpellings:
    """The spellings of the control tokens and media markers that a template may write.

    Args:
        tokens: All the spellings.
        allowed: Those that stand for their token in a row's text too.
    """

    def __init__(self, tokens: Collection[str], allowed: Collection[str]) -> None:
        forbidden = [token for token in tokens if token not in allowed]
        self.pattern = spellings_pattern(tokens)
        self._forbidden = spellings_pattern(forbidden)
        self._first_characters = re.compile(f"(?={self._forbidden.pattern}).", re.DOTALL)
        self._beginnings = {token[:length] for token in forbidden for length in range(1, len(token))}
        self._initials = {token[0] for token in tokens}
        self._longest = max(map(len, forbidden), default=0)

    def are_absent_from(self, texts: Sequence[str]) -> bool:
        """Returns whether no text holds a spelling, or ends with the beginning of one."""
        joined = "\0".join(texts)
        if not any(map(joined.__contains__, self._initials)):
            return True
        return not self.pattern.search(joined) and all(self.escaped(text, "\0") == text for text in texts)

    def escaped(self, text: str, escape: str) -> str:
        """Returns the text with ``escape`` after the first character of each spelling that is not allowed.

        That includes the beginning of a spelling at the text's end, which the template's text could complete.
        """
        if self._forbidden.search(text):
            text = self._first_characters.sub(rf"\g<0>{escape}", text)
        stop = len(text.rstrip())
        for start in range(max(0, stop - self._longest), stop):
            if text[start:stop] in self._beginnings:
                return text[: start + 1] + escape + self.escaped(text[start + 1 :], escape)
        return text


@dataclass(frozen=True, slots=True)
class Escaper:
    """Escapes the text of one row with a character that the row does not use, and removes that again."""

    spellings: ControlSpellings
    forms: tuple[str, ...]
    """The character itself, and the other ways in which a template may write it."""

    @classmethod
    def of(cls, spellings: ControlSpellings, turns: Sequence[Turn], tools: Tools) -> "Escaper":
        """Returns the escaper for a row."""
        text = "".join(row_strings(turns, tools))
        for forms in _ESCAPES:
            if not any(form in text for form in forms):
                return cls(spellings, forms)
        raise DataError(
            "the row's text contains all of the private-use characters U+F0000 to U+F00FF, but one of "
            "them must be free to escape control tokens"
        )

    def turn(self, turn: Turn) -> Turn:
        """Returns the turn with all of its text escaped, and with neighbouring text parts joined."""
        parts: list[Part] = []
        for part in turn.parts:
            if isinstance(part, str):
                part = str(part) if isinstance(part, Verbatim) else self.value(part)
                if parts and isinstance(parts[-1], str):
                    part = f"{parts.pop()}{part}"
            parts.append(part)
        if not (turn.reasoning or turn.tool_calls or turn.role == "tool"):
            return Turn(turn.role, tuple(parts), turn.loss)
        return replace(
            turn,
            parts=tuple(parts),
            reasoning=self.value(turn.reasoning),
            tool_calls=tuple(
                ToolCall(*self.value([call.name, call.arguments, call.id])) for call in turn.tool_calls
            ),
            tool_name=self.value(turn.tool_name),
            tool_call_id=self.value(turn.tool_call_id),
        )

    def value(self, value: Any) -> Any:
        """Returns a JSON value with all of its strings escaped, including the keys of its objects."""
        if isinstance(value, str):
            return self.spellings.escaped(value, self.forms[0])
        if isinstance(value, Mapping):
            return {self.value(key): self.value(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(entry) for entry in value]
        return value

    def controls(self, text: str) -> Iterator[re.Match[str]]:
        """Yields the control tokens and media markers in a template's output that are not escaped."""
        for match in self.spellings.pattern.finditer(text):
            # Only a spelling of one character is still whole after it has been escaped.
            if not text.startswith(self.forms[0], match.end()):
                yield match

    def unescaped(self, text: str) -> str:
        """Returns a part of the template's output as the row had it."""
        for form in self.forms:
            text = text.replace(form, "")
        return text
