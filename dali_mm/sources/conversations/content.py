"""Reads the content of one message, which is text or a list of typed parts, and whether it has loss."""

import json
from dataclasses import dataclass, field
from typing import Any

from dali_mm.core.notice import Notice
from dali_mm.core.sample import Part, ToolCall, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.sources.conversations.media_entries import FILE_KEYS, MediaEntries
from dali_mm.sources.conversations.placeholders import Placeholder, join_text
from dali_mm.sources.conversations.tools import calls_of
from dali_mm.sources.rows.fields import as_json_data, text_of
from dali_mm.sources.rows.keys import RowKeys, is_empty, present, take, unread_keys

NO_AUDIO = "audio is not supported; set `ignore_audio` to use such rows without it"
TEXT_KEYS = ("value", "content", "text")
"""The keys under which a turn or a typed part may hold its text."""

_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use"), "call"),
    "tool_result": "result",
}
"""What each ``type`` of part holds."""
_FIXED_KEYS = frozenset({"type", *TEXT_KEYS, *FILE_KEYS})
_TEXT_PART_KEYS = frozenset({"text", "loss", "weight", "train"})
_DESCRIPTIVE_KEYS = ("type", "cache_control", "signature")
_FLAG_KEYS = frozenset(
    {"loss", "weight", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask", "has_loss"}
    | {"train", "training", "trainable", "masked"}
)
_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


@dataclass(slots=True)
class Content:
    """What the content of a message holds."""

    parts: tuple[Part, ...] = ()
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Turn] = field(default_factory=list)
    """The tool results that are parts of a user's message, as Anthropic writes them."""
    loss_flags: set[bool | None] = field(default_factory=set)
    """What each text part says about its own loss."""


@dataclass(slots=True)
class ContentReader:
    """Reads the content of the messages of one row, and adds what it does not read to ``notices``."""

    keys: RowKeys
    media: MediaEntries
    image: Placeholder
    video: Placeholder
    ignores_audio: bool
    notices: list[Notice]
    _bare_images: int = 0

    def read(self, value: Any, is_result: bool = False) -> Content:
        """Returns what a message's content holds. A tool's result may be any data, which becomes JSON."""
        entries = value if isinstance(value, list) else [value]
        if is_result and not (isinstance(value, str) or _are_parts(entries)):
            entries = [json.dumps(as_json_data(value, "a tool's result"), ensure_ascii=False)]
        content = Content()
        typed_parts = [self._part(entry, content) for entry in entries]
        text = "".join([part for medium, part in typed_parts if medium is None and isinstance(part, str)])
        if not (self.image.may_be_in(text) or self.video.may_be_in(text)):
            content.parts = join_text([part for _, part in typed_parts])
            return content
        # If the text has placeholders and the turn also has image or video parts, those parts are moved to
        # the placeholders.
        text_only = [Turn("user", join_text([part for medium, part in typed_parts if medium is None]))]
        moved = [
            placeholder
            for placeholder in (self.image, self.video)
            if any(medium is placeholder for medium, _ in typed_parts) and placeholder.count(text_only)
        ]
        turns = [Turn("user", join_text([part for medium, part in typed_parts if medium not in moved]))]
        for placeholder in moved:
            turns = placeholder.place(turns, [part for medium, part in typed_parts if medium is placeholder])
        content.parts = turns[0].parts
        return content

    def _part(self, entry: Any, content: Content) -> tuple[Placeholder | None, Part]:
        """Returns the placeholder of the part's medium (None for text), and what the part shows.

        Reasoning, calls and results show nothing, and are added to ``content``.
        """
        if not isinstance(entry, dict):
            content.loss_flags.add(None)
            return None, text_of(entry, "a turn's content")
        if len(entry) == 2:  # The usual parts have nothing that the rest looks for.
            kind, text, path = entry.get("type"), entry.get("text"), entry.get("image")
            if type(kind) is type(text) is str and kind == "text":
                content.loss_flags.add(None)
                return None, text
            if type(kind) is type(path) is str and kind == "image" and path:
                return self.image, self.media.image(path)
        fields = self.keys.apply(entry, _FIXED_KEYS)
        name = _type_of(fields)
        kind, text = _KINDS.get(name), ""
        if kind in ("image", "video"):
            return self._medium(kind, fields)
        if kind == "audio" and self.ignores_audio:
            return None, ""
        if kind == "call":
            content.calls += calls_of(take(fields, ("value", "tool_call")) or _popped(fields), self.notices)
        elif kind == "text":
            content.loss_flags.add(take_loss_flag(fields))
            text = text_of(take_text(fields), "a text part")
        elif kind == "reasoning":
            reasoning = take(fields, ("thinking", "reasoning", *TEXT_KEYS))
            content.reasoning += "" if reasoning is None else text_of(reasoning, "a reasoning part")
        elif kind == "result":
            parts = self.read(fields.pop("content", ""), is_result=True).parts
            call_id = fields.pop("tool_use_id", None)
            content.results.append(Turn("tool", parts, tool_call_id=call_id and str(call_id)))
            if fields.get("is_error") is False:
                del fields["is_error"]
        else:
            cause = NO_AUDIO if kind == "audio" else f"parts of type {name!r:.40} are not supported"
            raise DataError(cause, Reason.UNSUPPORTED)
        self.notices += unread_keys(fields, "a typed part", _DESCRIPTIVE_KEYS)
        return None, text

    def _medium(self, kind: str, fields: dict[str, Any]) -> tuple[Placeholder, Part]:
        """A part that names no file becomes placeholder text, which the row's list of files fills later."""
        placeholder = self.image if kind == "image" else self.video
        if fields.get("value") == placeholder.text:
            del fields["value"]
        if any(key in FILE_KEYS and not is_empty(value) for key, value in fields.items()):
            return placeholder, self.media.image(fields) if kind == "image" else self.media.video(fields)
        self.notices += unread_keys(fields, "a typed part that names no file", _DESCRIPTIVE_KEYS)
        if kind == "image":
            if fields.get("index", self._bare_images) != self._bare_images:
                message = (
                    "The 'index' of an image part is not read. The row's pictures are used in their order."
                )
                self.notices.append(Notice("image parts out of order", message))
            self._bare_images += 1
        return placeholder, placeholder.text


def as_answer(value: Any) -> Any:
    """Returns an answer that is data, such as a box or a form, as JSON text. Others stay as they are."""
    if not isinstance(value, list | dict) or not value:
        return value
    for entry in value if isinstance(value, list) else [value]:
        # An unknown typed part has its content under the name of its type.
        if isinstance(entry, dict) and (
            _is_part(entry) or str(entry.get("type")) in entry or "text" in entry.keys() <= _TEXT_PART_KEYS
        ):
            return value
    return json.dumps(as_json_data(value, "the answer"), ensure_ascii=False)


def take_text(fields: dict[str, Any]) -> Any:
    """Removes the content of a turn or text part, and returns it. It is None only if there is no such key."""
    text = take(fields, TEXT_KEYS)
    return next((fields[key] for key in TEXT_KEYS if key in fields), None) if text is None else text


def _type_of(fields: dict[str, Any]) -> str:
    return str(
        fields.get("type") or next((key for key in ("text", "video", "audio") if key in fields), "image")
    )


def _are_parts(entries: list[Any]) -> bool:
    return any(isinstance(entry, dict) for entry in entries) and all(map(_is_part, entries))


def _is_part(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return isinstance(entry, str)
    fields = present(entry)
    if "type" in fields:
        return str(fields["type"]) in _KINDS
    return len(fields) == 1 and fields.keys() <= {"text", "image", "image_url", "video"}


def _popped(fields: dict[str, Any]) -> dict[str, Any]:
    """Empties ``fields``, and returns what it held."""
    held = dict(fields)
    fields.clear()
    return held


def take_loss_flag(fields: dict[str, Any], is_answer: bool = True) -> bool | None:
    """Removes the loss flags of a turn or part, and returns whether all ask for loss, or None without any.

    Raises ``DataError`` if an answer has a weight other than 0 and 1.
    """
    has_loss = None
    for key in sorted(_FLAG_KEYS.intersection(fields)) if fields else ():
        value = fields.pop(key)
        if isinstance(value, str) and not value:
            continue
        weight = _weight(key, value)
        if is_answer and weight not in (0, 1):
            raise DataError(
                f"a turn's {key!r} is {value!r:.20}, but fractional loss weights are not supported; "
                "it must be 0 or 1 (`ignore_keys` uses the row without that key)",
                Reason.UNSUPPORTED,
            )
        asks_for_loss = weight == 0 if key == "masked" else weight != 0
        has_loss = asks_for_loss and has_loss is not False
    return has_loss


def _weight(key: str, value: Any) -> float:
    try:
        return float(_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"a turn's {key!r} must be true, false, 0 or 1, not {value!r:.40}") from None
