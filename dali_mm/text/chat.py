"""Runs a chat template, and tells its control tokens from the users' text, and answers from the rest."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from operator import eq
from typing import Any, NamedTuple

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.sample import Part, Turn
from dali_mm.core.tokenizer import Messages, Template, Tokenizer
from dali_mm.errors import DataError, Reason, RecipeError

_OWN_MARKERS = {"image": "<|an image|>", "video": "<|a video|>"}
"""Stand for media in a template that writes no markers of its own. They never become tokens."""
_MARKS = [chr(0xF0000 + offset) for offset in range(256)]
"""For private use."""
_SHORT = 64


class Piece(NamedTuple):
    """Plain text, the id of a control token, or a picture or clip with the markers around it."""

    value: str | int | ImageRef | Clip
    loss: bool


class Chat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: Template,
        *,
        media_markers: Mapping[str, str] = _OWN_MARKERS,
        labels_line_break: bool = False,
        allowed: Collection[str] = (),
    ) -> None:
        """``media_markers`` is what the template writes for an ``image`` and for a ``video``.

        With ``labels_line_break``, the white space after an answer's closing token has loss too. ``allowed``
        holds the control tokens that a row's text may spell.
        """
        self._media_markers = media_markers
        self._labels_line_break, self._allowed = labels_line_break, allowed
        self._tokenizer, self._template = tokenizer, template
        self._encode_short = lru_cache(maxsize=4096)(tokenizer.encode)
        spellings = sorted([*tokenizer.specials, *self._media_markers.values()], key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, spellings)))
        self._takes_text = self._shows("probe", ["probe"])
        typed = [{"type": "image"}, {"type": "video"}, {"type": "text", "text": "probe"}]
        self._takes_parts = self._shows(typed, [*self._media_markers.values(), "probe"])
        if not (self._takes_text or self._takes_parts):
            raise RecipeError("tokenizer: its chat template does not show what the user says")

    def sample_text(self) -> str:
        """A short exchange, by which to tell one template from another."""
        turns = (Turn("user", ("?",)), Turn("assistant", ("!",)))
        return self._template([self._message(turn, turn.parts) for turn in turns], True)

    def pieces(self, turns: Sequence[Turn]) -> list[Piece]:
        """An answer has loss from the end of the template's opening through the token that closes it."""
        texts = "".join(part for turn in turns for part in turn.parts if isinstance(part, str))
        if not (mark := next((one for one in _MARKS if one not in texts), "")):
            raise DataError("its text holds every character that could stand in for a control token")
        hidden: list[str] = []

        def hide(match: re.Match[str]) -> str:
            if match[0] in self._allowed:
                return match[0]
            hidden.append(match[0])
            return f"{mark}{len(hidden) - 1}{mark}"

        def reveal(text: str) -> str:
            return "".join(hidden[int(run)] if i % 2 else run for i, run in enumerate(text.split(mark)))

        # What a user's text spells of control tokens is hidden while the template's own are looked for.
        messages = [
            self._message(turn, [self._special.sub(hide, p) if isinstance(p, str) else p for p in turn.parts])
            for turn in turns
        ]
        whole = self._template(messages, False)
        answers = [self._answer(messages, i, whole, mark) for i, turn in enumerate(turns) if turn.loss]
        edges = [edge for answer in answers for edge in answer]
        specials = {match.start(): match[0] for match in self._special.finditer(whole)}
        media = [part for turn in turns for part in turn.parts if isinstance(part, ImageRef | Clip)]
        if [s for s in specials.values() if s in self._media_markers.values()] != [
            self._media_markers[_medium(m)] for m in media
        ]:
            raise DataError("the chat template leaves out some of its images or videos", Reason.UNSUPPORTED)

        pieces = []
        cuts = {0, len(whole), *edges, *specials, *(at + len(token) for at, token in specials.items())}
        for start, stop in pairwise(sorted(cuts)):
            text, loss = whole[start:stop], bisect_right(edges, start) % 2 == 1
            if start not in specials:
                pieces.append(Piece(reveal(text), loss))
            elif text in self._media_markers.values():
                pieces.append(Piece(media.pop(0), False))
            else:
                pieces.append(Piece(self._tokenizer.specials[text], loss))
        return pieces

    def encode(self, pieces: Sequence[Piece]) -> Iterator[tuple[tuple[int, ...], bool]]:
        """Neighbouring texts are tokenised as one, since cuts change merges, then cut where loss changes."""
        whole = "".join(str(piece.value) for piece in pieces)
        ids, first, length = self._encode(whole), 0, 0
        for piece, following in zip(pieces, [*pieces[1:], None], strict=True):
            length += len(str(piece.value))
            if following is None:
                yield ids[first:], piece.loss
            elif following.loss != piece.loss:
                stop = max(first, _shared_length(ids, self._encode(whole[:length])))
                yield ids[first:stop], piece.loss
                first = stop

    def _encode(self, text: str) -> tuple[int, ...]:
        return self._encode_short(text) if len(text) < _SHORT else self._tokenizer.encode(text)

    def _shows(self, content: Any, expected: Sequence[str]) -> bool:
        try:
            text = self._template([{"role": "user", "content": content}], False)
        except (DataError, TypeError):
            return False
        return all(part in text for part in expected)

    def _message(self, turn: Turn, parts: Sequence[Part]) -> dict[str, Any]:
        """Media go in as typed parts where the template writes their markers, else already written."""
        asks = turn.role == "user" and not all(isinstance(part, str) for part in parts)
        if self._takes_parts and (asks or not self._takes_text):
            typed = [
                {"type": "text", "text": p} if isinstance(p, str) else {"type": _medium(p)} for p in parts
            ]
            return {"role": turn.role, "content": typed}
        return {
            "role": turn.role,
            "content": "".join(p if isinstance(p, str) else self._media_markers[_medium(p)] for p in parts),
        }

    def _answer(self, messages: Messages, index: int, whole: str, mark: str) -> tuple[int, int]:
        if index:
            before = self._template(messages[:index], True)
        else:  # Templates refuse an empty conversation.
            before = self._template([self._message(Turn("assistant", ()), [mark])], False).partition(mark)[0]
        through = whole if index + 1 == len(messages) else self._template(messages[: index + 1], False)
        if not (through.startswith(before) and whole.startswith(through)):
            cause = "the chat template rewrites earlier turns, so their answers cannot be found"
            raise DataError(cause, Reason.UNSUPPORTED)
        is_cut = not self._labels_line_break and self._special.search(through, len(before))
        return len(before), len(through.rstrip() if is_cut else through)


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _medium(part: Part) -> str:
    return "video" if isinstance(part, Clip) else "image"
