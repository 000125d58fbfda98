"""Keeps the listings of long scenes on disk, since a large dataset has more scenes than stay open."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.errors import Reason
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.listing import Listing
from dali_mm.storage.cache import cached_array, file_stamp, find_array, forget

_VERSION = 1
_CACHED_FROM_FRAMES = 200
_SETTLING_NANOSECONDS = 50_000_000
"""A folder that changed more recently could change again and keep its stamp."""


def with_cache(list_frames: Callable[[Folder], Listing]) -> Callable[[Folder], Listing]:
    """Caches a function whose result depends only on the folders that it lists, and on ``list_numbered``."""
    stamp = _VERSION, list_frames.__module__

    def cached(folder: Folder) -> Listing:
        stored = find_array(_owner(folder.path), stamp, np.uint8)
        if stored is not None and (listing := _decoded(folder.path, stored)):
            return listing
        started, listing = time.time_ns(), list_frames(folder)
        if len(listing.numbers) >= _CACHED_FROM_FRAMES:
            probed = map(os.fsdecode, listing.cached_paths[[0, len(listing.numbers) // 2, -1]])
            stamps = {path: file_stamp(folder.path / path) for path in (*folder.consulted(), *probed)}
            if all(_has_settled(one[-1], started) for one in stamps.values() if one):
                forget_listing(folder.path)
                cached_array(_owner(folder.path), stamp, np.uint8, lambda: _encoded(listing, stamps))
        return listing

    return cached


def forget_listing(scene: Path) -> None:
    """Removes a scene's listing from the cache."""
    forget(_owner(scene))


def _owner(scene: Path) -> str:
    return f"frames of {scene}"


def _has_settled(changed: int, now: int) -> bool:
    has_whole_seconds = changed % 10**9 == 0
    return now - changed > (2 * 10**9 if has_whole_seconds else _SETTLING_NANOSECONDS)


def _encoded(listing: Listing, stamps: dict[str, tuple[int, ...]]) -> list[NDArray[np.uint8]]:
    values = {field.name: getattr(listing, field.name) for field in fields(listing)}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    left_out = [(number, reason.value, message) for number, (reason, message) in listing.left_out.items()]
    forms = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    header = json.dumps([stamps, left_out, forms]).encode()
    pieces = len(header).to_bytes(8, "little"), header, *(array.tobytes() for array in arrays.values())
    return [np.frombuffer(piece, np.uint8) for piece in pieces]


def _decoded(scene: Path, stored: NDArray[np.uint8]) -> Listing | None:
    """Returns None if the files have changed."""
    offset = 8 + int.from_bytes(stored[:8].tobytes(), "little")
    stamps, left_out, forms = json.loads(stored[8:offset].tobytes())
    if any(list(file_stamp(os.path.join(scene, path))) != stamp for path, stamp in stamps.items()):
        return None
    arrays: dict[str, Any] = {}
    for name, (dtype, shape) in forms.items():
        arrays[name] = np.ndarray(shape, dtype, stored, offset).copy()
        offset += arrays[name].nbytes
    causes = {number: (Reason(reason), message) for number, reason, message in left_out}
    lenses = (None,) * len(arrays["numbers"])
    return Listing(**arrays, distortion=0.0, left_out=causes, rasters={}, lenses=lenses)
