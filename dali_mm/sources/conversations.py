"""``kind: conversations``: LLaVA, ShareGPT and OpenAI-style rows, with any number of images."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.options import unknown
from dali_mm.core.recipe import SourceOptions
from dali_mm.core.sample import Role, Sample, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.media.header import probe
from dali_mm.sources.fields import field, text_of
from dali_mm.sources.paths import Paths
from dali_mm.sources.placeholders import IMAGE, VIDEO, count_placeholders, join_text, place_images
from dali_mm.sources.rows.table import Table
from dali_mm.storage.files import locate

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("bytes", "image", "image_url", "url", "path")


class ConversationOptions(SourceOptions):
    media_root: Path | None = None


class Conversations:
    unframed = None

    def __init__(self, options: ConversationOptions, paths: Paths) -> None:
        path = paths.existing("path", options.path)
        self._roots = paths.media_roots(options.media_root, path)
        self._table = Table(path)
        self.blocks = self._table.blocks
        self.fingerprint = self._table.fingerprint

    def __len__(self) -> int:
        return len(self._table)

    def sample(self, row: int) -> Sample:
        with self._table.row(row) as fields:
            return Sample(tuple(self._turns(fields)))

    def _turns(self, row: Mapping[str, Any]) -> list[Turn]:
        named = row.get("image") or row.get("images") or []
        for key in ("audio", "audios", *(() if named else ("video", "videos"))):
            if row.get(key):
                raise DataError(f"rows with {key!r} are not supported", Reason.UNSUPPORTED)
        key = next((key for key in ("messages", "conversation") if key in row), "conversations")
        turns = [self._turn(message) for message in field(row, key, list)]
        if row.get("system") and not any(turn.role == "system" for turn in turns):
            turns.insert(0, Turn("system", (text_of(row["system"], "'system'"),)))
        if not any(turn.loss and _has_words(turn) for turn in turns):
            raise DataError("the conversation has no answer")
        entries = named if isinstance(named, list) else [named]
        inline = sum(isinstance(part, ImageRef) for turn in turns for part in turn.parts)
        if inline and entries and not count_placeholders(turns):
            if inline != len(entries):
                raise DataError(f"the turns hold {inline} images, but the row lists {len(entries)}")
            return turns  # The list only repeats them.
        images = [self._image(entry) for entry in entries]
        if images and not count_placeholders(turns):
            turns = _frames_for_video(turns, len(images))
        return place_images(turns, images, lead=" " if isinstance(named, list) else "")

    def _turn(self, message: Any) -> Turn:
        if not isinstance(message, dict):
            raise DataError(f"a turn must be an object, not {message!r:.60}")
        speaker = message.get("from") or message.get("role")
        role = _ROLES.get(str(speaker).strip().lower())
        if role is None:
            raise DataError(unknown("role", speaker, _ROLES))
        if message.get("tool_calls"):
            raise DataError("turns with 'tool_calls' are not supported", Reason.UNSUPPORTED)
        loss = role == "assistant" and message.get("weight") != 0 and message.get("loss") is not False
        content = message.get("content") if message.get("value") is None else message["value"]
        parts = [self._part(part) for part in (content if isinstance(content, list) else [content])]
        images = [part for part in parts if not isinstance(part, str)]
        words = Turn("user", join_text([part for part in parts if isinstance(part, str)]))
        # Typed parts may stand for the images while the text says where they go.
        if images and count_placeholders([words]):
            return Turn(role, place_images([words], [image or IMAGE for image in images])[0].parts, loss)
        return Turn(role, join_text([IMAGE if part is None else part for part in parts]), loss)

    def _part(self, part: Any) -> str | ImageRef | None:
        """None for an image part that leaves its file to the row's list."""
        if not isinstance(part, dict):
            return text_of(part, "a turn's content")
        kind = part.get("type") or ("text" if part.get("text") is not None else "image")
        if kind in _TEXT_PARTS:
            return text_of(part.get("text"), "a text part")
        if kind not in _IMAGE_PARTS:
            raise DataError(f"parts of type {kind!r} are not supported", Reason.UNSUPPORTED)
        return self._image(part) if any(part.get(key) for key in _IMAGE_KEYS) else None

    def _image(self, entry: Any) -> ImageRef:
        while isinstance(entry, dict):
            entry = next((entry[key] for key in _IMAGE_KEYS if entry.get(key)), None)
        if isinstance(entry, bytes):
            blob = Blob("an image inside the row", entry)
        elif not isinstance(entry, str) or not entry:
            raise DataError(f"an image must be a path or bytes, not {entry!r:.60}")
        elif entry.startswith("data:"):
            blob = Blob("an image inside the row", _from_data_url(entry))
        else:
            blob = Blob(locate(entry, self._roots))
        return probe(blob, upright=True)


def _has_words(turn: Turn) -> bool:
    return any(isinstance(part, str) and part.strip() for part in turn.parts)


def _frames_for_video(turns: list[Turn], count: int) -> list[Turn]:
    """A list of images may stand for a clip: all of them take the place of its placeholder."""
    for index, turn in enumerate(turns):
        text = turn.parts[0] if len(turn.parts) == 1 else None
        if turn.role == "user" and isinstance(text, str) and VIDEO in text:
            frames = replace(turn, parts=(text.strip().replace(VIDEO, IMAGE * count, 1),))
            return [*turns[:index], frames, *turns[index + 1 :]]
    return turns


def _from_data_url(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except ValueError as error:
        raise DataError(f"an image's data URL is not valid base64: {error}") from None
