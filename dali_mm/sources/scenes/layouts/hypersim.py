"""Hypersim: HDF5 files in ``images/`` and ``_detail/``. Each camera trajectory is a scene."""

import csv
import io
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.scene import SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats
from dali_mm.geometry.conventions import Convention
from dali_mm.media.hdf5 import read_array
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_pose, checked_size
from dali_mm.sources.scenes.files.numbered import numbered
from dali_mm.sources.scenes.files.numbers import number_in
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, Listing, RasterFile, build_listing, files_of
from dali_mm.sources.scenes.options import FolderOptions
from dali_mm.storage.cache import file_stamp
from dali_mm.storage.files import read_blob, read_text
from dali_mm.storage.tree import is_file
from dali_mm.util.parsing import csv_separator

_CAMERAS_FILE = "metadata_camera_parameters.csv"
_SPLITS_FILE = "metadata_images_split_scene_v1.csv"
_OPENGL_AXES = np.diag([1.0, -1, -1])
_NOTABLE_SKEW_PIXELS = 0.5
_LABELS = {"semantic": "semantic", "instance": "semantic_instance"}


def _list_frames(trajectory: str, folder: Folder) -> Listing:
    parameters, where = _scene_parameters(folder)
    camera, tilt, notices = _untilted_camera(parameters, where)
    rotations, positions = _keyframes(folder, trajectory)
    positions = positions * _metres_per_unit(folder, parameters, where)

    def files(group: str, ending: str) -> Mapping[int, str]:
        return numbered(folder, rf"frame\.#\.{ending}", f"images/scene_{trajectory}_{group}")

    kinds = {"colour": files("final_hdf5", r"color\.hdf5") or files("final_preview", r"tonemap\.jpg")}
    if depths := files("geometry_hdf5", r"depth_meters\.hdf5"):
        kinds["depth"] = depths
    labels = {name: files("geometry_hdf5", rf"{stem}\.hdf5") for name, stem in _LABELS.items()}
    normals = files("geometry_hdf5", r"normal_cam\.hdf5")

    def entry(number: int) -> Entry:
        colour, *depth = files_of(folder, number, **kinds)
        name = f"{folder.path / '_detail' / trajectory}, frame {number}"
        if number >= len(positions):
            raise DataError(f"{name}: the trajectory has only {len(positions)} poses", Reason.MISSING_FILE)
        pose = checked_pose(np.column_stack([rotations[number] @ tilt, positions[number]]), name)
        rasters = [
            RasterFile(kind, paths[number], "labels") for kind, paths in labels.items() if number in paths
        ]
        if number in normals:
            rasters.append(RasterFile("normals", normals[number], "normals"))
        return Entry(colour, depth[0] if depth else None, pose, camera, rasters=tuple(rasters))

    numbers = sorted({number for paths in kinds.values() for number in paths})
    return build_listing(((number, number) for number in numbers), entry, notices)


def _untilted_camera(parameters: Mapping[str, str], where: str) -> tuple[Camera, Floats, list[Notice]]:
    """Returns a scene's pinhole camera, the rotation that it adds to each pose, and a notice of any skew.

    More than half of the scenes were rendered with a tilted image plane. Such an image equals that of an
    ordinary camera that looks along the plane's normal, and whose principal point is off the centre. The
    rotation takes that camera's coordinates to the stored camera's, both with OpenGL's axes.
    """
    number = partial(number_in, parameters, where=where)
    size = checked_size(number("settings_output_img_width"), number("settings_output_img_height"), where)
    to_rays = np.array([[number(f"M_cam_from_uv_{row}{column}") for column in "012"] for row in "012"])
    # The file's image coordinates run from -1 to 1, rightwards and upwards.
    from_pixels = np.array([[2 / size.width, 0, -1], [0, -2 / size.height, 1], [0, 0, 1]])
    rotation, inverse = np.linalg.qr(_OPENGL_AXES @ to_rays @ from_pixels)
    signs = np.sign(np.diag(inverse))
    rotation, inverse = rotation * signs, inverse * signs[:, None]
    if not (np.all(np.diag(inverse) > 1e-12) and np.linalg.det(rotation) > 0):
        raise DataError(f"{where}: M_cam_from_uv describes no camera", Reason.BAD_FILE)
    (fx, skew, cx), (_, fy, cy), _ = np.linalg.inv(inverse / inverse[2, 2]).tolist()
    # A pinhole camera has no skew. This principal point makes the error zero in the image's middle row.
    cx += skew * (size.height / 2 - cy) / fy
    shift, notices = abs(skew) / fy * size.height / 2, []
    if shift >= _NOTABLE_SKEW_PIXELS:
        message = (
            f"{where}: the camera is skewed, which moves pixels by up to {shift:.1f} and is not corrected."
        )
        notices.append(Notice("skewed camera", message))
    return checked_camera([fx, fy, cx, cy], size, where), _OPENGL_AXES @ rotation @ _OPENGL_AXES, notices


def _keyframes(folder: Folder, trajectory: str) -> tuple[Floats, Floats]:
    """Returns the camera-to-world rotations [N, 3, 3] and the positions [N, 3] of a trajectory."""
    files = [
        str(folder.file(f"_detail/{trajectory}/camera_keyframe_{kind}.hdf5"))
        for kind in ("orientations", "positions")
    ]
    rotations, positions = (read_array(file, read_blob(Blob(file))).astype(np.float64) for file in files)
    if positions.shape[1:] != (3,) or rotations.shape != (len(positions), 3, 3):
        raise DataError(
            f"{files[0]}: orientations of shape {rotations.shape} and positions of shape {positions.shape} "
            "are no trajectory",
            Reason.BAD_FILE,
        )
    return rotations, positions


def _metres_per_unit(folder: Folder, parameters: Mapping[str, str], where: str) -> float:
    if not (file := folder.get("_detail/metadata_scene.csv")):
        return number_in(parameters, "settings_units_info_meters_scale", where)
    values = {
        row.get("parameter_name", ""): row.get("parameter_value") for row in _read_csv(folder.path / file)
    }
    return number_in(values, "meters_per_asset_unit", str(folder.path / file))


def _scene_parameters(folder: Folder) -> tuple[Mapping[str, str], str]:
    """Returns the scene's row in the dataset's table of cameras, and the name of that row for messages."""
    scene, file = folder.name, _file_above(folder, _CAMERAS_FILE)
    if file is None:
        raise DataError(
            f"{folder.path}: Hypersim's intrinsics are in {_CAMERAS_FILE}, which its download lacks. "
            "Copy it from contrib/mikeroberts3000/ in the ml-hypersim repository to the folder of the scenes",
            Reason.MISSING_FILE,
        )
    rows = _rows_by_scene(file, file_stamp(file))
    if scene not in rows:
        cause = f"no row has the scene_name {scene!r:.80}" if any(rows) else "it has no column scene_name"
        raise DataError(f"{file}: {cause}", Reason.BAD_FILE)
    return rows[scene], f"{file}, {scene}"


def _file_above(folder: Folder, name: str) -> Path | None:
    """Returns the file of this name in the scene's folder or up to three folders above it, or None."""
    path = folder.path.absolute()
    return next((parent / name for parent in (path, *path.parents[:3]) if is_file(parent / name)), None)


@lru_cache(maxsize=2)
def _rows_by_scene(path: Path, stamp: object) -> Mapping[str, Mapping[str, str]]:
    return {row.get("scene_name", ""): row for row in _read_csv(path)}


def _read_csv(path: Path) -> list[dict[str, str]]:
    """Returns the rows of a table that a spreadsheet may have saved, by their titles."""
    text = read_text(path)
    try:
        delimiter = csv_separator(text)
        titles, *rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        titles = [title.strip() for title in titles]
        return [dict(zip(titles, map(str.strip, row), strict=False)) for row in rows]
    except csv.Error as error:
        raise DataError(f"{path}: not a valid CSV file: {error}", Reason.BAD_FILE) from None


def _with_exposure_mask(colour: ImageRef) -> ImageRef:
    """Leaves the pixels that show no object, such as the sky in a window, out of an HDR image's exposure."""
    subfolder, name = os.path.split(colour.blob.name)
    if not name.endswith(".color.hdf5"):
        return colour
    mask = f"{subfolder.removesuffix('final_hdf5')}geometry_hdf5/{name.replace('color', 'render_entity_id')}"
    return replace(colour, exposure_mask=Blob(mask)) if is_file(mask) else colour


def _trajectories(folder: Folder, options: FolderOptions) -> dict[str, Layout]:
    names = folder.matching("scene_(cam_[0-9]+)_final_(?:hdf5|preview)", "images")
    return {name: replace(LAYOUT, list_frames=partial(_list_frames, name), parts=None) for name in names}


def _fits(folder: Folder) -> bool:
    return folder.has("_detail") and folder.has("scene_cam_[0-9]+_.*", "images")


def _of_split(split: str) -> Layout:
    def is_in_split(folder: Folder) -> bool:
        file = _file_above(folder, _SPLITS_FILE) if _fits(folder) else None
        return file is not None and (folder.name, split) in _splits(file, file_stamp(file))

    return replace(LAYOUT, fits=is_in_split)


@lru_cache(maxsize=2)
def _splits(path: Path, stamp: object) -> set[tuple[str, str]]:
    return {(row.get("scene_name", ""), row.get("split_partition_name", "")) for row in _read_csv(path)}


LAYOUT = Layout(
    dataset="hypersim",
    fits=_fits,
    list_frames=partial(_list_frames, "cam_00"),
    convention=Convention(axes="opengl", pixel_centre=0.5, depth_kind="ray"),
    of_split=_of_split,
    colour_ref=_with_exposure_mask,
    facts=SceneFacts(is_metric=True, is_synthetic=True),
    parts=_trajectories,
)
