"""As DUSt3R and CUT3R preprocess data: an image, a depth map and an ``.npz`` camera for each frame."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dali_mm.core.media import DepthCoding
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Floats
from dali_mm.sources.number_files import (
    arrays_in,
)
from dali_mm.sources.scenes.folder import DEPTH, DEPTH_SUFFIXES, IMAGE, IMAGE_SUFFIXES, Folder, by_numbers
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import (
    Entry,
    Listing,
    camera_of,
    file_reader,
    files_of,
    gather,
    numbered_names,
    pose_and_camera,
)

_INTRINSICS = ("intrinsics", "intrinsic", "camera_intrinsics")
_POSES = ("pose", "camera_pose", "cam2world")
_METADATA = ("new_scene_metadata.npz", "scene_metadata.npz")
_MASKS = ("sky_mask", "outlier_mask")
_SKY = 1000


@dataclass(frozen=True, slots=True)
class _Form:
    """For each kind of file, its folders and what follows the frame's name."""

    cameras: tuple[str, str]
    colours: tuple[str, str]
    depths: tuple[str, str]


_FORMS = (
    _Form(("", r"_cam\.npz"), ("", f"_rgb{IMAGE}"), ("", f"_depth{DEPTH}")),
    _Form(("", r"\.npz"), ("", r"\.jpe?g"), ("", r"\.(?:exr|npy)")),
    _Form(("cam", r"\.npz"), ("color rgb images", IMAGE), ("depth", DEPTH)),
    _Form(("images", r"\.npz"), ("images", IMAGE), ("depths", r"\.jpg\.geometric\.png")),
)


def _files(folder: Folder, places: str, ending: str) -> dict[str, str]:
    inside = folder.get(*places.split()) if places else ""
    return {} if inside is None else folder.matching(f"(.+){ending}", inside)


def _form_of(folder: Folder) -> _Form | None:
    """A dataset's root may hold an index as ``.npz`` and a picture, but not the two under one name."""
    for form in _FORMS:
        cameras = _files(folder, *form.cameras)
        if cameras and (form.cameras[0] or cameras.keys() & _files(folder, *form.colours).keys()):
            return form
    return None


def _first(arrays: Any, keys: Sequence[str], file: str) -> Any:
    for key in keys:
        if key in arrays:
            return arrays[key]
    raise DataError(f"{file}: has none of {', '.join(keys)}, but {', '.join(arrays):.100}", Reason.BAD_FILE)


def _read_camera(file: str) -> Floats:
    """The pose and K, then the depth that a PNG's greatest value stands for, or 0."""
    with arrays_in(file) as arrays:
        if "R_cam2world" in arrays:
            pose = np.column_stack([arrays["R_cam2world"], arrays["t_cam2world"]])
        else:
            pose = _first(arrays, _POSES, file)
        deepest = np.asarray(arrays["maximum_depth"], float).item() if "maximum_depth" in arrays else 0
        if "maximum_depth" in arrays and not 0 < deepest < 1e30:
            raise DataError(f"{file}: its maximum_depth is {deepest}", Reason.NO_DEPTH)
        return np.append(pose_and_camera(pose, _first(arrays, _INTRINSICS, file), file), deepest)


def _list_frames(folder: Folder) -> Listing:
    form = _form_of(folder)
    if form is None:
        return _list_by_metadata(folder)
    kinds = {"colour": _files(folder, *form.colours), "camera": _files(folder, *form.cameras)}
    if depths := _files(folder, *form.depths):
        kinds["depth"] = depths
    masks = [found for inside in _MASKS if (found := _files(folder, inside, IMAGE))]
    names = sorted({name for found in kinds.values() for name in found}, key=by_numbers)
    read = file_reader(folder, kinds["camera"].values(), _read_camera, 21)

    def entry(name: str) -> Entry:
        colour, camera, *depth = files_of(folder, name, **kinds)
        numbers = read(camera)
        scale = 65.535 / numbers[20] if numbers[20] else 1  # Times the thousand units of a PNG.
        own = tuple(found[name] for found in masks if name in found)
        return Entry(colour, next(iter(depth), None), numbers[:16], camera_of(numbers), scale, own)

    return gather(zip(numbered_names(names), names, strict=True), entry)


def _list_by_metadata(folder: Folder) -> Listing:
    """ScanNet++. Its other arrays are pickles, which are never opened."""
    file = folder.file(folder.get(*_METADATA) or "")
    with arrays_in(file) as arrays:
        names = [os.fsdecode(name) for name in arrays["images"].tolist()]
        cameras = list(zip(names, arrays["trajectories"], arrays["intrinsics"], strict=True))
    cameras.sort(key=lambda camera: by_numbers(camera[0]))

    def entry(camera: tuple[str, Any, Any]) -> Entry:
        name = re.sub(f"(?i){IMAGE}$", "", camera[0])
        numbers = pose_and_camera(*camera[1:], f"{file}, {name}")
        colour, depth = (
            folder.find(f"images/{name}", IMAGE_SUFFIXES),
            folder.find(f"depth/{name}", DEPTH_SUFFIXES),
        )
        return Entry(colour, depth, numbers[:16], camera_of(numbers))

    return gather(zip(numbered_names([name for name, _, _ in cameras]), cameras, strict=True), entry)


LAYOUT = Layout(
    dataset="dust3r",
    fits=lambda folder: _form_of(folder) or (folder.has("images") and folder.get(*_METADATA)),
    list_frames=_list_frames,
    coding=DepthCoding(far=_SKY, masks_keep=False),
)
