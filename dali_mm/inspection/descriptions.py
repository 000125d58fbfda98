"""Guesses the ``layout`` of an unrecognised scene folder from its file names and one file of each kind."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dali_mm.core.media import Blob
from dali_mm.errors import DataError
from dali_mm.media.depth_files import probe_depth
from dali_mm.media.header import probe
from dali_mm.sources.scenes.files.folder import DEPTH_SUFFIXES, IMAGE_SUFFIXES, Folder
from dali_mm.sources.scenes.files.matrices import read_camera
from dali_mm.sources.scenes.files.numbered import pose_form_from_header, read_trajectory
from dali_mm.sources.scenes.files.numbers import read_numbers
from dali_mm.sources.scenes.listing import UNKNOWN_SIZE

_NUMBERED = re.compile(r"([^0-9*]*)[0-9](?:[^*]*[0-9])?([^0-9*]*)")
_NUMBER_SUFFIXES = (".txt", ".csv", ".tsv", ".log", ".npy", ".json")
_NOT_PHOTOS = re.compile("(?i)mask|seg|label|normal|conf|depth|disp|flow")
_MAX_FOLDERS = 40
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

    Nothing is yielded if the folder has no numbered images with poses.
    """
    series, singles = _group_files(Folder(path))
    first_files = {pattern: path / files[0] for pattern, files in series.items()}
    depth_forms: dict[str, str] = {}
    for pattern, file in first_files.items():
        if depth_form := _depth_form(pattern, file):
            depth_forms[pattern] = depth_form
    photos = [
        pattern
        for pattern, file in first_files.items()
        if pattern not in depth_forms and _is_readable_as(file, IMAGE_SUFFIXES, _probe)
    ]
    if not photos:
        return
    colour = min(photos, key=lambda pattern: (bool(_NOT_PHOTOS.search(pattern)), -len(series[pattern])))
    layout: dict[str, Any] = {"colour": colour}
    if depth_forms:
        layout["depth"] = depth = min(
            depth_forms, key=lambda pattern: ("depth" not in pattern.lower(), -len(series[pattern]))
        )
        if depth_forms[depth] != "plain":
            layout["depth_form"] = depth_forms[depth]
    files = {name: path / name for name in singles} | {
        pattern: file for pattern, file in first_files.items() if pattern not in depth_forms
    }
    cameras = [name for name, file in files.items() if _is_readable_as(file, _NUMBER_SUFFIXES, _is_camera)]
    if cameras:
        layout["intrinsics"] = min(cameras, key=lambda name: ("depth" in name.lower()) != bool(depth_forms))
        colour_cameras = [name for name in cameras if re.search("(?i)colou?r|rgb", name) and "*" not in name]
        if colour_cameras and colour_cameras[0] != layout["intrinsics"]:
            layout["colour_intrinsics"] = colour_cameras[0]
    for name, file in files.items():
        if name in cameras or not _is_readable_as(
            file, _NUMBER_SUFFIXES[:-1], read_numbers if "*" in name else read_trajectory
        ):
            continue
        pose_lines = [read_numbers(file)] if "*" in name else [line.words for line in read_trajectory(file)]
        if "*" in name or len(pose_lines) >= len(series[colour]):
            orders = ["in_order"] if len(pose_lines) in (1, len(series[colour])) else ["from_0", "from_1"]
            header_form = None if "*" in name else pose_form_from_header(file)
            for form in [header_form] if header_form else _POSE_FORMS_BY_LENGTH.get(len(pose_lines[0]), ()):
                for order in orders:
                    defaults = {"pose_form": "matrix", "pose_rows": "in_order"}
                    non_default = {"pose_form": form, "pose_rows": order}.items() - defaults.items()
                    yield layout | {"poses": name} | dict(sorted(non_default))


def why_depth_is_unread(path: Path) -> str | None:
    """Returns why files with "depth" in their path cannot be read as depth, or None if they can."""
    for pattern, files in _group_files(Folder(path))[0].items():
        try:
            if "depth" in pattern.lower():
                probe_depth(Blob(str(path / files[0])))
        except DataError as error:
            return str(error)
    return None


def _group_files(folder: Folder) -> tuple[dict[str, list[str]], list[str]]:
    """Returns the numbered files grouped by name pattern, and the files that belong to no series.

    The latter include likely intrinsics files in the parent folder.
    """
    subfolders = [name for name in list(folder.names())[:1000] if (folder.path / name).is_dir()][
        :_MAX_FOLDERS
    ]
    files_by_pattern: dict[str, list[str]] = defaultdict(list)
    for subfolder in ("", *subfolders):
        for name, path in folder.names(subfolder).items():
            numbered = _NUMBERED.fullmatch(name)
            files_by_pattern[
                str(Path(subfolder, f"{numbered[1]}*{numbered[2]}" if numbered else name))
            ].append(path)
    parent_files = folder.matching(r"(?:k|.*(?:intrinsic|calib|camera).*)\.(?:txt|json|npy)", "..").values()
    singles = [files[0] for files in files_by_pattern.values() if len(files) == 1]
    return {pattern: files for pattern, files in files_by_pattern.items() if len(files) > 1}, [
        *singles,
        *parent_files,
    ]


def _is_readable_as(file: Path, suffixes: tuple[str, ...], read: Callable[[Path], object]) -> bool:
    """Returns whether the file has one of the suffixes, is not too large, and is accepted by ``read``."""
    try:
        is_candidate = file.suffix.lower() in suffixes and file.is_file()
        return is_candidate and file.stat().st_size < _MAX_FILE_BYTES and bool(read(file))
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
