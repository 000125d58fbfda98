"""The layout of any other scene folder, built from a description in the recipe."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dali_mm.core.depth import DepthCoding
from dali_mm.core.notice import Notice
from dali_mm.core.scene import SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.lens import Lens
from dali_mm.recipe.rasters import raster_kind
from dali_mm.sources.scenes.description import CAMERA_WORDS, FISHEYE_TERMS, LENS_TERMS, SCENE, Description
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
from dali_mm.sources.scenes.files.scene_video import SceneVideo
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
from dali_mm.sources.scenes.options import FolderOptions

_NO_POSE = np.eye(4)
_SIZE_KEYS = (("width", "height"), ("w", "h"))


def described_layout(description: Description) -> Layout:
    """Returns the layout that reads folders of this description."""

    def fits(folder: Folder) -> object:
        colour = description.of_scene(folder.name).colour
        return folder.get(colour) if description.is_video else _matches(folder, colour)

    def videos(folder: Folder, options: object = None) -> dict[str, Layout]:
        subfolder, _, name = description.colour.rpartition("/")
        names = folder.matching(_regex(name, SCENE), subfolder)
        return dict.fromkeys(sorted(names, key=natural_sort_key), layout)

    def of_scene(name: str) -> Layout:
        return _layout_of_scene(description.of_scene(name))

    def for_scene(layout: Layout, folder: Folder, options: FolderOptions) -> Layout:
        named = of_scene(folder.name)
        return named.for_scene(named, folder, options)

    layout = _layout_of_scene(description)
    if description.has_scene_for_each_video:
        return replace(layout, fits=videos, parts=videos, of_part=of_scene)
    return replace(layout, fits=fits, for_scene=for_scene)


def _layout_of_scene(description: Description) -> Layout:
    """Returns the layout of a description in whose paths the scene's name has been filled in."""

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

    has_poses = description.poses is not None
    return Layout(
        "scenes",
        lambda folder: True,
        lambda folder: _DescribedFolder(description, folder).listing(),
        partial(_shared_camera, description),
        colour_camera,
        coding=DepthCoding(form=description.depth_form),
        facts=SceneFacts(has_poses=has_poses, is_ordered=has_poses),
        for_scene=for_scene,
    )


def _shared_camera(description: Description, folder: Folder, size: Size) -> Camera | None:
    """Returns the camera of a plain intrinsics file. The cameras of other files are in the listing."""
    file = description.intrinsics
    if not file or "*" in file or description.intrinsics_key or description.intrinsics_form:
        return None
    return read_camera(folder.file(file), size)


class _DescribedFolder:
    """The files of a described scene. A frame's key is the text that the ``*`` in its patterns stands for.

    The key of a video's frame is its number.
    """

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
        self._notices: list[Notice] = []
        self._video = None
        if description.is_video:
            self._video = video = SceneVideo(folder, description.colour, description.first_frame)
            for kind, paths in self._files.items():
                video.check_numbering(paths, folder.path / str(patterns[kind]))
            self._files["colour"] = dict.fromkeys(map(str, video.numbers), video.path)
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
                    else f"its * never stands for the number of a frame of {description.colour}"
                    if self._video
                    else f"its * never stands for the same text or number as the * in {description.colour}"
                )
                raise DataError(f"{folder.path / str(patterns[kind])}: {cause}", Reason.MISSING_FILE)
        keys = {key for paths in self._files.values() for key in paths}
        if self._video:
            self._numbers = {str(number): number for number in self._video.numbers}
            self._note_beyond_video(keys - self._numbers.keys(), "files")
        else:
            in_order = sorted(keys, key=natural_sort_key)
            self._numbers = dict(zip(in_order, frame_numbers([f"{key}.x" for key in in_order]), strict=True))
        self._posed: Collection[str] = self._files.get("pose", self._numbers)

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

        listing = build_listing(self._wanted_frames(), entry)
        return replace(listing, notices=tuple(self._notices), video=self._video)

    def _wanted_frames(self) -> list[tuple[int, str]]:
        """Returns the number and the key of each frame that is to have all of its files.

        It is usual for only some frames of a video, or only some images without poses, to have the others.
        """
        frames = [(number, key) for key, number in self._numbers.items()]
        if not self._video and self._description.poses:
            return frames
        colours = self._files["colour"]
        for kind, present in (("pose", self._posed), ("depth", self._files.get("depth", colours))):
            wanted = [(number, key) for number, key in frames if key in present or key not in colours]
            if unused := len(frames) - len(wanted):
                message = (
                    f"{self._folder.path / self._description.colour}: {unused:,} of its {len(colours):,} "
                    f"frames have no {kind}, and are not used."
                )
                if not wanted:
                    raise DataError(message, Reason.MISSING_FILE)
                self._notices.append(Notice(f"frames without {kind}", message))
            frames = wanted
        return frames

    def _note_beyond_video(self, keys: Collection[object], what: str) -> None:
        if keys:
            message = (
                f"{self._folder.path / self._description.colour} has no frame for {len(keys):,} of the "
                f"scene's {what}, such as that of frame {min(map(str, keys), key=natural_sort_key):.40}."
            )
            self._notices.append(Notice(f"{what} without a frame of the video", message))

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

        if description.poses is None:
            return lambda frame: _NO_POSE
        if "pose" in self._files:
            return own_pose
        file = folder.file(description.poses)
        if key:
            lines = keyed_lines(file)
        else:
            lines = read_trajectory(file)
            form = form.with_titles(pose_form_from_header(file))
        self._posed = rows = self._rows(lines, form, file)
        row_of = self._row_reader(rows, f"{description.poses} has no pose")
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
        lines, size = self._camera_lines(file := folder.file(str(description.intrinsics)))
        rows = form.of_camera(lines, description.camera)
        if len(rows) == 1 and not form.has_frames:
            camera = _camera_in(rows[0], form, size)
            return lambda frame: camera
        row_of = self._row_reader(
            self._rows(lines, form, file), f"{description.intrinsics} has no intrinsics"
        )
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

    def _rows(self, lines: Sequence[Line], form: RowForm, file: Path) -> dict[str, Line]:
        """Returns the rows of a table by the keys of their frames."""
        rows, order = form.of_camera(lines, self._description.camera), self._description.pose_rows
        colours = self._files["colour"]
        by_key: Mapping[str, Line | None]
        if form.has_frames:
            by_frame = form.by_frame(rows)
            if self._video:
                self._video.check_numbering(by_frame, file)
                self._note_beyond_video(by_frame.keys() - set(self._video.numbers), "rows")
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
                if self._video:
                    advice = (
                        "name a column of frame numbers with the word `frame`, or if the rows start at the "
                        f"first frame and skip none, set `pose_rows: from_{self._video.numbers.start}`"
                    )
                by_number = pair_in_order(list(self._numbers.values()), rows, advice)
            else:
                by_number = by_frame_number(rows, 1 if order == "from_1" else 0)
                if self._video:
                    self._note_beyond_video(by_number.keys() - set(self._video.numbers), "rows")
            by_key = {key: by_number.get(number) for key, number in self._numbers.items()}
        return {key: row for key, row in by_key.items() if row}

    def _row_reader(self, rows: Mapping[str, Line], lack: str) -> Callable[[str], Line]:
        """Returns a function from a frame's key to its row of a table. ``lack`` words a missing row."""

        def row_of(key: str) -> Line:
            if (row := rows.get(key)) is None:
                image, frame = self._folder.path / self._files["colour"][key], f"frame {key}"
                raise DataError(
                    f"{image}: {lack} for {frame if self._video else 'this image'}", Reason.MISSING_FILE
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

    If that text is a number, its leading zeros are removed. The texts of two ``*`` are joined by a slash.
    """
    subfolder, _, name = pattern.rpartition("/")
    fits, paths = re.compile(_regex(name, "*"), re.IGNORECASE | re.DOTALL).fullmatch, {}
    for file, path in folder.names(subfolder).items():
        if match := fits(file):
            texts = [(text.lstrip("0") or "0") if text.isdecimal() else text for text in match.groups()]
            paths["/".join(texts)] = path
    return paths


def _regex(name: str, wildcard: str) -> str:
    return "(.+)".join(map(re.escape, name.split(wildcard)))
