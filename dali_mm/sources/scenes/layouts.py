"""The known layouts, and finding scenes that have one."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from dali_mm.errors import DataError, Reason
from dali_mm.sources.scenes.flat import FLAT
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.scannet import SCANNET
from dali_mm.sources.scenes.seven_scenes import SEVEN_SCENES
from dali_mm.storage.files import list_folder

LAYOUTS = {
    "flat": FLAT,
    "scannet": SCANNET,
    "7scenes": SEVEN_SCENES,
}

MAX_FOLDER_DEPTH = 3


def recognise(folder: Path, layouts: Mapping[str, Layout]) -> Layout | None:
    """Stops at the first telling name, since a scene's folder may hold thousands."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                for layout in layouts.values():
                    if layout.telltale.fullmatch(entry.name):
                        return layout
    except (OSError, ValueError) as error:
        raise DataError(f"{folder}: cannot be listed: {error}", Reason.BAD_FILE) from None
    return None


def find_scenes(folder: Path, layouts: Mapping[str, Layout], depth: int = MAX_FOLDER_DEPTH) -> Iterator[Path]:
    """``folder`` if it is a scene, or else the scenes below it, by name."""
    if recognise(folder, layouts):
        yield folder
    elif depth:
        for entry in list_folder(folder):
            if entry.is_dir() and entry.name != "lost+found":
                yield from find_scenes(Path(entry.path), layouts, depth - 1)
