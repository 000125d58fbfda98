"""A row from a tar's members, each known by its name after the first dot."""

from typing import Any

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.sources.row_media import MEDIA_KEYS
from dali_mm.sources.scenes.folder import by_numbers
from dali_mm.util.parsing import decode_text, parse_json

_SUFFIXES = {
    "image": ("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "gif", "avif", "ppm", "img", "image"),
    "video": ("mp4", "mkv", "webm", "mov", "avi"),
}
_MEDIA = {suffix: medium for medium, own in _SUFFIXES.items() for suffix in own}
_TURNS = {"conversations", "conversation", "messages", "texts"}
_LISTS = {"image", "images", "video", "videos"}


def is_used(member: str) -> bool:
    return member in ("json", "txt", "cls") or _medium(member) is not None


def row_of_members(files: dict[str, Blob]) -> dict[str, Any]:
    """Its JSON's fields, with the members in the place of the media that it names."""
    found = parse_json(files["json"].data or b"", files["json"].name) if "json" in files else {}
    row = dict(found) if isinstance(found, dict) else {"conversations": found}
    if "txt" in files:
        row["text"] = decode_text(files["txt"].data or b"", files["txt"].name, Reason.BAD_ROW).strip()
    if "cls" in files:
        try:
            row["label"] = int(decode_text(files["cls"].data or b"", files["cls"].name, Reason.BAD_ROW))
        except ValueError as error:
            raise DataError(f"its .cls file must hold a number: {error}") from None
    places = [place for key in row if key in _TURNS | _LISTS for place in _naming(row, key, key in _LISTS)]
    for medium in _SUFFIXES:
        if not (members := sorted((name for name in files if _medium(name) == medium), key=by_numbers)):
            continue
        own = [(holder, key) for holder, key, told in places if told == medium]
        chosen = _matched([holder[key] for holder, key in own], members, medium)
        for holder, key in own:
            holder[key] = files[chosen[holder[key]]]
        if not own:
            row[medium] = [files[name] for name in members] if len(members) > 1 else files[members[0]]
    caption = row.get("text", row.get("caption"))
    if isinstance(caption, str) and not row.keys() & _TURNS:
        row["text"] = caption
        row["messages"] = [{"role": "user", "content": ""}, {"role": "assistant", "content": caption}]
    return row


def _medium(name: str) -> str | None:
    return _MEDIA.get(name.lower().rpartition(".")[2])


def _naming(holder: Any, key: Any, is_file: bool, medium: str = "image") -> list[tuple[Any, Any, str]]:
    """Where ``holder[key]`` names a file, however deep, and its medium."""
    value, medium = holder[key], "video" if str(key).startswith("video") else medium
    if isinstance(value, str):
        is_named = is_file and value and not value.startswith("data:")
        return [(holder, key, _medium(value) or medium)] if is_named else []
    if isinstance(value, dict):
        return [place for inner in value for place in _naming(value, inner, inner in MEDIA_KEYS, medium)]
    inners = range(len(value)) if isinstance(value, list) else ()
    return [place for inner in inners for place in _naming(value, inner, is_file, medium)]


def _matched(named: list[str], members: list[str], medium: str) -> dict[str, str]:
    """By name. Writers often keep the names that files had before, and then the order tells."""
    names = list(dict.fromkeys(named))
    ends = [name.lower().rpartition("/")[2] for name in names]
    by_name = [end if end in members else end.partition(".")[2] for end in ends]
    if len(set(by_name) & set(members)) == len(names):
        return dict(zip(names, by_name, strict=True))
    if len(members) not in (len(names), len(named)):
        cause = f"its JSON names {len(names)} {medium}s, {', '.join(names):.200}, but it has {len(members)}"
        raise DataError(cause, Reason.MISSING_FILE)
    return dict(zip(names if len(members) == len(names) else named, members, strict=True))
