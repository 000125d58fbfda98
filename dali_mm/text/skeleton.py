"""Reuses the pieces of a conversation for every row that has the same outline.

Finding the answers takes two runs of the chat template for each of them. So that is done once for each
outline of roles and media, with a marker word in the place of each text. A row then costs a single run, which
must give exactly the skeleton's output with the row's words in it.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.sample import Part, Turn
from dali_mm.text.pieces import Piece

_MARKER = re.compile(r"probe(\d+)z")


class Outlined(NamedTuple):
    """A conversation, divided into what other rows may share with it and what is its own."""

    outline: Hashable
    texts: list[str]
    """Each text without the white space around it, which is in the outline since templates may trim it."""
    media: list[ImageRef | Clip]


def outlined(turns: Sequence[Turn]) -> Outlined | None:
    """Divides a conversation. Returns None unless it has nothing but plain text, pictures and videos."""
    outline: list[object] = []
    texts, media = [], []
    for turn in turns:
        if turn.reasoning or turn.tool_calls or turn.role == "tool":
            return None
        outline += turn.role, turn.loss
        for part in turn.parts:
            if type(part) is not str:
                if not isinstance(part, ImageRef | Clip):
                    return None
                outline.append(type(part))
                media.append(part)
            elif not (text := part.strip()):
                outline.append((part,))
            elif text[0] == "<" or "think>" in text:  # Templates treat reasoning in their own ways.
                return None
            else:
                outline.append(0 if len(text) == len(part) else part.partition(text)[::2])
                texts.append(text)
    return Outlined(tuple(outline), texts, media)


def with_markers(turns: Sequence[Turn]) -> tuple[list[Turn], list[Part]]:
    """Returns the turns with a marker for each text and a copy of each medium, and a list of those copies."""
    media: list[Part] = []
    numbers = iter(range(sum(len(turn.parts) for turn in turns)))

    def marked(part: Any) -> Any:
        if not isinstance(part, str):
            media.append(replace(part))
            return media[-1]
        return part.replace(text, f"probe{next(numbers)}z", 1) if (text := part.strip()) else part

    return [replace(turn, parts=tuple(map(marked, turn.parts))) for turn in turns], media


class Skeleton:
    """The template's output and the pieces of a conversation ``with_markers``, with gaps for a row's own."""

    def __init__(
        self, text: str, pieces: Sequence[Piece], media: Sequence[Part], notices: list[Notice]
    ) -> None:
        self.notices = notices
        self._text = _with_gaps(text)
        self._pieces = [piece if isinstance(piece.value, str | int) else Piece("", False) for piece in pieces]
        self._text_gaps = [
            (index, *_with_gaps(piece.value), piece.loss, piece.is_first)
            for index, piece in enumerate(pieces)
            if isinstance(piece.value, str) and _MARKER.search(piece.value)
        ]
        numbers = {id(medium): number for number, medium in enumerate(media)}
        self._media_gaps = [
            (index, numbers[id(piece.value)])
            for index, piece in enumerate(pieces)
            if id(piece.value) in numbers
        ]

    def text(self, row: Outlined) -> str:
        """Returns what the template should write for the row."""
        pattern, texts_of = self._text
        return str(pattern % texts_of(row.texts))

    def pieces(self, row: Outlined) -> list[Piece]:
        """Returns the row's pieces."""
        pieces, texts = self._pieces.copy(), row.texts
        for index, pattern, texts_of, loss, is_first in self._text_gaps:
            pieces[index] = Piece(pattern % texts_of(texts), loss, is_first)
        for index, number in self._media_gaps:
            pieces[index] = Piece(row.media[number], False)
        return pieces


def _with_gaps(text: str) -> tuple[str, Callable[[list[str]], Any]]:
    """Returns a pattern for the operator ``%``, and a function that picks its values from a row's texts."""
    numbers = [int(number) for number in _MARKER.findall(text)]
    return _MARKER.sub("%s", text.replace("%", "%%")), itemgetter(*numbers) if numbers else lambda texts: ()
