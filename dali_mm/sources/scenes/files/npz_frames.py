"""Lists the frames of a scene as DUSt3R and CUT3R preprocess it, with its cameras in ``.npz`` files."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.lens import Lens
from dali_mm.sources.scenes.files.file_reader import FileReader
from dali_mm.sources.scenes.files.folder import DEPTH, IMAGE, Folder, natural_sort_key
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_pose, checked_size
from dali_mm.sources.scenes.files.numbers import arrays_in
from dali_mm.sources.scenes.listing import (
    Entry,
    Listing,
    RasterFile,
    build_listing,
    camera_of,
    files_of,
    frame_numbers,
    pose_and_camera,
)
from dali_mm.sources.scenes.presets import UNKNOWN_NPZ, Preset

_INTRINSICS = ("intrinsics", "intrinsic", "camera_intrinsics")
_POSES = ("pose", "camera_pose", "cam2world")
_METADATA = ("new_scene_metadata.npz", "scene_metadata.npz")
_OBJECT_MASKS = "masks"
_LENS_TERMS = ("k1", "k2", "p1", "p2", "k3")
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_CAMERAS_TRIED = 8


@dataclass(frozen=True, slots=True)
class Form:
    """One arrangement of a scene's files.

    Each field is a pair: the possible subfolders, separated by spaces, and a regular expression for what
    follows the frame's name in a file name. Without ``cameras``, one metadata file holds all of them.
    """

    colours: tuple[str, str]
    depths: tuple[str, str]
    cameras: tuple[str, str] | None = None


FORMS = {
    "suffixed": Form(("", f"_rgb{IMAGE}"), ("", f"_depth{DEPTH}"), ("", r"_cam\.npz")),
    "flat": Form(("", r"\.jpe?g"), ("", r"\.(?:exr|npy)"), ("", r"\.npz")),
    "unreal4k": Form(("", f"_rgb{IMAGE}"), ("", f"_depth{DEPTH}"), ("", r"\.npz")),
    "folders": Form(("color rgb images", IMAGE), ("depth", DEPTH), ("cam", r"\.npz")),
    "co3d": Form(("images", IMAGE), ("depths", r"\.jpg\.geometric\.png"), ("images", r"\.npz")),
    "wildrgbd": Form(("rgb", IMAGE), ("depth", DEPTH), ("metadata", r"\.npz")),
    "scannetpp": Form(("images", IMAGE), ("depth", DEPTH)),
    "arkitscenes": Form(("vga_wide", IMAGE), ("highres_depth lowres_depth", DEPTH)),
}
"""The arrangements by name. The first one that fits a folder is used."""


def form_of(folder: Folder) -> str | None:
    """Returns the name of the first arrangement that fits a folder, or None.

    A camera file in the top folder counts only if an image has the same name, because a dataset's root may
    hold an unrelated ``.npz`` index and a picture.
    """
    for name, form in FORMS.items():
        if form.cameras is None:
            if folder.has(form.colours[0]) and folder.get(*_METADATA):
                return name
            continue
        cameras = _files(folder, *form.cameras)
        if cameras and (form.cameras[0] or cameras.keys() & _files(folder, *form.colours).keys()):
            return name
    return None


def frame_names(folder: Folder, form: Form) -> list[str]:
    """Returns the name of each frame that has a colour image."""
    return list(_files(folder, *form.colours))


def has_depth(folder: Folder, form: Form) -> bool:
    """Returns whether any frame has a depth map."""
    return bool(_files(folder, *form.depths))


def has_poses(folder: Folder, form: Form) -> bool:
    """Returns False if the scene's first camera files hold intrinsics and nothing else."""
    array_names: set[str] = set()
    for path in islice(_files(folder, *form.cameras).values() if form.cameras else (), _CAMERAS_TRIED):
        with suppress(DataError), arrays_in(folder.path / path) as arrays:
            array_names.update(arrays)
        if not array_names <= set(_INTRINSICS):
            return True
    return not array_names


def unread_names(folder: Folder, form: Form, preset: Preset) -> set[str]:
    """Returns the kinds of entry in a scene that are not read, such as ``flow`` or ``*_flow.npy``."""
    kinds = [kind for kind in (form.colours, form.depths, form.cameras) if kind]
    read = {folder.get(*subfolders.split()) for subfolders, _ in kinds if subfolders}
    read.update(path for kind in kinds if not kind[0] for path in _files(folder, *kind).values())
    read.update(folder.get(name) for name in (*preset.masks, *_METADATA, _OBJECT_MASKS))
    names = (name for name in folder.names() if name not in read and name.lower() not in _SYSTEM_FILES)
    return {re.sub(r"^.*\d(?=[_.][^\d]*$)", "*", name) for name in names}


def list_frames(
    folder: Folder,
    form: Form,
    preset: Preset,
    is_posed: bool,
    is_wanted: Callable[[int], bool],
    camera: str = "",
) -> Listing:
    """Lists the frames whose numbers ``is_wanted`` accepts. Unless ``is_posed``, each pose is the identity.

    With ``camera``, only the frames that are named ``<frame>_<camera>`` are listed.
    """
    kinds = {"colour": _files(folder, *form.colours)}
    if depths := _files(folder, *form.depths):
        kinds["depth"] = depths
    masks = {name: _files(folder, name, IMAGE) for name in preset.masks}
    object_masks = _files(folder, _OBJECT_MASKS, IMAGE)
    if form.cameras:
        kinds["camera"] = _files(folder, *form.cameras)
        names = {name for files in kinds.values() for name in files}
        posed_entry = _entries_of_files(folder, kinds["camera"], is_posed)
    else:
        names, posed_entry = _entries_of_metadata(folder)
    if depths and preset is not UNKNOWN_NPZ:
        kinds |= {name: files for name, files in masks.items() if files}

    def entry(name: str) -> Entry:
        if not any(name in files for files in kinds.values()):
            raise DataError(f"{folder.path}: frame {name} has no files", Reason.MISSING_FILE)
        colour, *_ = files_of(folder, name, **kinds)
        return _corrected(posed_entry(name), preset)._replace(
            colour=colour,
            depth=depths.get(name),
            masks=tuple(files.get(name, "") for files in masks.values()),
            rasters=(RasterFile("object", object_masks[name], "mask"),) if name in object_masks else (),
        )

    ending = f"_{camera}" if camera else ""
    ordered = sorted(sorted(name for name in names if name.endswith(ending)), key=natural_sort_key)
    numbers = frame_numbers([name.removesuffix(ending) for name in ordered])
    return build_listing((pair for pair in zip(numbers, ordered, strict=True) if is_wanted(pair[0])), entry)


def _files(folder: Folder, subfolders: str, ending: str) -> dict[str, str]:
    """Returns the files with that ending in the first of ``subfolders`` that exists, by frame name."""
    return folder.frames(f"#{ending}", *subfolders.split(), any_name=True)


def _corrected(entry: Entry, preset: Preset) -> Entry:
    """Returns the entry without the faults that the dataset's preprocessing leaves in its cameras."""
    if preset.swaps_world_axes and np.linalg.det(entry.pose.reshape(4, 4)) < 0:
        entry = entry._replace(pose=entry.pose.reshape(4, 4)[[1, 0, 2, 3]])
    camera = entry.camera
    # In shifted intrinsics, the place of cy holds a distortion coefficient, which is far too small for a cy.
    if preset.has_shifted_intrinsics and camera and abs(camera.cy) < camera.cx / 10:
        entry = entry._replace(camera=replace(camera, fy=camera.fx, cx=camera.fy, cy=camera.cx))
    return entry


def _entries_of_files(folder: Folder, files: Mapping[str, str], is_posed: bool) -> Callable[[str], Entry]:
    """Returns a function that reads a frame's camera file, as an entry without paths."""
    read = FileReader(
        folder.path, files.values(), lambda file: _read_camera(file, is_posed), 21 + len(_LENS_TERMS)
    )

    def entry(name: str) -> Entry:
        numbers = read(files[name])
        # The value 65535 stands for the maximum depth. This factor multiplies the default scale of 1000.
        scale = 65.535 / numbers[20] if numbers[20] else 1
        camera = camera_of(numbers)
        lens, distortion = _lens(camera, tuple(numbers[21:].tolist())) if numbers[21:].any() else (None, 0.0)
        cached = read.cached(files[name])
        return Entry("", None, numbers[:16], camera, scale, distortion=distortion, lens=lens, cached=cached)

    return entry


@lru_cache
def _lens(camera: Camera, terms: tuple[float, ...]) -> tuple[Lens | None, float]:
    """Returns the lens, and its largest shift in an image whose centre is the principal point."""
    lens = Lens.from_terms(dict(zip(_LENS_TERMS, terms, strict=True)), "distortion")
    size = Size(round(2 * abs(camera.cx)) + 1, round(2 * abs(camera.cy)) + 1)
    return lens, lens.largest_shift(replace(camera, size=size)) if lens else 0.0


def _read_camera(file: str, is_posed: bool) -> Floats:
    """Returns the 20 numbers of ``pose_and_camera``, the file's ``maximum_depth`` or 0, and its distortion.

    ``maximum_depth`` is the depth that the largest value of a 16-bit PNG stands for.
    """
    with arrays_in(file) as arrays:
        if "R_cam2world" in arrays:
            pose = np.column_stack([arrays["R_cam2world"], arrays["t_cam2world"]])
        else:
            pose = _first_array(arrays, _POSES, file) if is_posed else np.eye(4)
        maximum_depth = np.asarray(arrays["maximum_depth"], float).item() if "maximum_depth" in arrays else 0
        if "maximum_depth" in arrays and not 0 < maximum_depth < 1e30:
            raise DataError(
                f"{file}: maximum_depth must be positive and finite, not {maximum_depth}", Reason.NO_DEPTH
            )
        terms = np.asarray(arrays.get("distortion", ()), float).ravel()
        if len(terms) > len(_LENS_TERMS) or not np.isfinite(terms).all():
            raise DataError(f"{file}: distortion must be finite numbers k1, k2, p1, p2, k3", Reason.BAD_FILE)
        numbers = pose_and_camera(pose, _first_array(arrays, _INTRINSICS, file), file)
        return np.array([*numbers, maximum_depth, *terms, *[0] * (len(_LENS_TERMS) - len(terms))])


def _first_array(arrays: Any, keys: Sequence[str], file: str) -> Any:
    for key in keys:
        if key in arrays:
            return arrays[key]
    raise DataError(
        f"{file}: needs one of the arrays {', '.join(keys)}, but has only {', '.join(arrays):.100}",
        Reason.BAD_FILE,
    )


def _entries_of_metadata(folder: Folder) -> tuple[set[str], Callable[[str], Entry]]:
    """Returns the frame names in a scene's metadata file, and a function that gives an entry without paths.

    The other arrays in that file are pickles, and are never loaded.
    """
    file = folder.file(folder.get(*_METADATA) or "")
    with arrays_in(file) as arrays:
        names = [re.sub(f"(?i){IMAGE}$", "", os.fsdecode(name)) for name in arrays["images"].tolist()]
        rows = zip(arrays["trajectories"], arrays["intrinsics"], strict=True)
        cameras = dict(zip(names, rows, strict=True))

    def entry(name: str) -> Entry:
        (pose, intrinsics), where = cameras[name], f"{file}, {name}"
        if np.shape(intrinsics) == (6,):  # ARKitScenes stores width, height, fx, fy, cx and cy.
            camera = checked_camera(intrinsics[2:], checked_size(intrinsics[0], intrinsics[1], where), where)
            return Entry("", None, checked_pose(pose, where), camera)
        numbers = pose_and_camera(pose, intrinsics, where)
        return Entry("", None, numbers[:16], camera_of(numbers))

    return set(cameras), entry
