"""The registry of known layouts, and the search for scene folders that have one of them."""

from collections.abc import Iterator, Mapping, Sequence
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
from dali_mm.storage.tree import Walk, is_zip, names_below, subfolders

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


def recognised_scenes(top: Path, layouts: Mapping[str, Layout]) -> dict[Path, str]:
    """Returns ``top`` if it is a scene, or else the scenes at any depth below, each with its layout's name.

    Zips are searched only if no scene lies outside them, since people keep a zip beside what they unpacked.
    """
    scenes = {}
    for enters_zips in (False, True):
        for folder in (walk := Walk(top, enters_zips=enters_zips)):
            if layout_name := recognise(folder, layouts):
                scenes[folder] = layout_name
                walk.prune()
        if scenes or not walk.passed_zips:
            break
    return scenes


def find_stray_folders(folder: Path, scenes: Sequence[Path]) -> Iterator[Path]:
    """Yields the folders beside the scenes that also hold images, and so may be scenes that lack a file.

    A zip is yielded without being opened, unless a folder of its name shows that it has been unpacked.
    """
    ancestors = {parent for scene in scenes for parent in scene.parents if parent.is_relative_to(folder)}
    used = ancestors | set(scenes)
    for parent in sorted(ancestors):
        for path in (path for path in subfolders(parent) if path not in used):
            if is_zip(path):
                yield from [] if path.with_suffix("") in used else [path]
            elif any(
                name.lower().endswith((*IMAGE_SUFFIXES, ".zip"))
                for name in names_below(path, _QUICK_LOOK_ENTRIES)
            ):
                yield path
