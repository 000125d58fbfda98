"""Applies a chat template, splits its output into text, control tokens and media, and marks the answers."""

import re
from bisect import bisect_right
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.sample import Turn
from dali_mm.core.tokenizer import Messages, Template, Tokenizer, Tools
from dali_mm.errors import DataError, Reason
from dali_mm.text.answers import AnswerFinder, common_prefix_length
from dali_mm.text.escaping import ControlSpellings, Escaper
from dali_mm.text.jinja import JinjaTemplate
from dali_mm.text.messages import MessageWriter
from dali_mm.text.omissions import Omissions
from dali_mm.text.pieces import Piece
from dali_mm.text.skeleton import Skeleton, outlined, with_markers
from dali_mm.util.limits import Limit

_DEFAULT_MEDIA_MARKERS = {"image": "<|an image|>", "video": "<|a video|>"}
"""These markers stand for media if the template writes none itself. They never become tokens."""
_CACHED_TEXT_LIMIT = 64
"""The ids of texts that have fewer characters than this are cached."""
_MAX_SKELETON_TURNS = 1 << 16
"""The skeletons that are kept have at most this many turns together."""
_FEW_ANSWERS = 8
"""Up to this many answers are each found by running the template on all turns before them."""
_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*")


class _Conversation(NamedTuple):
    """A row with its text escaped, as turns and as the template's messages."""

    turns: list[Turn]
    messages: Messages
    tools: Tools
    escaper: Escaper


@dataclass(frozen=True, slots=True)
class _Rendering:
    """The template's output for the first ``turns`` turns of a conversation."""

    turns: int
    text: str
    answers: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The start and stop of the characters that have loss, by the index of their turn."""


class Chat:
    """Turns conversations into pieces and token ids with a chat template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: Template,
        *,
        media_markers: Mapping[str, str] = _DEFAULT_MEDIA_MARKERS,
        labels_line_break: bool = False,
        allowed: Collection[str] = (),
    ) -> None:
        """Checks which kinds of message content the template accepts.

        Args:
            tokenizer: The tokenizer that encodes the text and lists the control tokens.
            template: The chat template.
            media_markers: The text that the template writes for an ``image`` and for a ``video``.
            labels_line_break: Whether the white space after an answer's closing token has loss too.
            allowed: The control tokens that a row's text may spell. Other spellings stay plain text.
        """
        self._tokenizer, self._template = tokenizer, template
        self._markers, self._labels_line_break = set(media_markers.values()), labels_line_break
        self._encode_short = lru_cache(maxsize=4096)(self._encode_uncached)
        self._spellings = ControlSpellings([*tokenizer.specials, *self._markers], allowed)
        self._writer = MessageWriter(template, media_markers)
        self._omissions = Omissions(template, self._writer)
        self._answers = AnswerFinder(template, self._writer, self._spellings.pattern, tokenizer)
        self._skeletons: dict[Hashable, Skeleton | None] = {}
        self._skeleton_turns = 0

    def sample_text(self) -> str:
        """Returns the template's output for a short fixed exchange, which identifies the template."""
        messages = self._writer.messages([Turn("user", ("?",)), Turn("assistant", ("!",))])
        # Mistral's template writes today's date, but a run must resume on another day too.
        return self._template(messages, True).replace(date.today().isoformat(), "")

    def samples(self, turns: Sequence[Turn], tools: Tools, notices: list[Notice]) -> list[list[Piece]]:
        """Returns the pieces of each sample that is needed to train on the conversation's answers.

        An answer has loss from the end of the template's generation prompt, up to and including the token
        that closes it. Usually one sample holds all answers. But a template may write an answer differently
        once other turns follow, as when it drops earlier reasoning. Such an answer gets a sample of its own,
        which ends with it, so that every answer is trained in the context that it has at inference.
        """
        turns = self._writer.without_doubled_breaks(turns)
        row = None if tools else outlined(turns)
        if row and self._spellings.are_absent_from(row.texts):
            skeleton = self._skeleton(row.outline, turns)
            if skeleton and self._writes(turns, skeleton.text(row)):
                notices += skeleton.notices
                return [skeleton.pieces(row)]
        return [pieces for _, pieces in self._samples(turns, tools, notices)]

    def _samples(
        self, turns: Sequence[Turn], tools: Tools, notices: list[Notice]
    ) -> list[tuple[_Rendering, list[Piece]]]:
        conversation = self._conversation(turns, tools)
        samples = []
        for rendering in self._renderings(conversation):
            notices += self._omissions.check(
                conversation.turns[: rendering.turns], tools, rendering.answers, opens_answer=False
            )
            samples.append((rendering, self._pieces(conversation, self._closed(conversation, rendering))))
        return samples

    def _skeleton(self, outline: Hashable, turns: Sequence[Turn]) -> Skeleton | None:
        """Returns the skeleton for turns of this outline, or None unless they give one whole sample."""
        skeletons = self._skeletons
        if outline not in skeletons:
            self._skeleton_turns += len(turns)
            if self._skeleton_turns > _MAX_SKELETON_TURNS:
                self._skeleton_turns = 0
                skeletons = self._skeletons = {}
            (marked, media), notices, skeleton = with_markers(turns), list[Notice](), None
            with suppress(DataError):
                (rendering, pieces), *others = self._samples(marked, (), notices)
                if not others and rendering.turns == len(turns):
                    skeleton = Skeleton(rendering.text, pieces, media, notices)
            skeletons[outline] = skeleton
        return skeletons[outline]

    def _writes(self, turns: Sequence[Turn], text: str) -> bool:
        messages, template = self._writer.messages(turns), self._template
        return (
            template.writes(messages, text)
            if isinstance(template, JinjaTemplate)
            else template(messages, False) == text
        )

    def pieces(
        self,
        turns: Sequence[Turn],
        tools: Tools = (),
        notices: list[Notice] | None = None,
        *,
        opens_answer: bool = False,
    ) -> list[Piece]:
        """Returns a conversation's pieces without any loss. With ``opens_answer``, they are a prompt."""
        turns = self._writer.without_doubled_breaks(turns)
        conversation = self._conversation(turns, tools)
        text = self._template(conversation.messages, opens_answer, conversation.tools)
        if notices is not None:
            notices += self._omissions.check(conversation.turns, tools, (), opens_answer)
        return self._pieces(conversation, _Rendering(len(turns), text))

    def encode(self, pieces: Sequence[Any]) -> list[tuple[tuple[int, ...], bool]]:
        """Tokenises consecutive text pieces, and returns each run of ids with whether it has loss.

        The pieces are tokenised as one string, because splitting a text changes how its tokens merge. The ids
        are then split wherever the loss changes, and a token that spans such a change has loss.
        """
        text, loss, is_first = pieces[0]
        if len(pieces) == 1:
            return [(self._encode(text, is_first), loss)]
        ids = self._encode("".join([piece.value for piece in pieces]), is_first)
        runs, first = [], 0
        for following, following_loss, _ in pieces[1:]:
            if following_loss != loss:
                ids_before = self._encode(text, is_first)
                shared = common_prefix_length(ids, ids_before)
                ends_inside_token = loss and shared < len(ids_before)
                stop = max(first, shared + 1 if ends_inside_token else shared)
                runs.append((ids[first:stop], loss))
                first, loss = stop, following_loss
            text += following
        return [*runs, (ids[first:], loss)]

    def _encode(self, text: str, is_first: bool) -> tuple[int, ...]:
        if len(text) < _CACHED_TEXT_LIMIT:
            return self._encode_short(text, is_first)
        return self._encode_uncached(text, is_first)

    def _encode_uncached(self, text: str, is_first: bool) -> tuple[int, ...]:
        return self._tokenizer.encode(text) if is_first else self._tokenizer.encode_after_control(text)

    def _conversation(self, turns: Sequence[Turn], tools: Tools) -> _Conversation:
        self._omissions.require_support(turns, tools)
        escaper = Escaper.of(self._spellings, turns, tools)
        escaped = [escaper.turn(turn) for turn in turns]
        return _Conversation(escaped, self._writer.messages(escaped), escaper.value(tools), escaper)

    def _renderings(self, conversation: _Conversation) -> list[_Rendering]:
        """Returns texts that together hold each answer as it is when it comes last, the shortest first."""
        turns, messages, tools, _ = conversation
        whole = _Rendering(len(turns), self._template(messages, False, tools))
        renderings, characters = [whole], 0
        answers = [index for index, turn in enumerate(turns) if turn.loss]
        if len(answers) > _FEW_ANSWERS and (spans := self._spans_by_neighbours(conversation, whole.text)):
            return [_Rendering(len(turns), whole.text, {index: spans[index] for index in answers})]
        for index in reversed(answers):
            known = whole.text if index + 1 == len(turns) else None
            text, start, stop = self._last_answer(messages[: index + 1], tools, known)
            text, start, stop = _as_in(renderings[-1].text, 0, text, start, stop)
            if not renderings[-1].text.startswith(text[:stop]):
                renderings.append(_Rendering(index + 1, text))
                characters += len(text)
                Limit.CHARACTERS.check(characters, "the row, with one sample for each answer,", "characters")
            renderings[-1].answers[index] = (start, max(start, stop))
        return [rendering for rendering in reversed(renderings) if rendering.answers] or [whole]

    def _last_answer(self, messages: Messages, tools: Tools, text: str | None = None) -> tuple[str, int, int]:
        """Returns the template's output, unless it is given, and the start and stop of its last answer."""
        text = text or self._template(messages, False, tools)
        stop = len(text if self._labels_line_break else text.rstrip())
        return text, self._answers.start(messages[:-1], tools, text), stop

    def _spans_by_neighbours(
        self, conversation: _Conversation, whole: str
    ) -> dict[int, tuple[int, int]] | None:
        """Returns where each answer is in the whole text, in time that grows only with the number of turns.

        What follows one answer through the next is taken from a short conversation with just those turns and
        the question before them. It returns None unless that is what the whole text has in that place, and
        the first, the middle and the last answer are also there by all the turns before them.
        """
        turns, messages, tools, _ = conversation
        system = messages[: next(index for index, turn in enumerate(turns) if turn.role != "system")]
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        questions = list(accumulate((index * (turn.role == "user") for index, turn in enumerate(turns)), max))
        with suppress(DataError):
            exact = {}
            for index in (answers[0], answers[len(answers) // 2], answers[-1]):
                text, start, stop = _as_in(whole, 0, *self._last_answer(messages[: index + 1], tools))
                if not whole.startswith(text[:stop]):
                    return None
                exact[index] = start, stop
            spans = {answers[0]: exact[answers[0]]}
            for previous, index in pairwise(answers):
                before = [*system, messages[questions[previous]], messages[previous]]
                earlier = self._template(before, False, tools)
                text, start, stop = self._last_answer([*before, *messages[previous + 1 : index + 1]], tools)
                skipped = len(earlier if self._labels_line_break else earlier.rstrip())
                _, _, skipped = _as_in(text, 0, earlier, 0, skipped)
                shift = spans[previous][1] - skipped
                text, start, stop = _as_in(whole, shift, text, start, stop, skipped)
                if not (skipped <= start <= stop and whole.startswith(text[skipped:stop], skipped + shift)):
                    return None
                spans[index] = start + shift, stop + shift
            return spans if exact.items() <= spans.items() else None
        return None

    def _closed(self, conversation: _Conversation, rendering: _Rendering) -> _Rendering:
        """Gives each answer a last token to stop at, if the template closes answers with none.

        That is the control token that opens the next turn. It is added after an answer that ends the text.
        """
        if self._answers.are_closed:
            return rendering
        text, answers = rendering.text, {}
        for index, (start, stop) in rendering.answers.items():
            if not text[stop:].strip():
                text = text[:stop] + self._answers.stop_token(conversation.turns[index])
            following = self._spellings.pattern.match(text, len(text) - len(text[stop:].lstrip()))
            answers[index] = (start, following.end() if following else stop)
        return _Rendering(rendering.turns, text, answers)

    def _pieces(self, conversation: _Conversation, rendering: _Rendering) -> list[Piece]:
        """Cuts the template's output at its control tokens, its media and the ends of its answers."""
        text, escaper = rendering.text, conversation.escaper
        controls = {match.start(): match[0] for match in escaper.controls(text)}
        # Some templates move a turn's pictures before its videos, so each medium is matched by itself.
        media: dict[str, list[ImageRef | Clip]] = {marker: [] for marker in self._markers}
        for turn in conversation.turns[: rendering.turns]:
            for part in turn.parts:
                if isinstance(part, ImageRef | Clip):
                    media[self._writer.marker_of(part)].append(part)
        written = list(controls.values())
        if any(written.count(marker) != len(parts) for marker, parts in media.items()):
            cause = "the chat template leaves out some of the row's images or videos"
            raise DataError(cause, Reason.UNSUPPORTED)

        loss_edges = sorted(edge for answer in rendering.answers.values() for edge in answer)
        control_ends = [start + len(token) for start, token in controls.items()]
        pieces = []
        for start, stop in pairwise(sorted({0, len(text), *loss_edges, *controls, *control_ends})):
            loss = bisect_right(loss_edges, start) % 2 == 1  # An odd count of edges means inside an answer.
            if start not in controls:
                pieces.append(Piece(escaper.unescaped(text[start:stop]), loss, is_first=start == 0))
            elif controls[start] in media:
                pieces.append(Piece(media[controls[start]].pop(0), False))
            else:
                pieces.append(Piece(self._tokenizer.specials[controls[start]], loss))
        return pieces


def _as_in(whole: str, shift: int, text: str, start: int, stop: int, first: int = 0) -> tuple[str, int, int]:
    """Returns a text and its last answer, without an empty think block if ``whole`` has none there.

    Some templates write such a block only into the last answer. ``whole`` must have the text from ``first``
    to ``stop``, moved by ``shift``.
    """
    if whole.startswith(text[first:stop], first + shift):
        return text, start, stop
    if block := _EMPTY_THOUGHT.match(text, max(0, text.rfind("<think>"))):
        bare, length = text[: block.start()] + text[block.end() :], len(block[0])
        if whole.startswith(bare[first : stop - length], first + shift):
            return bare, min(start, block.start()), stop - length
    return text, start, stop
