"""Reads sources of ``kind: conversations``.

These hold LLaVA, ShareGPT, OpenAI, Alpaca or similar rows, with any number of images and videos. The modules
beside this one each take the keys that they understand out of a row, and the rest is reported.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.sample import CoordinateUnit, ObjectName, Part, Region, Role, Sample, Turn
from dali_mm.core.scene import NamedScene
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.recipe.options import Roots, as_several
from dali_mm.recipe.sampling import PictureOptions
from dali_mm.sources.conversations.content import NO_AUDIO, ContentReader
from dali_mm.sources.conversations.listed_media import names_media, with_media
from dali_mm.sources.conversations.media_entries import MediaEntries
from dali_mm.sources.conversations.messages import CALLERS, ROLES, MessageReader
from dali_mm.sources.conversations.objects import with_objects
from dali_mm.sources.conversations.placeholders import IMAGE, VIDEO, join_text, leftover_placeholders
from dali_mm.sources.conversations.rated import MinRatings, take_rated_turns
from dali_mm.sources.conversations.scene_keys import (
    SCENE_KEYS,
    SceneKeys,
    take_scene_name,
    with_scene_placeholder,
)
from dali_mm.sources.conversations.styles import MESSAGE_KEYS, take_messages
from dali_mm.sources.conversations.tools import take_tools
from dali_mm.sources.rows.fields import as_json_data, field
from dali_mm.sources.rows.keys import (
    KeyOptions,
    RowKeys,
    is_empty,
    present,
    refuse_other_objectives,
    reported_keys,
    take,
    unread_keys,
)
from dali_mm.sources.rows.media import RowMedia
from dali_mm.sources.rows.media_keys import is_medium, media_of
from dali_mm.sources.rows.table import Rows, RowSource, open_rows
from dali_mm.sources.selection.paths import Paths
from dali_mm.sources.selection.scene_choice import read_scene_names

_SYSTEM_KEYS = ("system", "system_prompt", "system_message")


class ConversationOptions(SceneKeys, PictureOptions, KeyOptions):
    """The recipe keys of a source of ``kind: conversations``."""

    media_root: Roots | None = None
    """The folder or URL that the media paths inside rows are relative to, or a list of them. No path leads
    out of it. By default, files are looked for beside the file of rows, and then beside the recipe."""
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
    fields: Annotated[tuple[str, ...], BeforeValidator(as_several)] = ()
    """The keys of a row whose values are passed on with its sample, such as `[id, answers]`. Batches for
    generation have them beside each prompt."""
    coordinates: CoordinateUnit | None = None
    """The unit of the boxes and points that the rows' text and tool calls already hold, such as
    `[85, 72, 638, 422]`. `pixels` are those of the original picture. The format `transformers` rewrites the
    numbers in the model's own unit, after the resize. Without this key the text is left as it is."""


class Conversations(RowSource):
    """A source in which each row is one conversation."""

    def __init__(self, options: ConversationOptions, paths: Paths, table: Rows | None = None) -> None:
        self._options, self._where = options, paths.where
        self._media = RowMedia(paths.media_roots(options.media_root, options.path), options.frame_rate)
        self._keys = RowKeys(options)
        own_roles = {name.strip().lower(): role for name, role in options.roles.items()}
        self._roles, self._callers = ROLES | own_roles, CALLERS.difference(own_roles)
        self._image = IMAGE.with_spelling(options.image_placeholder)
        self._video = VIDEO.with_spelling(options.video_placeholder)
        names = options.fields or ()
        self._passed_through = {*names, *((options.columns or {}).get(name, name) for name in names)}
        super().__init__(table or open_rows(options.path, paths, all_members=True), options, paths)

    def sample(self, row: int) -> Sample:
        """Returns the row's turns, with each image, video and object at its placeholder."""
        notices: list[Notice] = []
        media = MediaEntries(self._media, self._keys, notices)
        reader = ContentReader(
            self._keys, media, self._image, self._video, self._options.ignore_audio, notices
        )
        with self._table.row(row) as stored:
            unread = self._keys.apply(stored)
            refuse_other_objectives(unread, self._passed_through)
            passed_fields = self._passed_fields(stored, unread, notices)
            if not is_empty(unread.get("chat_template_kwargs")):
                media.use_row_settings(field(unread, "chat_template_kwargs", dict))
                del unread["chat_template_kwargs"]
            tools = take_tools(unread)
            scene = take_scene_name(unread) if self._options.scenes_from else ""
            if "texts" in unread and all(is_empty(unread.get(key)) for key in MESSAGE_KEYS):
                turns, has_answer = take_rated_turns(unread, self._options.min_ratings, reader), True
            else:
                messages = MessageReader(reader, self._roles, self._callers, bool(tools))
                turns = self._turns(unread, messages, is_about_scene=bool(scene))
                has_answer = any(map(_teaches, turns))
            if self._options.scenes_from and not (scene or _has_media(turns)):
                raise DataError(f"the row names no scene under {' or '.join(SCENE_KEYS)}, and no picture")
        if unread and not scene:
            self._refuse_unread_picture(unread, turns)
        notices += unread_keys(unread, "a row", self._passed_through)
        notices += leftover_placeholders(turns, self._image, self._video)
        return Sample(
            tuple(turns),
            fields=passed_fields,
            notices=tuple(dict.fromkeys(notices)),
            tools=tools,
            is_prompt_only=not has_answer,
            location="" if has_answer or not self._files else self._files.location_of(row),
            coordinates=self._options.coordinates,
            named_scene=NamedScene(scene) if scene else None,
        )

    def scene_names(self) -> list[str] | None:
        """Returns the scene that each row names, if the source has ``scenes_from``."""

        def scene_of(row: int) -> str:
            with self._table.row(row) as stored:
                return take_scene_name(self._keys.apply(stored))

        return read_scene_names(self, scene_of, self._options) if self._options.scenes_from else None

    def _refuse_unread_picture(self, unread: Mapping[str, Any], turns: Sequence[Turn]) -> None:
        """Raises ``RecipeError`` if a row would be trained without the only picture that it has."""
        if _has_media(turns):
            return
        for key in reported_keys(unread, self._passed_through):
            if key in SCENE_KEYS[:-1]:  # A `scene` may be the setting of a story.
                raise RecipeError(
                    f"{self._where}: the scene that {key!r} names is not read. Set `scenes_from` to the "
                    f"folder of the scenes, or else `ignore_keys: [{key}]`"
                )
            is_sentence = isinstance(unread[key], str) and " " in unread[key].strip()
            if not is_sentence and any(map(is_medium, media_of(unread[key], {}))):
                raise RecipeError(
                    f"{self._where}: the picture or video under {key!r:.40} is not read. Set "
                    f"`columns: {{{key!r:.40}: image}}` or `video`, or else `ignore_keys: [{key!r:.40}]`"
                )

    def _turns(self, row: dict[str, Any], reader: MessageReader, *, is_about_scene: bool) -> list[Turn]:
        notices = reader.content.notices
        turns = reader.turns(take_messages(row, self._passed_through, notices))
        own_system = next((turn for turn in turns if turn.role == "system"), None) if row else None
        if own_system:  # A system prompt that says something else stays in the row, and is reported.
            take(row, [key for key in _SYSTEM_KEYS if (row.get(key),) == own_system.parts])
        elif system := take(row, _SYSTEM_KEYS):
            turns.insert(0, Turn("system", reader.content.read(system).parts))
        if take(row, ("audio", "audios")) is not None:
            if not self._options.ignore_audio:
                raise DataError(NO_AUDIO, Reason.UNSUPPORTED)
            turns = [replace(turn, parts=join_text([*map(_without_audio, turn.parts)])) for turn in turns]
        if is_about_scene:
            turns = with_scene_placeholder(turns, () if names_media(row) else (self._video, self._image))
        turns, pictures = with_media(turns, row, reader.content)
        return with_objects(turns, row, pictures, notices)

    def _passed_fields(
        self, stored: Mapping[str, Any], renamed: Mapping[str, Any], notices: list[Notice]
    ) -> dict[str, Any] | None:
        """Returns the values of the source's ``fields``, named as before or after ``columns``."""
        if not self._options.fields:
            return None
        values = {**renamed, **present(stored)}
        for name in self._options.fields:
            if name not in values:
                message = f"A row lacks the key {name!r} that `fields` names, so None is passed on for it."
                notices.append(Notice(f"missing field {name!r}", message))
        return {name: as_json_data(values.get(name), f"the field {name!r}") for name in self._options.fields}


def _has_media(turns: Sequence[Turn]) -> bool:
    return any(isinstance(part, ImageRef | Clip) for turn in turns for part in turn.parts)


def _teaches(turn: Turn) -> bool:
    """Returns whether a turn has anything to train on."""
    if not turn.loss:
        return False
    for part in turn.parts:
        if part.strip() if isinstance(part, str) else isinstance(part, ObjectName | Region):
            return True
    return bool(turn.tool_calls or turn.reasoning)


def _without_audio(part: Part) -> Part:
    return part.replace("<audio>", "") if isinstance(part, str) else part
