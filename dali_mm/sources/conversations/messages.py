"""Turns the messages of a row into turns, with their loss, reasoning, tool calls and tool results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dali_mm.core.notice import Notice
from dali_mm.core.sample import Part, Role, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import unknown
from dali_mm.sources.conversations.content import (
    TEXT_KEYS,
    Content,
    ContentReader,
    as_answer,
    take_loss_flag,
    take_text,
)
from dali_mm.sources.conversations.placeholders import join_text
from dali_mm.sources.conversations.tools import calls_in_text, calls_of, with_results_linked
from dali_mm.sources.rows.fields import text_of
from dali_mm.sources.rows.keys import take, unread_keys

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "assistant", "model"), "assistant"),
    **dict.fromkeys(("function_call", "function-call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "observation", "observations", "ipython"), "tool"),
    **dict.fromkeys(("function", "function_response", "function-response"), "tool"),
}
"""The role that each speaker name in a row stands for."""
CALLERS = frozenset({"function_call", "function-call", "tool_call"})
"""The speakers whose content is a tool call."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")

_SPEAKER_KEYS = ("from", "role", "speaker")
_FIXED_KEYS = frozenset({*_SPEAKER_KEYS, *TEXT_KEYS})
_CALL_AS_TEXT = Notice(
    "function_call without tools",
    "A row has a 'function_call' turn but no 'tools', so the call is trained on as the text that it is. Give "
    "the row its tools to have the chat template write the call.",
)
_LOSS_OUTSIDE_ANSWER = Notice(
    "loss outside an answer", "A turn that is not the assistant's asks for loss, but only answers have loss."
)
_SEPARATE_ANSWERS = Notice(
    "consecutive answers",
    "Consecutive turns of the assistant are not joined, because they differ in loss, or because words follow "
    "a tool call or reasoning follows words. Each of them ends with the token that closes a turn.",
)


def speaker_of(message: Mapping[str, Any]) -> Any:
    """Returns the message's ``from``, ``role`` or ``speaker`` field, or None if all are missing or empty."""
    for key in _SPEAKER_KEYS:
        if message.get(key) not in (None, ""):
            return message[key]
    return None


@dataclass(slots=True)
class MessageReader:
    """Reads the messages of one row."""

    content: ContentReader
    roles: Mapping[str, Role]
    callers: frozenset[str]
    has_tools: bool

    def turns(self, messages: Sequence[Any]) -> list[Turn]:
        """Returns the turns of the messages. Consecutive messages of the assistant become one answer."""
        turns: list[Turn] = []
        for message in messages:
            for turn in self._plain_turn(message) or self._turns_of(message, turns[-1] if turns else None):
                if not (turns and turn.role == turns[-1].role == "assistant"):
                    turns.append(turn)
                elif _continues(turns[-1], turn):
                    turns[-1] = _joined(turns[-1], turn)
                else:
                    self.content.notices.append(_SEPARATE_ANSWERS)
                    turns.append(turn)
        return with_results_linked(turns) if "tool" in [turn.role for turn in turns] else turns

    def _plain_turn(self, message: Any) -> Iterable[Turn] | None:
        """Reads the usual message, which has only a speaker and content, or returns None for any other."""
        if type(message) is dict and len(message) == 2:
            speaker = message.get("role") or message.get("from")
            text = message.get("content") or message.get("value")
            if type(speaker) is type(text) is str and speaker in self.roles and speaker not in self.callers:
                return (Turn(self.roles[speaker], (text,), self.roles[speaker] == "assistant"),)
            if type(text) is list and type(speaker) is str and self.roles.get(speaker) == "user":
                return self._other_turns("user", text, {})
        return None

    def _turns_of(self, message: Any, previous: Turn | None) -> Iterator[Turn]:
        if not isinstance(message, dict):
            raise DataError(f"a turn must be an object, not {message!r:.60}")
        fields = self.content.keys.apply(message, _FIXED_KEYS)
        speaker = take(fields, _SPEAKER_KEYS)
        name = str(speaker).strip().lower()
        role = self.roles.get(name)
        if role is None:
            cause = unknown("role", f"{speaker:.40}" if isinstance(speaker, str) else speaker, self.roles)
            raise DataError(f"{cause} (the source's `roles` key can add names)")
        value = take_text(fields)
        if isinstance(value, str) and not fields and name not in self.callers:
            yield Turn(role, (value,) if value else (), role == "assistant")
            return
        if (pictures := take(fields, ("images", "image"))) is not None:
            entries = pictures if isinstance(pictures, list) else [pictures]
            parts = value if isinstance(value, list) else [value or ""]
            value = [*({"type": "image", "image": entry} for entry in entries), *parts]
        if role == "assistant":
            yield self._answer(name, value, fields, previous)
        else:
            yield from self._other_turns(role, value, fields)
        self.content.notices += unread_keys(fields, "a turn")

    def _answer(self, speaker: str, value: Any, fields: dict[str, Any], previous: Turn | None) -> Turn:
        notices = self.content.notices
        flag, reasoning = take_loss_flag(fields), take(fields, REASONING_KEYS)
        calls = calls_of(take(fields, ("tool_calls", "function_call")), notices)
        if value is None and (calls or reasoning):
            content = Content()
        elif speaker not in self.callers:
            content = self.content.read(as_answer(value))
        elif speaker == "function_call" and not self.has_tools and isinstance(value, str):
            notices.append(_CALL_AS_TEXT)
            content = self.content.read(value)
        else:
            words, spoken_calls = (
                calls_in_text(value, notices) if isinstance(value, str) else ("", calls_of(value, notices))
            )
            content = Content(join_text([words]), calls=spoken_calls)
            if flag is None and previous and previous.tool_calls:
                flag = previous.loss  # In ms-swift, the first of several calls has the flag for all of them.
        flags = {flag is not False and part_flag is not False for part_flag in content.loss_flags or [None]}
        if len(flags) > 1:
            raise DataError("loss on only some parts of a turn is not supported", Reason.UNSUPPORTED)
        if content.results:
            raise DataError("a tool result inside the assistant's turn is not supported", Reason.UNSUPPORTED)
        return Turn(
            "assistant",
            content.parts,
            flags.pop(),
            reasoning=("" if reasoning is None else text_of(reasoning, "reasoning")) + content.reasoning,
            tool_calls=(*content.calls, *calls),
        )

    def _other_turns(self, role: Role, value: Any, fields: dict[str, Any]) -> Iterator[Turn]:
        content = self.content.read("" if value is None and role == "tool" else value, role == "tool")
        if take_loss_flag(fields, is_answer=False) or True in content.loss_flags:
            self.content.notices.append(_LOSS_OUTSIDE_ANSWER)
        if content.calls or content.reasoning:
            raise DataError(f"only the assistant can reason or call tools, but a {role}'s turn does")
        yield from content.results
        if content.results and not content.parts:
            return
        turn = Turn(role, content.parts)
        if role == "tool":
            name, call_id = take(fields, ("name", "tool_name")), take(fields, ("tool_call_id", "call_id"))
            turn = replace(turn, tool_name=_as_text(name), tool_call_id=_as_text(call_id))
        yield turn


def _as_text(value: Any) -> str | None:
    return None if value is None else str(value)


def _continues(first: Turn, second: Turn) -> bool:
    """Returns whether two answers fit into one, which has its reasoning, its words and its calls in order."""
    if first.loss != second.loss or (first.tool_calls and (second.parts or second.reasoning)):
        return False
    return not (first.parts and second.reasoning)


def _joined(first: Turn, second: Turn) -> Turn:
    return replace(
        first,
        parts=join_text([*first.parts, _seam(first.parts, second.parts), *second.parts]),
        reasoning=first.reasoning + _seam([first.reasoning], [second.reasoning]) + second.reasoning,
        tool_calls=first.tool_calls + second.tool_calls,
    )


def _seam(first: Sequence[Part], second: Sequence[Part]) -> str:
    """Returns a line break if two texts would otherwise run into each other."""
    end, start = (first or [""])[-1], (second or [""])[0]
    is_apart = (isinstance(end, str) and not end[-1:].strip()) or (
        isinstance(start, str) and not start[:1].strip()
    )
    return "" if is_apart else "\n"
