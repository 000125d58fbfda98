"""Builds a row from the members of a WebDataset sample, each keyed by its name after the first dot."""

from typing import Any

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.sources.rows.media import MEDIA_KEYS, is_bare_base64
from dali_mm.sources.scenes.files.folder import natural_sort_key
from dali_mm.util.parsing import decode_text, parse_json

_SUFFIXES = {
    "image": (
        *("jpg", "jpeg", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "avif", "heic", "heif", "jp2"),
        *("ppm", "pgm", "tga", "img", "image"),
    ),
    "video": (
        *("mp4", "m4v", "mkv", "webm", "mov", "avi", "ts", "m2ts", "mts", "mpg", "mpeg", "flv", "wmv", "ogv"),
        *("3gp", "h264"),
    ),
}
_MEDIUM_BY_SUFFIX = {suffix: medium for medium, suffixes in _SUFFIXES.items() for suffix in suffixes}
_TURN_KEYS = {"conversations", "conversation", "messages", "texts"}
_FILE_KEYS = {"image", "images", "video", "videos"}


def is_used(member: str) -> bool:
    """Returns whether a member with this suffix is read: JSON, text, a class label, an image or a video."""
    return member in ("json", "txt", "cls") or medium_of(member) is not None


class CaptionTurns(list[dict[str, str]]):
    """Turns that were made from a caption. The file does not hold them, so they are no unread key."""


def row_of_members(files: dict[str, Blob]) -> dict[str, Any]:
    """Returns the fields of the JSON member, with each media name replaced by the matching member.

    A ``txt`` member becomes ``text`` and a ``cls`` member becomes ``label``. If the JSON names no image or no
    video, the members of that medium become ``image`` or ``video``. A row with a caption and no turns also
    gets ``messages``, in which the caption is the answer.
    """
    parsed = parse_json(files["json"].data or b"", files["json"].name) if "json" in files else {}
    row = dict(parsed) if isinstance(parsed, dict) else {"conversations": parsed}
    if "txt" in files:
        row["text"] = decode_text(files["txt"].data or b"", files["txt"].name, Reason.BAD_ROW).strip()
    if "cls" in files:
        try:
            row["label"] = int(decode_text(files["cls"].data or b"", files["cls"].name, Reason.BAD_ROW))
        except ValueError as error:
            raise DataError(f"the row's .cls file must hold a number: {error}") from None
    references = [
        reference
        for key in row
        if key in _TURN_KEYS | _FILE_KEYS
        for reference in _file_references(row, key, key in _FILE_KEYS)
    ]
    for medium in _SUFFIXES:
        members = sorted((name for name in files if medium_of(name) == medium), key=natural_sort_key)
        if not members:
            continue
        slots = [(container, key) for container, key, named_medium in references if named_medium == medium]
        member_by_name = _match_members([container[key] for container, key in slots], members, medium)
        for container, key in slots:
            container[key] = files[member_by_name[container[key]]]
        if not slots:
            row[medium] = [files[name] for name in members] if len(members) > 1 else files[members[0]]
    caption = row.get("text", row.get("caption"))
    if isinstance(caption, str) and not row.keys() & _TURN_KEYS:
        row["text"] = caption
        row["messages"] = CaptionTurns(
            [{"role": "user", "content": ""}, {"role": "assistant", "content": caption}]
        )
    return row


def medium_of(name: str) -> str | None:
    """Returns ``image`` or ``video`` by the suffix of a name, or else None."""
    return _MEDIUM_BY_SUFFIX.get(name.lower().rpartition(".")[2])


def _file_references(
    container: Any, key: Any, is_file: bool, medium: str = "image"
) -> list[tuple[Any, Any, str]]:
    """Returns (container, key, medium) for each file name in ``container[key]``, at any depth."""
    value = container[key]
    if str(key).startswith("video"):
        medium = "video"
    if isinstance(value, str):
        is_named = (
            is_file
            and value not in ("", "<image>", "<video>")
            and not (value.startswith("data:") or is_bare_base64(value))
        )
        return [(container, key, medium_of(value) or medium)] if is_named else []
    if isinstance(value, dict):
        file_keys = {*MEDIA_KEYS, *_FILE_KEYS}
        if value.get("type") in ("image", "image_url", "video", "video_url"):
            file_keys.add("value")
        return [
            reference
            for child in value
            for reference in _file_references(value, child, child in file_keys, medium)
        ]
    indices = range(len(value)) if isinstance(value, list) else ()
    return [reference for child in indices for reference in _file_references(value, child, is_file, medium)]


def _match_members(mentions: list[str], members: list[str], medium: str) -> dict[str, str]:
    """Maps each file name in the JSON to a member, by name if possible and otherwise by order.

    Tar writers often leave the original file names in the JSON, and then only the order can match them.
    """
    names = list(dict.fromkeys(mentions))
    base_names = [name.lower().rpartition("/")[2] for name in names]
    by_name = [base if base in members else base.partition(".")[2] for base in base_names]
    if len(set(by_name) & set(members)) == len(names):
        return dict(zip(names, by_name, strict=True))
    if len(members) not in (len(names), len(mentions)):
        cause = (
            f"the row's JSON names {len(names)} {medium}s ({', '.join(names):.200}), "
            f"but the tar has {len(members)} for this row"
        )
        raise DataError(cause, Reason.MISSING_FILE)
    return dict(zip(names if len(members) == len(names) else mentions, members, strict=True))
