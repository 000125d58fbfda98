"""The registry of known layouts, and the search for scene folders that have one of them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from dali_mm.sources.scenes.files.folder import IMAGE_SUFFIXES, Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.layouts import (
    arkitscenes,
    blendedmvs,
    co3d,
    colmap,
    dl3dv,
    dust3r,
    flat,
    hypersim,
    nerf,
    realestate10k,
    redwood,
    replica,
    scannet,
    scannetpp,
    seven_scenes,
    tartanair,
    tartanair_v2,
    tum,
    vkitti2,
    wai,
)
from dali_mm.storage.files import list_folder

LAYOUTS = {
    "flat": flat.LAYOUT,
    "7scenes": seven_scenes.LAYOUT,
    "dust3r": dust3r.LAYOUT,
    "wai": wai.LAYOUT,
    "dl3dv": dl3dv.LAYOUT,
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
    "scannetpp": scannetpp.LAYOUT,
    "arkitscenes": arkitscenes.LAYOUT,
    "hypersim": hypersim.LAYOUT,
    "vkitti2": vkitti2.LAYOUT,
    "realestate10k": realestate10k.LAYOUT,
}
"""The known layouts by name. The first one that fits a folder is used, so formats that are derived from a
reconstruction come before the reconstruction itself (COLMAP)."""

MAX_FOLDER_DEPTH = 4
"""The number of folder levels below a source's path that are searched for scenes."""
_QUICK_LOOK_ENTRIES = 256
"""The number of entries that a quick look at a folder reads. A few names are usually enough to recognise a
folder with thousands of files."""


def recognise(path: Path, layouts: Mapping[str, Layout]) -> str | None:
    """Returns the name of the first layout that fits a folder, or None.

    The first few names in the folder are tried first. The whole folder is listed only if no layout fits them.
    """
    for max_names in (_QUICK_LOOK_ENTRIES, None):
        folder = Folder(path, max_names)
        layout_name = next((name for name, layout in layouts.items() if layout.fits(folder)), None)
        if layout_name or not folder.is_truncated:
            return layout_name
    return None


def layout_of_file(name: str) -> Layout | None:
    """Returns the layout for a file that lists one scene's frames, or None for any other file."""
    return nerf.of_file(name) or wai.of_file(name)


def recognised_scenes(
    folder: Path, layouts: Mapping[str, Layout], depth: int = MAX_FOLDER_DEPTH
) -> Iterator[tuple[Path, str]]:
    """Yields ``folder`` if it is a scene, or else the scenes up to ``depth`` levels below, in name order.

    Each comes with the name of its layout.
    """
    if layout_name := recognise(folder, layouts):
        yield folder, layout_name
    elif depth:
        for entry in list_folder(folder):
            if entry.is_dir() and entry.name not in ("lost+found", "__MACOSX"):
                yield from recognised_scenes(Path(entry.path), layouts, depth - 1)


def find_stray_folders(folder: Path, scenes: Sequence[Path]) -> Iterator[Path]:
    """Yields the folders beside the scenes that also hold images, and so may be scenes that lack a file."""
    ancestors = {parent for scene in scenes for parent in scene.parents if parent.is_relative_to(folder)}
    used = ancestors | set(scenes)
    for parent in sorted(ancestors):
        for path in (Path(entry.path) for entry in list_folder(parent) if entry.is_dir()):
            names = (name for _, _, files in islice(os.walk(path), _QUICK_LOOK_ENTRIES) for name in files)
            visible = (name for name in names if not name.startswith("."))
            if path not in used and any(name.lower().endswith(IMAGE_SUFFIXES) for name in visible):
                yield path
