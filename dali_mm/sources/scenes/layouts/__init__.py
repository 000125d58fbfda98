"""The known layouts, and finding scenes that have one."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from dali_mm.sources.scenes.folder import IMAGE_SUFFIXES, Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.layouts import (
    blendedmvs,
    co3d,
    colmap,
    dust3r,
    flat,
    nerf,
    redwood,
    replica,
    scannet,
    seven_scenes,
    tartanair,
    tartanair_v2,
    tum,
    wai,
)
from dali_mm.storage.files import list_folder

# The first that fits is taken: what was made from a reconstruction comes before the reconstruction.
LAYOUTS = {
    "flat": flat.LAYOUT,
    "7scenes": seven_scenes.LAYOUT,
    "dust3r": dust3r.LAYOUT,
    "wai": wai.LAYOUT,
    "nerf": nerf.LAYOUT,
    "tum": tum.LAYOUT,
    "replica": replica.LAYOUT,
    "tartanair": tartanair.LAYOUT,
    "tartanair_v2": tartanair_v2.LAYOUT,
    "blendedmvs": blendedmvs.LAYOUT,
    "scannet": scannet.LAYOUT,
    "redwood": redwood.LAYOUT,
    "co3d": co3d.LAYOUT,
    "colmap": colmap.LAYOUT,
}

MAX_FOLDER_DEPTH = 4
_GLANCE = 256
"""A folder of thousands of files is mostly told by any few of them."""


def recognise(path: Path, layouts: Mapping[str, Layout]) -> str | None:
    for most in (_GLANCE, None):
        folder = Folder(path, most)
        found = next((name for name, layout in layouts.items() if layout.fits(folder)), None)
        if found or not folder.is_cut:
            return found
    return None


def layout_of_file(name: str) -> Layout | None:
    """For a file that lists one scene's frames."""
    return nerf.of_file(name) or wai.of_file(name)


def find_scenes(folder: Path, layouts: Mapping[str, Layout], depth: int = MAX_FOLDER_DEPTH) -> Iterator[Path]:
    """``folder`` if it is a scene, or else the scenes below it, by name."""
    if recognise(folder, layouts):
        yield folder
    elif depth:
        for entry in list_folder(folder):
            if entry.is_dir() and entry.name not in ("lost+found", "__MACOSX"):
                yield from find_scenes(Path(entry.path), layouts, depth - 1)


def strays(folder: Path, scenes: Sequence[Path]) -> Iterator[Path]:
    """Folders beside the scenes that hold images too, and so may be scenes that lack a file."""
    above = {parent for scene in scenes for parent in scene.parents if parent.is_relative_to(folder)}
    taken = above | set(scenes)
    for parent in sorted(above):
        for path in (Path(entry.path) for entry in list_folder(parent) if entry.is_dir()):
            names = (name for _, _, files in islice(os.walk(path), _GLANCE) for name in files)
            if path not in taken and any(n.lower().endswith(IMAGE_SUFFIXES) and n[0] != "." for n in names):
                yield path
