"""The layout of any other scene folder, built from a description in the recipe."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from dali_mm.core.depth import DepthCoding
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.lens import Lens
from dali_mm.recipe.rasters import raster_kind
from dali_mm.sources.scenes.description import CAMERA_WORDS, FISHEYE_TERMS, LENS_TERMS, Description
from dali_mm.sources.scenes.files.folder import Folder, natural_sort_key
from dali_mm.sources.scenes.files.frame_table import RowForm, frame_key
from dali_mm.sources.scenes.files.keyed import open_keyed
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_size, pose_in_form, read_camera
from dali_mm.sources.scenes.files.numbered import (
    by_frame_number,
    pair_in_order,
    pose_form_from_header,
    read_trajectory,
)
from dali_mm.sources.scenes.files.numbers import Line, array_lines
from dali_mm.sources.scenes.files.unread import with_camera_file
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import (
    UNKNOWN_SIZE,
    Entry,
    Listing,
    RasterFile,
    build_listing,
    files_of,
    frame_numbers,
)

_SIZE_KEYS = (("width", "height"), ("w", "h"))


def described_layout(description: Description) -> Layout:
    """Returns the layout that reads folders of this description."""

    def colour_camera(folder: Folder, size: Size) -> Camera | None:
        file = description.colour_intrinsics
        return read_camera(folder.file(file), size) if file else None

    def for_scene(layout: Layout, folder: Folder, options: object) -> Layout:
        file = (
            description.intrinsics
            and "*" not in description.intrinsics
            and folder.get(description.intrinsics)
        )
        keys = [key.partition(".")[0] for key in (*description.intrinsics_key, description.pose_key or "")]
        return with_camera_file(layout, folder.path / file if file else None, [*keys, *_SIZE_KEYS[1]])

    return Layout(
        "scenes",
        lambda folder: _matches(folder, description.colour),
        lambda folder: _DescribedFolder(description, folder).listing(),
        partial(_shared_camera, description),
        colour_camera,
        coding=DepthCoding(form=description.depth_form),
        for_scene=for_scene,
    )


def _shared_camera(description: Description, folder: Folder, size: Size) -> Camera | None:
    """Returns the camera of a plain intrinsics file. The cameras of other files are in the listing."""
    file = description.intrinsics
    if not file or "*" in file or description.intrinsics_key or description.intrinsics_form:
        return None
    return read_camera(folder.file(file), size)


class _DescribedFolder:
    """The files of a described scene. A frame's key is the text that the ``*`` in its patterns stands for."""

    def __init__(self, description: Description, folder: Folder) -> None:
        self._description, self._folder = description, folder
        patterns = {
            "colour": description.colour,
            "depth": description.depth,
            "pose": description.poses,
            "intrinsics": description.intrinsics,
        }
        patterns = {kind: pattern for kind, pattern in patterns.items() if pattern and "*" in pattern}
        self._files = {kind: _matches(folder, str(pattern)) for kind, pattern in patterns.items()}
        self._rasters = {name: _matches(folder, pattern) for name, pattern in description.rasters.items()}
        # A colour pattern `*.png` must not also match the files `*.depth.png`.
        colours = self._files["colour"]
        for paths in (*self._files.values(), *self._rasters.values()):
            if paths is not colours:
                taken = set(paths.values())
                self._files["colour"] = {
                    key: path for key, path in self._files["colour"].items() if path not in taken
                }
        for kind, paths in self._files.items():
            if not paths.keys() & self._files["colour"].keys():
                cause = (
                    "no file matches this pattern"
                    if not paths
                    else f"its * never stands for the same text or number as the * in {description.colour}"
                )
                raise DataError(f"{folder.path / str(patterns[kind])}: {cause}", Reason.MISSING_FILE)
        keys = sorted({key for paths in self._files.values() for key in paths}, key=natural_sort_key)
        self._numbers = dict(zip(keys, frame_numbers([f"{key}.x" for key in keys]), strict=True))

    def listing(self) -> Listing:
        """Returns the scene's frames."""
        description = self._description
        pose_of, camera_of = self._pose_reader(), self._camera_reader()
        terms = zip(
            FISHEYE_TERMS if description.fisheye else LENS_TERMS, description.distortion, strict=False
        )
        lens = Lens.from_terms(
            dict(terms), "layout.distortion", "fisheye" if description.fisheye else "pinhole"
        )

        def entry(key: str) -> Entry:
            files = dict(zip(self._files, files_of(self._folder, key, **self._files), strict=True))
            rasters = tuple(
                RasterFile(name, paths[key], raster_kind(name))
                for name, paths in self._rasters.items()
                if key in paths
            )
            return Entry(
                files["colour"], files.get("depth"), pose_of(key), camera_of(key), rasters=rasters, lens=lens
            )

        return build_listing(((number, key) for key, number in self._numbers.items()), entry)

    def _pose_reader(self) -> Callable[[str], Floats]:
        """Returns a function from a frame's key to its pose."""
        description, folder = self._description, self._folder
        key, form = description.pose_key, RowForm(description.pose_form)

        def pose_in(line: Line) -> Floats:
            return pose_in_form(form.values(line).numbers, " ".join(form.value_words), line.where)

        def keyed_lines(file: Path) -> list[Line]:
            with open_keyed(file) as content:
                return array_lines(f"{file}, {key}", content.numbers(str(key)))

        def own_pose(frame: str) -> Floats:
            file = folder.path / self._files["pose"][frame]
            lines = keyed_lines(file) if key else read_trajectory(file, has_matrices=False)
            return pose_in(Line(str(file), [word for line in lines for word in line.words]))

        if "pose" in self._files:
            return own_pose
        file = folder.file(description.poses)
        if key:
            lines = keyed_lines(file)
        else:
            lines = read_trajectory(file)
            form = form.with_titles(pose_form_from_header(file))
        row_of = self._row_reader(lines, form, f"{description.poses} has no pose")
        return lambda frame: pose_in(row_of(frame))

    def _camera_reader(self) -> Callable[[str], Camera | None]:
        """Returns a function from a frame's key to its camera, which is None if all frames share a file."""
        description, folder = self._description, self._folder
        form = RowForm(description.intrinsics_form or "matrix", "camera")
        is_plain = not (description.intrinsics_key or description.intrinsics_form)

        def own_camera(frame: str) -> Camera:
            file = folder.path / self._files["intrinsics"][frame]
            if is_plain:
                return read_camera(file, UNKNOWN_SIZE)
            lines, size = self._camera_lines(file)
            return _camera_in(Line(str(file), [word for line in lines for word in line.words]), form, size)

        if "intrinsics" in self._files:
            return own_camera
        if is_plain:
            return lambda frame: None
        lines, size = self._camera_lines(folder.file(str(description.intrinsics)))
        rows = form.of_camera(lines, description.camera)
        if len(rows) == 1 and not form.has_frames:
            camera = _camera_in(rows[0], form, size)
            return lambda frame: camera
        row_of = self._row_reader(lines, form, f"{description.intrinsics} has no intrinsics")
        return lambda frame: _camera_in(row_of(frame), form, size)

    def _camera_lines(self, file: Path) -> tuple[list[Line], Size]:
        """Returns a line for each camera in a file, and the image size if the file states one."""
        keys, size = self._description.intrinsics_key, UNKNOWN_SIZE
        if not keys:
            return read_trajectory(file, has_matrices=False), size
        with open_keyed(file) as content:
            array = content.stacked(keys) if len(keys) > 1 else content.numbers(keys[0])
            for size_keys in _SIZE_KEYS:
                if (
                    set(size_keys) <= set(content.top_keys)
                    and (sides := content.stacked(size_keys)).size == 2
                ):
                    size = checked_size(sides.item(0), sides.item(1), str(file))
        is_matrix = len(keys) == 1 and array.shape in ((3, 3), (3, 4), (4, 4))
        is_one_camera = array.ndim < 2 or (is_matrix and not self._description.intrinsics_form)
        return array_lines(f"{file}, {keys[0]}", array[None] if is_one_camera else array), size

    def _row_reader(self, lines: Sequence[Line], form: RowForm, lack: str) -> Callable[[str], Line]:
        """Returns a function from a frame's key to its row of a table. ``lack`` words a missing row."""
        rows, order = form.of_camera(lines, self._description.camera), self._description.pose_rows
        colours = self._files["colour"]
        by_key: Mapping[str, Line | None]
        if form.has_frames:
            by_frame = form.by_frame(rows)
            by_key = {
                key: by_frame.get(frame_key(key))
                or by_frame.get(os.path.basename(path))
                or by_frame.get(path)
                for key, path in colours.items()
            }
        else:
            if order == "in_order":
                advice = (
                    "if the numbers in the file names are pose indexes, set `pose_rows: from_0` or `from_1`"
                )
                by_number = pair_in_order(list(self._numbers.values()), rows, advice)
            else:
                by_number = by_frame_number(rows, 1 if order == "from_1" else 0)
            by_key = {key: by_number.get(number) for key, number in self._numbers.items()}

        def row_of(key: str) -> Line:
            if (row := by_key[key]) is None:
                raise DataError(
                    f"{self._folder.path / colours[key]}: {lack} for this image", Reason.MISSING_FILE
                )
            return row

        return row_of


def _camera_in(line: Line, form: RowForm, size: Size) -> Camera:
    """Returns the camera in a row. A 3x3 matrix that is written by columns is told by its last row."""
    numbers = form.values(line).numbers
    if len(form.value_words) == len(CAMERA_WORDS):
        numbers = [numbers[form.value_words.index(word)] for word in CAMERA_WORDS]
    elif len(numbers) in (9, 16):
        matrix = np.reshape(numbers, (3, 3) if len(numbers) == 9 else (4, 4))
        return checked_camera(matrix if matrix[:2, 2].any() else matrix.T, size, line.where)
    return checked_camera(numbers, size, line.where)


def _matches(folder: Folder, pattern: str) -> dict[str, str]:
    """Returns the files that match a pattern, by the text that its ``*`` stands for.

    If that text is a number, its leading zeros are removed.
    """
    subfolder, _, name = pattern.rpartition("/")
    paths = folder.frames("#".join(map(re.escape, name.split("*"))), subfolder, any_name=True)
    return {(key.lstrip("0") or "0") if key.isdecimal() else key: path for key, path in paths.items()}
