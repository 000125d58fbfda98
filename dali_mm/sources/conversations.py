"""Reads sources of ``kind: conversations``.

These hold LLaVA, ShareGPT or OpenAI-style rows, with any number of images and videos.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.sample import Part, Role, Sample, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import PathOrUrl, unknown
from dali_mm.sources.annotations import annotations_by_frame
from dali_mm.sources.clips import are_image_names
from dali_mm.sources.fields import field, text_of
from dali_mm.sources.paths import Paths
from dali_mm.sources.placeholders import IMAGE, VIDEO, Placeholder, join_text
from dali_mm.sources.rated import MinRatings, rated_turns
from dali_mm.sources.row_media import MEDIA_KEYS, RowMedia
from dali_mm.sources.row_options import RowOptions
from dali_mm.sources.rows.table import Rows, RowSource, open_rows

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "human": "user",
    "user": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "ai": "assistant",
    "bot": "assistant",
    "assistant": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
}
"""The role that each speaker name in a row stands for."""
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_VIDEO_PARTS = ("video", "video_url")
_AUDIO_PARTS = ("audio", "audio_url", "input_audio")
_NO_AUDIO = "audio is not supported; set `ignore_audio` to use such rows without it"


class ConversationOptions(RowOptions):
    """The recipe keys of a source of ``kind: conversations``."""

    media_root: PathOrUrl | None = None
    """The folder or URL that the media paths inside rows are relative to. By default, files are looked for
    beside the file of rows, and then beside the recipe."""
    frame_rate: Annotated[float, Field(gt=0, le=1000)] = 2.0
    """The frame rate, in frames per second, of videos that are given as a folder or a list of images."""
    roles: dict[Annotated[str, BeforeValidator(str)], Role] = {}  # noqa: RUF012 - pydantic copies it
    """Maps additional speaker names to roles, as in `{customer: user, agent: assistant}`."""
    image_placeholder: str | None = None
    """An additional spelling of the `<image>` placeholder, such as `[IMG]`."""
    video_placeholder: str | None = None
    """An additional spelling of the `<video>` placeholder, such as `[VID]`."""
    ignore_audio: bool = False
    """If true, rows that have audio are used without it, and their `<audio>` placeholders are removed. If
    false, such rows are not supported."""
    min_ratings: MinRatings = MinRatings()
    """The lowest ratings to accept in nanoVLM's rows. A question and its answer are left out if any of their
    ratings is lower."""


class Conversations(RowSource):
    """A source in which each row is one conversation."""

    def __init__(self, options: ConversationOptions, paths: Paths, table: Rows | None = None) -> None:
        self._media = RowMedia(paths.media_roots(options.media_root, options.path), options.frame_rate)
        self._ignores_audio = options.ignore_audio
        self._min_ratings = options.min_ratings
        self._roles = ROLES | {name.strip().lower(): role for name, role in options.roles.items()}
        self._image = IMAGE.with_spelling(options.image_placeholder)
        self._video = VIDEO.with_spelling(options.video_placeholder)
        super().__init__(table or open_rows(options.path, paths), options, paths)

    def sample(self, row: int) -> Sample:
        """Returns the row's turns, with each image and video at its placeholder."""
        with self._table.row(row) as fields:
            if "texts" in fields and not fields.keys() & {"messages", "conversation", "conversations"}:
                return Sample(rated_turns(fields, self._min_ratings, self._media))
            return Sample(tuple(self._with_media(self._turns(fields), fields)))

    def _turns(self, row: Mapping[str, Any]) -> list[Turn]:
        key = next((key for key in ("messages", "conversation") if key in row), "conversations")
        turns = [self._turn(message) for message in field(row, key, list)]
        if row.get("tools") not in (None, "", "[]", []):
            raise DataError("rows with 'tools' are not supported", Reason.UNSUPPORTED)
        if row.get("system") and not any(turn.role == "system" for turn in turns):
            turns.insert(0, Turn("system", (text_of(row["system"], "'system'"),)))
        if row.get("audio") or row.get("audios"):
            if not self._ignores_audio:
                raise DataError(_NO_AUDIO, Reason.UNSUPPORTED)
            turns = [replace(turn, parts=join_text([*map(_without_audio, turn.parts)])) for turn in turns]
        if not any(turn.loss and _has_words(turn) for turn in turns):
            raise DataError("the conversation has no answer")
        return turns

    def _with_media(self, turns: list[Turn], row: Mapping[str, Any]) -> list[Turn]:
        """Returns the turns with the images and videos that the row lists put at their placeholders."""
        image_field = row.get("image") or row.get("images") or []
        images = _still_to_place(
            turns, image_field if isinstance(image_field, list) else [image_field], self._image, ImageRef
        )
        videos = row.get("video") or row.get("videos") or []
        if not isinstance(videos, list) or (videos and are_image_names(videos)):
            videos = [videos]  # A list of images is the frames of one video.
        videos = _still_to_place(turns, videos, self._video, Clip)
        if row.get("spar_info") and not images:
            raise DataError("'spar_info' marks the images that a row lists, but this row lists none")
        if images and not self._image.count(turns):
            turns = _frames_for_video(turns, len(images), self._video)
        if videos and self._video.count(turns):
            turns = self._video.place(turns, [self._media.video(entry) for entry in videos])
        elif videos and not images:
            # LLaVA's video rows use <image> for a video. In a row that also lists images, a video without a
            # placeholder is only where those images came from, and is not used.
            return self._image.place(turns, [self._media.video(entry) for entry in videos])
        image_refs = [self._media.image(entry) for entry in images]
        if row.get("spar_info"):
            marks = annotations_by_frame(field(row, "spar_info", dict), len(image_refs))
            image_refs = [replace(image, annotations=marks[index]) for index, image in enumerate(image_refs)]
        return self._image.place(turns, image_refs, is_list=isinstance(image_field, list))

    def _turn(self, message: Any) -> Turn:
        if not isinstance(message, dict):
            raise DataError(f"a turn must be an object, not {message!r:.60}")
        speaker = speaker_of(message)
        role = self._roles.get(str(speaker).strip().lower())
        if role is None:
            raise DataError(
                f"{unknown('role', speaker, self._roles)} (the source's `roles` key can add names)"
            )
        for key in ("tool_calls", "reasoning_content"):
            if message.get(key):
                raise DataError(f"turns with {key!r} are not supported", Reason.UNSUPPORTED)
        loss = role == "assistant" and message.get("weight") != 0 and message.get("loss") is not False
        content = next(
            (message[key] for key in ("value", "content", "text") if message.get(key) is not None), None
        )
        typed_parts = [self._part(part) for part in (content if isinstance(content, list) else [content])]
        # If the text has placeholders and the turn also has image or video parts, those parts are moved to
        # the placeholders.
        text_only = [
            Turn("user", join_text([part for placeholder, part in typed_parts if placeholder is None]))
        ]
        moved = [
            placeholder
            for placeholder in (self._image, self._video)
            if placeholder.count(text_only)
            and any(part_placeholder is placeholder for part_placeholder, _ in typed_parts)
        ]
        turns = [
            Turn("user", join_text([part for placeholder, part in typed_parts if placeholder not in moved]))
        ]
        for placeholder in moved:
            turns = placeholder.place(
                turns, [part for part_placeholder, part in typed_parts if part_placeholder is placeholder]
            )
        return Turn(role, turns[0].parts, loss)

    def _part(self, part: Any) -> tuple[Placeholder | None, Part]:
        """Returns the placeholder of the part's medium (None for text), and the part's content.

        An image or video part that names no file becomes placeholder text, which the row's list of images or
        videos fills later.
        """
        if not isinstance(part, dict):
            return None, text_of(part, "a turn's content")
        kind = part.get("type") or next(
            (key for key in ("text", "video") if part.get(key) is not None), "image"
        )
        has_file = any(part.get(key) for key in MEDIA_KEYS)
        if kind in _TEXT_PARTS:
            return None, text_of(part.get("text"), "a text part")
        if kind in _IMAGE_PARTS:
            return self._image, self._media.image(part) if has_file else self._image.text
        if kind in _VIDEO_PARTS:
            return self._video, self._media.video(part) if has_file else self._video.text
        if kind in _AUDIO_PARTS and self._ignores_audio:
            return None, ""
        cause = _NO_AUDIO if kind in _AUDIO_PARTS else f"parts of type {kind!r} are not supported"
        raise DataError(cause, Reason.UNSUPPORTED)


def speaker_of(message: Mapping[str, Any]) -> Any:
    """Returns the message's ``from``, ``role`` or ``speaker`` field, or None if all are missing or empty."""
    return next(
        (message[key] for key in ("from", "role", "speaker") if message.get(key) not in (None, "")), None
    )


def _has_words(turn: Turn) -> bool:
    return any(isinstance(part, str) and part.strip() for part in turn.parts)


def _without_audio(part: Part) -> Part:
    return part.replace("<audio>", "") if isinstance(part, str) else part


def _still_to_place(
    turns: Sequence[Turn], listed: list[Any], placeholder: Placeholder, media_type: type
) -> list[Any]:
    """Returns the media that the row lists, or none if the list only repeats what the turns already hold."""
    inline_count = sum(isinstance(part, media_type) for turn in turns for part in turn.parts)
    if not (inline_count and listed) or placeholder.count(turns):
        return listed
    if inline_count != len(listed):
        raise DataError(
            f"the turns hold {inline_count} {placeholder.medium}s, but the row lists {len(listed)}"
        )
    return []


def _frames_for_video(turns: list[Turn], count: int, video: Placeholder) -> list[Turn]:
    """Replaces the first video placeholder in the user's turns with ``count`` image placeholders.

    This serves rows in which a list of images stands for a video.
    """
    for index, turn in enumerate(turns):
        text = turn.parts[0] if len(turn.parts) == 1 else None
        if turn.role == "user" and isinstance(text, str) and video.spellings.search(text):
            frames = replace(turn, parts=(video.spellings.sub(IMAGE.text * count, text.strip(), 1),))
            return [*turns[:index], frames, *turns[index + 1 :]]
    return turns
