"""Names the pictures and videos of a row without opening them, so that rows which share one can be found."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import deflate
import numpy as np
from PIL import Image

from dali_mm.core.media import Blob
from dali_mm.errors import DataError
from dali_mm.sources.rows.media import FILE_SIGNATURE, decoded_blob, is_bare_base64
from dali_mm.sources.rows.members import medium_of
from dali_mm.storage.locations import Location, locate

_FILE_KEY = re.compile(r"(?:image|img|video)s?(?:_?(?:\d+|paths?|files?|urls?|name))?")
_PATH_IN_TEXT = re.compile(r"""<img>([^<>\n]+)</img>|["']path["']:\s*["']([^"']+)""")
"""Qwen-VL's tags, the elements of markup, and turns that are stored as text."""


def media_of(value: Any, columns: Mapping[str, str], is_file: bool = False) -> Iterator[str | bytes]:
    """Yields the path or the contents of everything in a row that looks like a picture or a video."""
    if isinstance(value, str):
        if value.startswith("data:") or is_bare_base64(value):
            with suppress(DataError):
                yield decoded_blob(value, "").data or b""
        elif (is_file and value and value[0] != "<") or ("." in value and medium_of(value[-6:])):
            yield value
        elif "</img>" in value or "path" in value:
            yield from ("".join(match).strip() for match in _PATH_IN_TEXT.findall(value))
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            if key != "path" or not value.get("bytes"):  # Beside the bytes, many rows have the same path.
                names_file = bool(_FILE_KEY.fullmatch(str(columns.get(key, key))))
                yield from media_of(inner, columns, names_file or (is_file and key in ("path", "url")))
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        if len(value) and not isinstance(value[0], int | float):
            for inner in value:
                yield from media_of(inner, columns, is_file)
    elif isinstance(value, os.PathLike):
        yield os.fspath(value)
    elif isinstance(value, Blob):
        yield value.data or value.name
    elif isinstance(value, Image.Image):
        with suppress(OSError, ValueError):
            yield b"P6 " + value.tobytes()
    elif isinstance(value, bytes) and value:
        yield value


def is_medium(found: str | bytes) -> bool:
    """Returns whether what ``media_of`` found is surely a picture or a video, and not other bytes."""
    return bool(medium_of(found) if isinstance(found, str) else FILE_SIGNATURE.match(found))


def media_key(medium: str | bytes, roots: Sequence[Location]) -> str:
    """Returns a name that is equal for all spellings of a path, or for equal contents."""
    if isinstance(medium, bytes):
        return contents_key(len(medium), deflate.crc32(medium))
    if len(roots) > 1:
        with suppress(DataError):
            return os.path.normpath(locate(medium, roots))
    return os.path.normpath(os.path.join(roots[0], medium.removeprefix("file://").replace("\\", "/")))


def contents_key(length: int, crc: int | None) -> str:
    """Returns the name of a file that is known by its contents."""
    return f"{length} bytes {crc}"
