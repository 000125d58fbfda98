"""Opens a picture or video of a conversation with the size limits and frame rate that the row gives it."""

from dataclasses import replace
from typing import Any

from dali_mm.core.media import Clip, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.overrides import Overrides
from dali_mm.errors import DataError
from dali_mm.recipe.sections import MAX_SIDE
from dali_mm.sources.rows.keys import RowKeys, is_empty, unread_keys
from dali_mm.sources.rows.media import MEDIA_KEYS, RowMedia

FILE_KEYS = (*MEDIA_KEYS, "value", "base64", "source", "data")
"""The keys under which a typed part, or an object inside it, may hold its file."""
_DESCRIPTIVE_KEYS = ("type", "media_type", "mime_type", "cache_control", "raw_fps")
_MAX_AREA, _MAX_FRAMES, _MAX_RATE = MAX_SIDE**2, 1_000_000, 1000
_PICTURE_SETTINGS = {
    "min_pixels": _MAX_AREA,
    "max_pixels": 2**53,
    "resized_height": MAX_SIDE,
    "resized_width": MAX_SIDE,
}
"""The keys of qwen-vl-utils that apply to a picture, with the largest value of each."""
_VIDEO_SETTINGS = _PICTURE_SETTINGS | {
    "total_pixels": 2**53,
    "fps": _MAX_RATE,
    "nframes": _MAX_FRAMES,
    "num_frames": _MAX_FRAMES,
    "min_frames": _MAX_FRAMES,
    "max_frames": _MAX_FRAMES,
}


class MediaEntries:
    """Opens the pictures and videos of one row, and adds what it does not read to ``notices``."""

    def __init__(self, media: RowMedia, keys: RowKeys, notices: list[Notice]) -> None:
        self._media, self._keys, self._notices = media, keys, notices
        self._row_settings: dict[str, Any] = {}

    def use_row_settings(self, settings: dict[str, Any]) -> None:
        """Applies ms-swift's ``chat_template_kwargs`` to each picture and video without its own values."""
        settings = self._keys.apply(settings)
        self._row_settings = _take_numbers(settings, _VIDEO_SETTINGS)
        self._notices += unread_keys(settings, "a row's 'chat_template_kwargs'")

    def image(self, entry: Any) -> ImageRef:
        """Opens a picture, which is a file or an object that holds one."""
        if not (isinstance(entry, dict) or self._row_settings):
            return self._media.image(entry)
        file, fields = self._unwrapped(entry)
        settings = {key: value for key, value in self._row_settings.items() if key in _PICTURE_SETTINGS}
        overrides = _overrides(settings | _take_numbers(fields, _PICTURE_SETTINGS))
        self._report(fields)
        image = self._media.image(file)
        return replace(image, overrides=overrides) if overrides else image

    def video(self, entry: Any) -> Clip:
        """Opens a video, which is a file, a folder, a list of frames, or an object that holds one."""
        file, fields = self._unwrapped(entry)
        settings = _take_numbers(fields, _VIDEO_SETTINGS)
        media = self._media
        has_rate = "fps" in settings or "sample_fps" in fields or "raw_fps" in fields
        if has_rate and media.is_frames(file):
            # For frames that were extracted beforehand, the rate says how far apart they are.
            rates = _take_numbers(fields, {"sample_fps": _MAX_RATE, "raw_fps": _MAX_RATE})
            rate = rates.get("sample_fps") or settings.get("fps") or rates["raw_fps"]
            media, settings["fps"] = replace(media, frame_rate=rate), rate
        trim = {key: fields.pop(key, None) for key in ("video_start", "video_end")}
        self._report(fields)
        clip = media.video({"video": file, **trim})
        return replace(clip, overrides=_overrides(self._row_settings | settings))

    def _unwrapped(self, entry: Any) -> tuple[Any, dict[str, Any]]:
        """Returns the file in an entry, and the other keys of all the objects around it."""
        fields: dict[str, Any] = {}
        while isinstance(entry, dict):
            level = self._keys.apply(entry, FILE_KEYS)
            key = next((key for key in FILE_KEYS if key in level and not is_empty(level[key])), None)
            entry = level.pop(key) if key else None
            if key == "bytes":
                level.pop("path", None)  # The ``datasets`` library keeps the original name beside the bytes.
            fields |= level
        return entry, fields

    def _report(self, fields: dict[str, Any]) -> None:
        if fields.get("detail") in ("auto", "high"):  # These ask OpenAI's server not to shrink the picture.
            del fields["detail"]
        self._notices += unread_keys(fields, "a picture or video", _DESCRIPTIVE_KEYS)


def _take_numbers(fields: dict[str, Any], maximums: dict[str, int]) -> dict[str, Any]:
    numbers = {key: fields.pop(key) for key in maximums if key in fields}
    for key, number in numbers.items():
        lowest = 0.001 if key.endswith("fps") else 1
        if isinstance(number, bool) or not (
            isinstance(number, int | float) and lowest <= number <= maximums[key]
        ):
            raise DataError(f"{key!r} must be a number from {lowest} to {maximums[key]}, not {number!r:.40}")
    return numbers


def _overrides(settings: dict[str, Any]) -> Overrides | None:
    if not settings:
        return None
    counts = {key: int(number) for key, number in settings.items() if key != "fps"}
    if ("resized_height" in counts) != ("resized_width" in counts):
        raise DataError("'resized_height' and 'resized_width' must be given together")
    for low, high in (("min_pixels", "max_pixels"), ("min_frames", "max_frames")):
        if low in counts and high in counts and counts[low] > counts[high]:
            raise DataError(f"{low!r} ({counts[low]}) is above {high!r} ({counts[high]})")
    frame_count = counts.get("nframes") or counts.get("num_frames")
    return Overrides(
        min_pixels=counts.get("min_pixels"),
        max_pixels=counts.get("max_pixels"),
        height=counts.get("resized_height"),
        width=counts.get("resized_width"),
        total_pixels=counts.get("total_pixels"),
        fps=settings.get("fps"),
        min_frames=frame_count or counts.get("min_frames"),
        max_frames=frame_count or counts.get("max_frames"),
    )
