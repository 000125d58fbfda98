"""Turns a conversation into the messages that one chat template takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from dali_mm.core.media import Clip
from dali_mm.core.sample import Part, ToolCall, Turn
from dali_mm.core.tokenizer import Messages, Template
from dali_mm.errors import DataError, Reason, RecipeError

_PROBE = "probe"


def medium_of(part: Part) -> str:
    """Returns the type that a picture or a clip has among a message's typed parts."""
    return "video" if isinstance(part, Clip) else "image"


class MessageWriter:
    """Writes turns as messages in the form that a template takes, which trial messages find out.

    Args:
        template: The chat template.
        media_markers: The text that the template writes for an ``image`` and for a ``video``.
    """

    def __init__(self, template: Template, media_markers: Mapping[str, str]) -> None:
        self._template, self._media_markers = template, media_markers
        text_part = {"type": "text", "text": _PROBE}
        self._takes_string = self._writes([{"role": "user", "content": _PROBE}], _PROBE)
        self._typed_media = [
            medium
            for medium, marker in media_markers.items()
            if self._writes([{"role": "user", "content": [{"type": medium}, text_part]}], marker, _PROBE)
        ]
        self._ends_line, self._comes_first = set[str](), set[str]()
        for medium in self._typed_media:
            parts = [text_part, {"type": medium}, {"type": "text", "text": "?"}]
            with suppress(DataError, TypeError):
                before, _, after = template([{"role": "user", "content": parts}], False).partition(
                    media_markers[medium]
                )
                self._ends_line |= {medium} if after.startswith("\n") else set()
                self._comes_first |= set() if _PROBE in before else {medium}
        if not (self._takes_string or self._writes([{"role": "user", "content": [text_part]}], _PROBE)):
            raise RecipeError("tokenizer: its chat template leaves the user's text out of its output")

    def messages(self, turns: Sequence[Turn]) -> Messages:
        """Returns a message for each turn."""
        if any(turn.tool_calls for turn in turns) and self._needs_call_ids:
            turns = _with_call_ids(turns)
        return [*map(self._message, turns)]

    def without_doubled_breaks(self, turns: Sequence[Turn]) -> Sequence[Turn]:
        """Removes the line break beside a user's picture or video, where the template writes one itself."""
        if not self._ends_line:
            return turns
        return [
            self._without_breaks(turn) if turn.role == "user" and len(turn.parts) > 1 else turn
            for turn in turns
        ]

    def _without_breaks(self, turn: Turn) -> Turn:
        parts = list(turn.parts)
        for index, part in enumerate(turn.parts):
            if isinstance(part, str) or medium_of(part) not in self._ends_line:
                continue
            if index + 1 < len(parts) and isinstance(after := parts[index + 1], str):
                parts[index + 1] = type(after)(after.removeprefix("\n"))
            elif (
                medium_of(part) in self._comes_first and index and isinstance(before := parts[index - 1], str)
            ):
                parts[index - 1] = type(before)(before.removesuffix("\n"))
        return replace(turn, parts=tuple(part for part in parts if part != ""))

    def marker_of(self, part: Part) -> str:
        """Returns the text that stands for a picture or a clip in the template's output."""
        if medium_of(part) not in self._media_markers:
            raise DataError(f"the model takes no {medium_of(part)}s", Reason.UNSUPPORTED)
        return self._media_markers[medium_of(part)]

    @cached_property
    def _needs_call_ids(self) -> bool:
        """Whether the template refuses a tool call that has no id, as Mistral's does."""
        turns = [Turn("user", ("?",)), Turn("assistant", (), tool_calls=(ToolCall(_PROBE, {}),))]
        return not self._writes([self._message(turn) for turn in turns], _PROBE)

    def _writes(self, messages: Messages, *expected: str) -> bool:
        """Returns whether the template accepts the messages and writes all ``expected`` strings."""
        try:
            text = self._template(messages, False)
        except (DataError, TypeError):
            return False
        return all(part in text for part in expected)

    def _message(self, turn: Turn) -> dict[str, Any]:
        message = {"role": turn.role, "content": self._content(turn)}
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
        if turn.tool_calls:
            message["tool_calls"] = [_call(call) for call in turn.tool_calls]
        if turn.tool_name is not None:
            message["name"] = turn.tool_name
        if turn.tool_call_id is not None:
            message["tool_call_id"] = turn.tool_call_id
        return message

    def _content(self, turn: Turn) -> Any:
        """Returns a turn's content as a string or as typed parts.

        Media are typed parts where the template writes their markers. Otherwise the markers are written here.
        """
        if self._takes_string and len(turn.parts) == 1 and isinstance(turn.parts[0], str):
            return turn.parts[0]
        has_typed_media = turn.role == "user" and any(map(self._is_typed_medium, turn.parts))
        if self._takes_string and not has_typed_media:
            return "".join(map(self._text, turn.parts))
        return [
            {"type": medium_of(part)}
            if self._is_typed_medium(part)
            else {"type": "text", "text": self._text(part)}
            for part in turn.parts
        ]

    def _is_typed_medium(self, part: Part) -> bool:
        return not isinstance(part, str) and medium_of(part) in self._typed_media

    def _text(self, part: Part) -> str:
        return part if isinstance(part, str) else self.marker_of(part)


def _call(call: ToolCall) -> dict[str, Any]:
    entry = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return entry if call.id is None else {"id": call.id, **entry}


def _with_call_ids(turns: Sequence[Turn]) -> list[Turn]:
    """Gives each call without an id one of nine characters. Results take the ids of their calls in order."""
    numbered, unanswered, count = [], [], 0
    for turn in turns:
        if turn.tool_calls:
            unanswered = [call.id or f"call{count + index:05}" for index, call in enumerate(turn.tool_calls)]
            count += len(unanswered)
            calls = [replace(call, id=id_) for call, id_ in zip(turn.tool_calls, unanswered, strict=True)]
            turn = replace(turn, tool_calls=tuple(calls))
        elif turn.role == "tool" and unanswered:
            id_ = unanswered.pop(0)
            turn = replace(turn, tool_call_id=turn.tool_call_id or id_)
        numbered.append(turn)
    return numbered
