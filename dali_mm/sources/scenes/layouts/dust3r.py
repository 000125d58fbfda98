"""Data as DUSt3R and CUT3R preprocess it: an image, a depth map and an ``.npz`` camera for each frame."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dali_mm.core.notice import Notice
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.files import dataset_files, npz_frames
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.npz_frames import FORMS, form_of
from dali_mm.sources.scenes.files.unread import missing_masks, unread_modalities
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.options import FolderOptions
from dali_mm.sources.scenes.presets import (
    UNKNOWN_NPZ,
    Preset,
    beside,
    chosen_preset,
    preset_named,
    preset_of_folder,
)
from dali_mm.sources.selection.splits import named_for_split
from dali_mm.storage.tree import is_file
from dali_mm.storage.zip_paths import as_unpacked

_QUICK_LOOK_ENTRIES = 256


def _preset(folder: Folder, form: str, options: FolderOptions) -> tuple[Preset, tuple[Notice, ...]]:
    found = preset_of_folder(folder.path, form, npz_frames.frame_names(folder, FORMS[form]))
    preset, notices = chosen_preset(folder.path, preset_named(options.dataset, form), found)
    return preset or UNKNOWN_NPZ, notices


def _quick_preset(folder: Folder, options: FolderOptions) -> Preset:
    """Returns a scene's preset, judged by its first few file names if they are enough."""
    for listed in (Folder(folder.path, _QUICK_LOOK_ENTRIES), folder):
        if form := form_of(listed):
            return _preset(listed, form, options)[0]
    return UNKNOWN_NPZ


def _cameras(folder: Folder, options: FolderOptions) -> dict[str, Layout]:
    """Returns a layout for each camera of a rig, or nothing if the folder's frames are one scene."""
    if not Folder(folder.path, _QUICK_LOOK_ENTRIES).has(r".+_[0-9]\.npz"):
        return {}
    preset = _quick_preset(folder, options)
    names = npz_frames.frame_names(folder, FORMS[preset.form]) if preset.has_rig else []
    cameras = sorted({name.rpartition("_")[2] for name in names if "_" in name})
    return {f"camera_{name}": replace(LAYOUT, for_scene=partial(_for_scene, camera=name)) for name in cameras}


def _is_in_split(split: str, folder: Folder, options: FolderOptions) -> bool | None:
    selected = dataset_files.selected_frames(folder.path, split)
    preset = _quick_preset(folder, options)
    path = as_unpacked(beside(folder.path, ".").as_posix())
    if selected is not None:
        return bool(selected) and not (preset.bad_scene and path.endswith(f"/{preset.bad_scene}"))
    names = named_for_split(preset.splits, split)
    return bool(re.search(f"/(?:{preset.splits[names[0]]})$", path)) if names else None


def _for_scene(layout: Layout, folder: Folder, options: FolderOptions, camera: str = "") -> Layout:
    form_name = form_of(folder)
    if form_name is None:
        raise DataError(f"{folder.path}: no frame has both an image and a camera file", Reason.MISSING_FILE)
    form, (preset, notices) = FORMS[form_name], _preset(folder, form_name, options)
    is_posed = npz_frames.has_poses(folder, form)
    notices += unread_modalities(folder.path, npz_frames.unread_names(folder, form, preset))
    if npz_frames.has_depth(folder, form):
        if preset is not UNKNOWN_NPZ:
            absent = [name for name in preset.masks if not folder.get(name)]
            notices += missing_masks(folder.path, preset.name, absent)
        elif options.depth_scale is None:
            notices += (_guessed_unit(folder),)
    scale = 1.0
    if preset.scale_file and options.depth_scale is None:
        if is_file(beside(folder.path, f"../{preset.scale_file}")):
            scale = 1000 * dataset_files.units_per_millimetre(folder.path, preset.scale_file)
        else:
            message = f"No {preset.scale_file} lies beside {folder.path}, so its own units pass as metres."
            notices += (Notice("missing scales", message),)
    is_wanted = _wanted_frames(folder, preset, options, camera)
    return replace(
        layout,
        dataset=layout.dataset if preset is UNKNOWN_NPZ else preset.name,
        list_frames=lambda folder: npz_frames.list_frames(folder, form, preset, is_posed, is_wanted, camera),
        convention=Convention(
            pose_scale=scale, pixel_centre=preset.pixel_centre, depth_scale=preset.integer_scale * scale
        ),
        float_scale=preset.float_scale * scale,
        coding=preset.coding,
        mask_rules=tuple(preset.masks.values()),
        facts=preset.facts._replace(has_poses=is_posed, is_ordered=preset.facts.is_ordered and is_posed),
        notices=notices,
    )


def _wanted_frames(
    folder: Folder, preset: Preset, options: FolderOptions, camera: str
) -> Callable[[int], bool]:
    """Returns a test of whether the dataset's own lists keep the frame with a given number."""
    selected = dataset_files.selected_frames(folder.path, options.split) if options.split else None
    invalid = (
        dataset_files.invalid_frames(folder.path, preset.invalid_file, camera)
        if preset.invalid_file
        else set()
    )
    return lambda number: number not in invalid and (not selected or number in selected)


def _guessed_unit(folder: Folder) -> Notice:
    return Notice(
        "unknown dataset",
        f"The files in {folder.path} do not say which dataset they are, so the unit of their depth is a "
        "guess: millimetres for integers, and metres for floats. Set `dataset` to the name of a known "
        "dataset to apply its units, masks and depth cuts, or set `depth_scale`.",
    )


LAYOUT: Layout = Layout(
    dataset="dust3r",
    fits=form_of,
    list_frames=lambda folder: _for_scene(LAYOUT, folder, FolderOptions.model_construct()).list_frames(
        folder
    ),
    is_in_split=_is_in_split,
    parts=_cameras,
    for_scene=_for_scene,
)
