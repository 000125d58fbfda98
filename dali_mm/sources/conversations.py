"""``kind: conversations``: LLaVA, ShareGPT and OpenAI-style rows, with any number of images and videos."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.sample import Part, Role, Sample, Turn
from dali_mm.errors import DataError, Reason
from dali_mm.recipe.options import PathOrUrl, unknown
from dali_mm.sources.annotations import annotations_by_frame
from dali_mm.sources.clips import names_frames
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
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_VIDEO_PARTS = ("video", "video_url")
_AUDIO_PARTS = ("audio", "audio_url", "input_audio")
_NO_AUDIO = "audio is not supported; set `ignore_audio` to use such rows without it"


class ConversationOptions(RowOptions):
    media_root: PathOrUrl | None = None
    """Where the paths inside rows start. By default beside the rows, then beside the recipe."""
    frame_rate: Annotated[float, Field(gt=0, le=1000)] = 2.0
    """Frames a second of videos that come as images."""
    roles: dict[Annotated[str, BeforeValidator(str)], Role] = {}  # noqa: RUF012 - pydantic copies it
    """Further names, as in `{customer: user, agent: assistant}`."""
    image_placeholder: str | None = None
    """A further spelling, such as `[IMG]`."""
    video_placeholder: str | None = None
    """Likewise."""
    ignore_audio: bool = False
    """Uses rows with audio without it, and removes their `<audio>`."""
    min_ratings: MinRatings = MinRatings()
    """In nanoVLM's rows, a turn with a lower rating is left out."""


class Conversations(RowSource):
    def __init__(self, options: ConversationOptions, paths: Paths, table: Rows | None = None) -> None:
        self._media = RowMedia(paths.media_roots(options.media_root, options.path), options.frame_rate)
        self._ignores_audio, self._min_ratings = options.ignore_audio, options.min_ratings
        self._roles = ROLES | {name.strip().lower(): role for name, role in options.roles.items()}
        self._image, self._video = (
            IMAGE.also(options.image_placeholder),
            VIDEO.also(options.video_placeholder),
        )
        super().__init__(table or open_rows(options.path, paths), options, paths)

    def sample(self, row: int) -> Sample:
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
        named = row.get("image") or row.get("images") or []
        images = _still_to_place(turns, named if isinstance(named, list) else [named], self._image, ImageRef)
        videos = row.get("video") or row.get("videos") or []
        videos = videos if isinstance(videos, list) and not (videos and names_frames(videos)) else [videos]
        videos = _still_to_place(turns, videos, self._video, Clip)
        if row.get("spar_info") and not images:
            raise DataError("'spar_info' marks the images that a row lists, but this row lists none")
        if images and not self._image.count(turns):
            turns = _frames_for_video(turns, len(images), self._video)
        if videos and self._video.count(turns):
            turns = self._video.place(turns, [self._media.video(entry) for entry in videos])
        elif videos and not images:  # LLaVA's video rows say <image>. Beside images, a video is their origin.
            return self._image.place(turns, [self._media.video(entry) for entry in videos])
        pictures = [self._media.image(entry) for entry in images]
        if row.get("spar_info"):
            marks = annotations_by_frame(field(row, "spar_info", dict), len(pictures))
            pictures = [replace(picture, annotations=marks[index]) for index, picture in enumerate(pictures)]
        return self._image.place(turns, pictures, is_list=isinstance(named, list))

    def _turn(self, message: Any) -> Turn:
        if not isinstance(message, dict):
            raise DataError(f"a turn must be an object, not {message!r:.60}")
        speaker = speaker_of(message)
        role = self._roles.get(str(speaker).strip().lower())
        if role is None:
            raise DataError(f"{unknown('role', speaker, self._roles)} (the source's `roles` adds names)")
        for key in ("tool_calls", "reasoning_content"):
            if message.get(key):
                raise DataError(f"turns with {key!r} are not supported", Reason.UNSUPPORTED)
        loss = role == "assistant" and message.get("weight") != 0 and message.get("loss") is not False
        content = next(
            (message[key] for key in ("value", "content", "text") if message.get(key) is not None), None
        )
        typed = [self._part(part) for part in (content if isinstance(content, list) else [content])]
        # Typed parts may stand for the media while the text says where they go.
        words = [Turn("user", join_text([part for kind, part in typed if kind is None]))]
        moved = [
            kind
            for kind in (self._image, self._video)
            if kind.count(words) and any(k is kind for k, _ in typed)
        ]
        turns = [Turn("user", join_text([part for kind, part in typed if kind not in moved]))]
        for kind in moved:
            turns = kind.place(turns, [part for own, part in typed if own is kind])
        return Turn(role, turns[0].parts, loss)

    def _part(self, part: Any) -> tuple[Placeholder | None, Part]:
        """Its medium, unless it is text. A part that leaves its file to the row's list is a placeholder."""
        if not isinstance(part, dict):
            return None, text_of(part, "a turn's content")
        kind = part.get("type") or next((k for k in ("text", "video") if part.get(k) is not None), "image")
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
    return next(
        (message[key] for key in ("from", "role", "speaker") if message.get(key) not in (None, "")), None
    )


def _has_words(turn: Turn) -> bool:
    return any(isinstance(part, str) and part.strip() for part in turn.parts)


def _without_audio(part: Part) -> Part:
    return part.replace("<audio>", "") if isinstance(part, str) else part


def _still_to_place(
    turns: Sequence[Turn], listed: list[Any], placeholder: Placeholder, kind: type
) -> list[Any]:
    """The row's list, unless it only repeats what the turns hold."""
    inline = sum(isinstance(part, kind) for turn in turns for part in turn.parts)
    if not (inline and listed) or placeholder.count(turns):
        return listed
    if inline != len(listed):
        raise DataError(f"the turns hold {inline} {placeholder.medium}s, but the row lists {len(listed)}")
    return []


def _frames_for_video(turns: list[Turn], count: int, video: Placeholder) -> list[Turn]:
    """A list of images may stand for a clip: all of them take the place of its placeholder."""
    for index, turn in enumerate(turns):
        text = turn.parts[0] if len(turn.parts) == 1 else None
        if turn.role == "user" and isinstance(text, str) and video.spellings.search(text):
            frames = replace(turn, parts=(video.spellings.sub(IMAGE.text * count, text.strip(), 1),))
            return [*turns[:index], frames, *turns[index + 1 :]]
    return turns
