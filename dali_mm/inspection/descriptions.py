"""Guesses how a folder of no known layout could be described, from its names and a file of each kind."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dali_mm.core.media import Blob
from dali_mm.errors import DataError
from dali_mm.media.depth_files import probe_depth
from dali_mm.media.header import probe
from dali_mm.sources.matrices import read_camera
from dali_mm.sources.number_files import read_numbers
from dali_mm.sources.scenes.folder import DEPTH_SUFFIXES, IMAGE_SUFFIXES, Folder
from dali_mm.sources.scenes.listing import UNSTATED
from dali_mm.sources.scenes.numbered import read_trajectory, titled_form

_NUMBERED = re.compile(r"([^0-9*]*)[0-9](?:[^*]*[0-9])?([^0-9*]*)")
_NUMBER_SUFFIXES = (".txt", ".csv", ".tsv", ".log", ".npy", ".json")
_NOT_PHOTOS = re.compile("(?i)mask|seg|label|normal|conf|depth|disp|flow")
_MOST_FOLDERS = 40
_MOST_BYTES = 1 << 26
_QUATERNIONS = (
    "tx ty tz qx qy qz qw",
    "tx ty tz qw qx qy qz",
    "qw qx qy qz tx ty tz",
    "qx qy qz qw tx ty tz",
)
_FORMS = {
    7: _QUATERNIONS,
    8: tuple(f"_ {form}" for form in _QUATERNIONS),
    12: ("matrix", "matrix_by_columns"),
    16: ("matrix", "matrix_by_columns"),
}


def descriptions(path: Path) -> Iterator[dict[str, Any]]:
    """Values for a source's ``layout``, the likelier first. None if it has no numbered images with poses."""
    series, singles = _sort_files(Folder(path))
    first = {pattern: path / files[0] for pattern, files in series.items()}
    forms = {pattern: form for pattern, file in first.items() if (form := _depth_form(pattern, file))}
    photos = [p for p, file in first.items() if p not in forms and _holds(file, IMAGE_SUFFIXES, _probe)]
    if not photos:
        return
    colour = min(photos, key=lambda pattern: (bool(_NOT_PHOTOS.search(pattern)), -len(series[pattern])))
    layout: dict[str, Any] = {"colour": colour}
    if forms:
        layout["depth"] = depth = min(
            forms, key=lambda pattern: ("depth" not in pattern.lower(), -len(series[pattern]))
        )
        layout |= {} if forms[depth] == "plain" else {"depth_form": forms[depth]}
    files = {name: path / name for name in singles} | {p: file for p, file in first.items() if p not in forms}
    cameras = [name for name, file in files.items() if _holds(file, _NUMBER_SUFFIXES, _is_camera)]
    if cameras:
        layout["intrinsics"] = min(cameras, key=lambda name: ("depth" in name.lower()) != bool(forms))
        of_colour = [n for n in cameras if re.search("(?i)colou?r|rgb", n) and "*" not in n]
        if of_colour and of_colour[0] != layout["intrinsics"]:
            layout["colour_intrinsics"] = of_colour[0]
    for name, file in files.items():
        if name in cameras or not _holds(
            file, _NUMBER_SUFFIXES[:-1], read_numbers if "*" in name else read_trajectory
        ):
            continue
        rows = [read_numbers(file)] if "*" in name else [line.words for line in read_trajectory(file)]
        if "*" in name or len(rows) >= len(series[colour]):
            orders = ["in_order"] if len(rows) in (1, len(series[colour])) else ["from_0", "from_1"]
            titled = None if "*" in name else titled_form(file)
            for form in [titled] if titled else _FORMS.get(len(rows[0]), ()):
                for order in orders:
                    usual = {"pose_form": "matrix", "pose_rows": "in_order"}.items()
                    yield (
                        layout
                        | {"poses": name}
                        | dict(sorted({"pose_form": form, "pose_rows": order}.items() - usual))
                    )


def unread_depth(path: Path) -> str | None:
    """Why files that are named like depth are not taken for it."""
    for pattern, files in _sort_files(Folder(path))[0].items():
        try:
            if "depth" in pattern.lower():
                probe_depth(Blob(str(path / files[0])))
        except DataError as error:
            return str(error)
    return None


def _sort_files(folder: Folder) -> tuple[dict[str, list[str]], list[str]]:
    """The files of each pattern, and those of which there is one. Intrinsics may lie one folder up."""
    below = [name for name in list(folder.names())[:1000] if (folder.path / name).is_dir()][:_MOST_FOLDERS]
    found: dict[str, list[str]] = defaultdict(list)
    for inside in ("", *below):
        for name, path in folder.names(inside).items():
            parts = _NUMBERED.fullmatch(name)
            found[str(Path(inside, f"{parts[1]}*{parts[2]}" if parts else name))].append(path)
    above = folder.matching(r"(?:k|.*(?:intrinsic|calib|camera).*)\.(?:txt|json|npy)", "..").values()
    singles = [files[0] for files in found.values() if len(files) == 1]
    return {pattern: files for pattern, files in found.items() if len(files) > 1}, [*singles, *above]


def _holds(file: Path, suffixes: tuple[str, ...], read: Callable[[Path], object]) -> bool:
    try:
        is_candidate = file.suffix.lower() in suffixes and file.is_file()
        return is_candidate and file.stat().st_size < _MOST_BYTES and bool(read(file))
    except (DataError, OSError):
        return False


def _probe(file: Path) -> object:
    return probe(Blob(str(file)))


def _is_camera(file: Path) -> bool:
    camera = read_camera(file, UNSTATED)
    return min(abs(camera.fx), camera.cx, camera.cy) > 2  # An identity pose has the shape of intrinsics too.


def _depth_form(pattern: str, file: Path) -> str | None:
    if _holds(file, DEPTH_SUFFIXES, lambda path: min(probe_depth(Blob(str(path))).size) > 4):
        return "plain"
    is_packed = _holds(file, (".png",), lambda path: probe_depth(Blob(str(path)), "packed_float"))
    return "packed_float" if is_packed and "depth" in pattern.lower() else None
