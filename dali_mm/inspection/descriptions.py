"""Guesses the ``layout`` of an unrecognised scene folder from its file names and one file of each kind."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dali_mm.core.media import Blob
from dali_mm.errors import DataError
from dali_mm.inspection.file_groups import FileGroups, file_groups, groups_of_video
from dali_mm.media.depth_files import probe_depth
from dali_mm.media.header import probe
from dali_mm.media.video import probe_video
from dali_mm.sources.scenes.description import SCENE
from dali_mm.sources.scenes.files.folder import DEPTH_SUFFIXES, IMAGE_SUFFIXES, Folder, natural_sort_key
from dali_mm.sources.scenes.files.matrices import read_camera
from dali_mm.sources.scenes.files.numbered import pose_form_from_header, read_trajectory
from dali_mm.sources.scenes.files.numbers import is_whole, read_numbers
from dali_mm.sources.scenes.listing import UNKNOWN_SIZE, frame_numbers
from dali_mm.storage.tree import file_size, is_file

_NUMBER_SUFFIXES = (".txt", ".csv", ".tsv", ".log", ".npy", ".json")
_NOT_PHOTOS = re.compile("(?i)mask|seg|label|normal|conf|depth|disp|flow")
_LIKE_POSES = re.compile(r"(?i)pose|traj|extrinsic|odom|transforms|colmap|^sparse$|^cams?$|groundtruth\.txt")
_MAX_FILE_BYTES = 1 << 26
_QUATERNIONS = (
    "tx ty tz qx qy qz qw",
    "tx ty tz qw qx qy qz",
    "qw qx qy qz tx ty tz",
    "qx qy qz qw tx ty tz",
)
_POSE_FORMS_BY_LENGTH = {
    7: _QUATERNIONS,
    8: tuple(f"_ {form}" for form in _QUATERNIONS),
    12: ("matrix", "matrix_by_columns"),
    16: ("matrix", "matrix_by_columns"),
}


def descriptions(path: Path) -> Iterator[dict[str, Any]]:
    """Yields candidate values for a source's ``layout``, the likeliest first.

    Nothing is yielded if the folder has no images or video with either poses or depth. A candidate without
    poses is yielded only if there is no other.
    """
    if kitti := _kitti(Folder(path)):
        yield kitti
        return
    layouts = list(_candidates(path, file_groups(path)))
    # If the images' own folder can be described as well, this is a folder of scenes.
    if layouts and (subfolder := os.path.dirname(layouts[0]["colour"])):
        inner = next(_candidates(path / subfolder, file_groups(path / subfolder)), None)
        if inner and ("poses" in inner or "poses" not in layouts[0]):
            return
    yield from layouts


def why_depth_is_unread(path: Path) -> str | None:
    """Returns why files with "depth" in their path cannot be read as depth, or None if they can."""
    for pattern, files in file_groups(path).series.items():
        try:
            if "depth" in pattern.lower():
                probe_depth(Blob(str(path / files[0])))
        except DataError as error:
            return str(error)
    return None


def possible_poses(path: Path, layout: Mapping[str, Any]) -> list[str]:
    """Returns the entries of a folder that a description leaves out, and whose names suggest poses."""
    used = {str(value).partition("/")[0] for value in layout.values()}
    return [name for name in Folder(path).names() if _LIKE_POSES.search(name) and name not in used][:5]


def _kitti(folder: Folder) -> dict[str, Any] | None:
    """Returns the description of a drive of KITTI, or of the selection for its benchmark of depth."""
    if folder.get("image_02/data") and folder.get("proj_depth/groundtruth/image_02"):
        layout = {"colour": "image_02/data/*.png", "depth": "proj_depth/groundtruth/image_02/*.png"}
        camera = {"intrinsics": "../calib_cam_to_cam.txt", "intrinsics_key": "P_rect_02"}
    elif folder.has(".*_sync_groundtruth_depth_.*", "groundtruth_depth"):
        layout = {
            "colour": "image/*_sync_image_*.png",
            "depth": "groundtruth_depth/*_sync_groundtruth_depth_*.png",
        }
        camera = {"intrinsics": "intrinsics/*_sync_image_*.txt"}
    else:
        return None
    return layout | camera if folder.get(camera["intrinsics"], "intrinsics") else layout


def _candidates(path: Path, groups: FileGroups) -> Iterator[dict[str, Any]]:
    photos = [
        pattern
        for pattern, files in groups.series.items()
        if not _depth_form(pattern, path / files[0])
        and _is_readable_as(path / files[0], IMAGE_SUFFIXES, _probe)
    ]
    colour = min(
        photos, key=lambda one: (bool(_NOT_PHOTOS.search(one)), -len(groups.series[one])), default=""
    )
    videos = [video for video in groups.videos if not _NOT_PHOTOS.search(video)]
    if colour and not (videos and _NOT_PHOTOS.search(colour)):
        yield from _with_colour(path, groups, colour, len(groups.series[colour]))
        return
    for video in videos[:1]:
        try:
            frames = len(probe_video(Blob(str(path / video))).times)
        except DataError:
            return
        if len(videos) == 1:
            yield from _with_colour(path, groups, video, frames)
            return
        name = Path(video).stem
        own_name = re.compile(rf"(?<![^/]){re.escape(name)}(?=[/._ -])")
        for layout in _with_colour(path, groups_of_video(path, groups, name), video, frames):
            paths = layout.keys() & {"colour", "depth", "poses", "intrinsics", "colour_intrinsics"}
            # A table that is not named after the video may belong to just that one.
            is_one_of_many = own_name.search(layout.get("poses") or layout["depth"])
            yield layout | {key: own_name.sub(SCENE, layout[key]) for key in paths if is_one_of_many}


def _with_colour(path: Path, groups: FileGroups, colour: str, frames: int) -> Iterator[dict[str, Any]]:
    """Yields the candidates whose colour is this pattern or video, which has so many frames."""
    series = groups.series
    first_files = {pattern: path / files[0] for pattern, files in series.items()}
    depth_forms = {
        pattern: form for pattern, file in first_files.items() if (form := _depth_form(pattern, file))
    }
    layout: dict[str, Any] = {"colour": colour}
    if depth_forms:
        layout["depth"] = depth = min(
            depth_forms,
            key=lambda one: ("depth" not in one.lower(), "mask" in one.lower(), -len(series[one])),
        )
        if depth_forms[depth] != "plain":
            layout["depth_form"] = depth_forms[depth]
        if "*" not in colour and len(series[depth]) == frames and _count_from_1(series[depth]):
            layout["first_frame"] = 1
    files = {name: path / name for name in groups.singles} | {
        pattern: file for pattern, file in first_files.items() if pattern not in depth_forms
    }
    cameras = [name for name, file in files.items() if _is_readable_as(file, _NUMBER_SUFFIXES, _is_camera)]
    if cameras:
        layout["intrinsics"] = min(cameras, key=lambda name: ("depth" in name.lower()) != bool(depth_forms))
        colour_cameras = [name for name in cameras if re.search("(?i)colou?r|rgb", name) and "*" not in name]
        if colour_cameras and colour_cameras[0] != layout["intrinsics"]:
            layout["colour_intrinsics"] = colour_cameras[0]
    posed = [
        layout | {"poses": name} | keys
        for name, file in files.items()
        if name not in cameras
        for keys in _ways_to_read_poses(name, file, frames, "*" not in colour)
    ]
    yield from posed or [layout] * ("depth" in layout)


def _ways_to_read_poses(name: str, file: Path, frames: int, is_video: bool) -> Iterator[dict[str, Any]]:
    """Yields the keys under which a table, or the first file of a pattern, may hold poses."""
    is_pattern = "*" in name
    if not _is_readable_as(file, _NUMBER_SUFFIXES[:-1], read_numbers if is_pattern else read_trajectory):
        return
    rows: Sequence[Sequence[Any]] = (
        [read_numbers(file)] if is_pattern else [line.words for line in read_trajectory(file)]
    )
    header_form = None if is_pattern else pose_form_from_header(file)
    if is_video and not is_pattern and all(is_whole(row[0]) and int(row[0]) <= frames for row in rows):
        numbers = [int(row[0]) for row in rows]
        if len(set(numbers)) == len(numbers) > 1:
            first = {"first_frame": 1} if min(numbers) and max(numbers) == frames else {}
            forms = _POSE_FORMS_BY_LENGTH.get(len(rows[0]) - 1, ())
            for form in [header_form[2:]] if header_form and header_form.startswith("_") else forms:
                yield {"pose_form": f"frame {form}", **first}
    if is_pattern or len(rows) >= frames:
        orders = ["in_order"] if len(rows) in (1, frames) else ["from_0", "from_1"]
        for form in [header_form] if header_form else _POSE_FORMS_BY_LENGTH.get(len(rows[0]), ()):
            for order in orders:
                defaults = {"pose_form": "matrix", "pose_rows": "in_order"}
                yield dict(sorted({"pose_form": form, "pose_rows": order}.items() - defaults.items()))


def _count_from_1(files: Sequence[str]) -> bool:
    return frame_numbers(sorted(files, key=natural_sort_key)) == list(range(1, len(files) + 1))


def _is_readable_as(file: Path, suffixes: tuple[str, ...], read: Callable[[Path], object]) -> bool:
    """Returns whether the file has one of the suffixes, is not too large, and is accepted by ``read``."""
    try:
        is_candidate = file.suffix.lower() in suffixes and is_file(file)
        return is_candidate and file_size(file) < _MAX_FILE_BYTES and bool(read(file))
    except (DataError, OSError):
        return False


def _probe(file: Path) -> object:
    return probe(Blob(str(file)))


def _is_camera(file: Path) -> bool:
    camera = read_camera(file, UNKNOWN_SIZE)
    # An identity pose also parses as intrinsics, so the values must be large enough to be pixels.
    return min(abs(camera.fx), camera.cx, camera.cy) > 2


def _depth_form(pattern: str, file: Path) -> str | None:
    """Returns the ``depth_form`` with which the file can be read as depth, or None if there is none."""
    if _is_readable_as(file, DEPTH_SUFFIXES, lambda path: min(probe_depth(Blob(str(path))).size) > 4):
        return "plain"
    is_packed = _is_readable_as(file, (".png",), lambda path: probe_depth(Blob(str(path)), "packed_float"))
    return "packed_float" if is_packed and "depth" in pattern.lower() else None
