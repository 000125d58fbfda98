"""WAI, MapAnything's common format: ``scene_meta.json``, with nerfstudio's keys and OpenCV's axes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dali_mm.errors import DataError, Reason
from dali_mm.sources.scenes.folder import Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.transforms import list_transforms

_FILE = r"scene_meta(?:_distorted)?\.json"


def _keys(path: Path, document: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Returns the keys that may hold a frame's colour path, and those that may hold its depth path."""
    if str(convention := document.get("camera_convention", "opencv")).lower() != "opencv":
        raise DataError(
            f"{path}: camera_convention must be 'opencv', not {convention!r:.40}", Reason.UNSUPPORTED
        )

    def keys(*modalities: str) -> list[str]:
        declared = document.get("frame_modalities")
        entries = [declared.get(name) if isinstance(declared, dict) else None for name in modalities]
        return [str(entry.get("frame_key")) for entry in entries if isinstance(entry, dict)] + list(
            modalities
        )

    colour_keys = [*keys("image", "image_distorted"), "file_path"]
    return colour_keys, keys("depth", "depth_distorted", "rendered_depth")


def _list_frames(file: str | None, folder: Folder) -> Listing:
    file = file or folder.get("scene_meta.json") or "scene_meta_distorted.json"
    return list_transforms(folder, file, partial(_keys, folder.path / file))


def of_file(name: str) -> Layout | None:
    """Returns the layout that reads the file ``name`` if it is WAI's scene metadata, or else None."""
    match = re.fullmatch(_FILE, name, re.IGNORECASE)
    return replace(LAYOUT, list_frames=partial(_list_frames, name)) if match else None


LAYOUT = Layout(dataset="wai", fits=lambda folder: folder.has(_FILE), list_frames=partial(_list_frames, None))
