"""Puts the pictures and videos that a row lists, or names in ``<img>`` tags, into its turns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.sample import Turn
from dali_mm.errors import DataError
from dali_mm.sources.conversations.content import ContentReader
from dali_mm.sources.conversations.placeholders import IMAGE, Placeholder, with_prompts_changed
from dali_mm.sources.rows.fields import field
from dali_mm.sources.rows.keys import is_empty, take
from dali_mm.sources.rows.media import are_image_names
from dali_mm.sources.scene_qa.marks import annotations_by_frame

_IMAGE_KEYS = (
    *("image", "images", "image_path", "image_paths", "image_file", "image_files", "image_name", "img"),
    *("imgs", "img_path", "img_paths", "image_bytes", "image_base64", "image_url", "image_urls"),
    *("jpg", "jpeg", "png", "webp"),
)
_FILE_NAME_KEYS = ("file_name", "filename")
"""Keys that name a picture only if the name ends like one."""
_VIDEO_KEYS = ("video", "videos", "video_path", "video_paths", "video_file", "video_url")
_MEDIA_KEYS = frozenset({*_IMAGE_KEYS, *_FILE_NAME_KEYS, *_VIDEO_KEYS, "spar_info"})
_NUMBERED_KEY = re.compile(r"<?image_?(\d{1,4})>?")
IMAGE_TAG = re.compile(r"<img>([^<>\n]+)</img>")
"""The tags in which Qwen-VL's rows name a picture."""
_UNUSED_VIDEO = Notice(
    "unread video",
    "A row has pictures, and also a video without a <video> placeholder, so the video is not read. If the "
    "pictures stand for the video, set `ignore_keys` to the video's key.",
)


def names_media(row: Mapping[str, Any]) -> bool:
    """Returns whether a row lists a picture or a video."""
    rest = dict(row)
    return bool(take_images(rest)[0]) or take(rest, _VIDEO_KEYS) is not None


def take_images(row: dict[str, Any]) -> tuple[list[Any], bool]:
    """Removes the row's pictures, and returns them with whether the row gave them as a list."""
    listed = take(row, _IMAGE_KEYS)
    if listed is None:
        listed = take(row, [key for key in _FILE_NAME_KEYS if are_image_names([row.get(key)])])
    if listed is None:
        return _take_numbered(row) or _take_named_files(row), True
    if isinstance(listed, dict) and all(_NUMBERED_KEY.fullmatch(str(key)) for key in listed):
        return _take_numbered(dict(listed)), True
    if isinstance(listed, list | tuple):
        return [entry for entry in listed if not is_empty(entry)], True
    return [listed], False


def _take_named_files(row: dict[str, Any]) -> list[Any]:
    """Takes the pictures under keys such as ``before_file_name``, as an image folder of ``datasets`` has."""
    names: list[Any] = []
    for key in [key for key in row if str(key).endswith(("_file_name", "file_names"))]:
        if are_image_names(entries := row[key] if isinstance(row[key], list) else [row[key]]):
            names += entries
            del row[key]
    return names


def _take_numbered(fields: dict[str, Any]) -> list[Any]:
    """Removes keys such as ``image_1`` and ``image_2``, and returns their pictures in numeric order."""
    numbers = {key: int(match[1]) for key in fields if (match := _NUMBERED_KEY.fullmatch(str(key)))}
    entries = [fields.pop(key) for key in sorted(numbers, key=numbers.__getitem__)]
    return [entry for entry in entries if not is_empty(entry)]


def with_media(
    turns: list[Turn], row: dict[str, Any], reader: ContentReader
) -> tuple[list[Turn], list[ImageRef]]:
    """Removes the row's pictures and videos, and puts each at its placeholder.

    Returns the new turns, and the listed pictures in the order of the row's list.
    """
    image, video, media = reader.image, reader.video, reader.media
    if _MEDIA_KEYS.isdisjoint(row) and not any("image" in str(key) or "file_name" in str(key) for key in row):
        texts = [part for turn in turns for part in turn.parts if isinstance(part, str)]
        if not (image.may_be_in(text := "\0".join(texts)) or video.may_be_in(text)):
            return turns, []
    images, is_list = take_images(row)
    turns, images = _with_tags_read(turns, images, image)
    images = _still_to_place(turns, images, image, ImageRef)
    videos = take(row, _VIDEO_KEYS)
    if videos is None:
        videos = []
    elif not isinstance(videos, list) or are_image_names(videos):
        videos = [videos]  # A list of images is the frames of one video.
    videos = _still_to_place(turns, videos, video, Clip)
    marks = field(row, "spar_info", dict) if not is_empty(row.get("spar_info")) else None
    row.pop("spar_info", None)
    if marks is not None and not images:
        raise DataError("'spar_info' marks the images that a row lists, but this row lists none")
    turns = video.from_models_spellings(image.from_models_spellings(turns, len(images)), len(videos))
    turns, image_order = image.without_numbers(turns, len(images))
    turns, video_order = video.without_numbers(turns, len(videos))
    if images and not image.count(turns):
        turns = _frames_for_video(turns, len(images), video)
    if videos and (video.count(turns) or not images):
        # LLaVA's video rows use <image> for a video.
        placeholder = video if video.count(turns) else image
        turns = placeholder.place(turns, [media.video(videos[index]) for index in video_order])
        if placeholder is image:
            return turns, []
    elif videos:  # Such a video is usually only where the images came from.
        reader.notices.append(_UNUSED_VIDEO)
    pictures = [media.image(entry) for entry in images]
    if marks is not None:
        by_frame = annotations_by_frame(marks, len(pictures))
        pictures = [replace(picture, annotations=by_frame[index]) for index, picture in enumerate(pictures)]
    return image.place(turns, [pictures[index] for index in image_order], is_list=is_list), pictures


def _with_tags_read(turns: list[Turn], listed: list[Any], image: Placeholder) -> tuple[list[Turn], list[Any]]:
    """Replaces each ``<img>path</img>`` outside the answers by a placeholder, and lists its picture.

    If the row lists as many pictures itself, those are used instead of the paths.
    """
    paths: list[str] = []

    def placeholder(match: re.Match[str]) -> str:
        path = match[1].strip()
        if not (are_image_names([path]) or "://" in path or path.startswith("data:")):
            return match[0]  # The text is about HTML.
        paths.append(path)
        return IMAGE.text

    if not any(isinstance(part, str) and "</img>" in part for turn in turns for part in turn.parts):
        return turns, listed
    replaced = with_prompts_changed(turns, lambda text: IMAGE_TAG.sub(placeholder, text))
    if not paths or image.count(turns) or len(listed) not in (0, len(paths)):
        return turns, listed
    return replaced, listed or paths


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
