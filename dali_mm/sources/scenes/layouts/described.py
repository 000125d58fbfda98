"""Any other folder, as a recipe describes it."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import field_validator

from dali_mm.core.media import DepthCoding, DepthForm
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size
from dali_mm.recipe.options import Options
from dali_mm.sources.matrices import MATRIX_FORMS, POSE_WORDS, TUM_FORM, read_camera
from dali_mm.sources.number_files import Line
from dali_mm.sources.scenes.folder import Folder, by_numbers
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import UNSTATED, Entry, Listing, files_of, gather, numbered_names
from dali_mm.sources.scenes.numbered import by_row, in_order, line_pose, read_trajectory, titled_form


class Description(Options):
    """Paths from a scene's folder. In a frame's files, the ``*`` stands for the same."""

    colour: str
    """One `*` in the file's name. Files belong to one frame if it stands for the same text or number."""
    depth: str | None = None
    """Likewise."""
    poses: str
    """A pattern, or one text or `.npy` file with a line or a block of lines for each frame."""
    intrinsics: str | None = None
    """A file or a pattern: 3x3, 4x4, `fx fy cx cy`, or JSON with those keys or Open3D's."""
    colour_intrinsics: str | None = None
    """One such file, where colour has a camera of its own."""
    pose_form: str = "matrix"
    """`matrix` (4x4 or 3x4), `matrix_by_columns`, or the words `tx ty tz qx qy qz qw` in the file's order,
    with `_` for any other column. A line of titles with those words wins."""
    pose_rows: Literal["in_order", "from_0", "from_1"] = "in_order"
    """`in_order`: the n-th pose is the n-th frame's, and their counts must agree. Else the number in a file's
    name counts rows."""
    depth_form: DepthForm = "plain"
    """`packed_float` is float32 in a PNG's bytes B, G, R, A; `half` is float16 in its 16 bits."""

    @field_validator("colour", "depth", "poses", "intrinsics")
    @classmethod
    def _is_pattern(cls, pattern: str | None, info: Any) -> str | None:
        if pattern is None:
            return None
        inside, _, name = pattern.replace("\\", "/").rpartition("/")
        if (
            "*" in inside
            or name.count("*") > 1
            or ("*" not in name and info.field_name in ("colour", "depth"))
        ):
            raise ValueError(f"must have one * in the file's name, and none in its folders, not {pattern!r}")
        return pattern.replace("\\", "/")

    @field_validator("pose_form")
    @classmethod
    def _is_form(cls, form: str) -> str:
        words = form.replace(",", " ").split()
        if form not in MATRIX_FORMS and sorted(word for word in words if word != "_") != sorted(POSE_WORDS):
            raise ValueError(
                f"must be {' or '.join(MATRIX_FORMS)}, or the words {TUM_FORM} in the file's order "
                f"with _ for each other column; not {form!r}"
            )
        return " ".join(words)

    def layout(self) -> Layout:
        return Layout(
            "scenes",
            self._fits,
            self._list_frames,
            self._camera,
            self._colour_camera,
            coding=DepthCoding(form=self.depth_form),
        )

    def _fits(self, folder: Folder) -> bool:
        return bool(_matches(folder, self.colour))

    def _camera(self, folder: Folder, size: Size) -> Camera | None:
        is_shared = self.intrinsics and "*" not in self.intrinsics
        return read_camera(folder.file(self.intrinsics), size) if self.intrinsics and is_shared else None

    def _colour_camera(self, folder: Folder, size: Size) -> Camera | None:
        return read_camera(folder.file(self.colour_intrinsics), size) if self.colour_intrinsics else None

    def _list_frames(self, folder: Folder) -> Listing:
        patterns = {
            "colour": self.colour,
            "depth": self.depth,
            "pose": self.poses,
            "intrinsics": self.intrinsics,
        }
        kinds = {kind: _matches(folder, one) for kind, one in patterns.items() if one and "*" in one}
        for kind, found in kinds.items():
            if kind != "colour":  # `*.png` is not meant to take `*.depth.png` too.
                taken = set(found.values())
                kinds["colour"] = {key: path for key, path in kinds["colour"].items() if path not in taken}
            if not found.keys() & kinds["colour"].keys():
                cause = (
                    "no file matches it"
                    if not found
                    else f"its * never stands for what it does in {self.colour}"
                )
                raise DataError(f"{folder.path / str(patterns[kind])}: {cause}", Reason.MISSING_FILE)
        keys = sorted({key for found in kinds.values() for key in found}, key=by_numbers)
        numbers = dict(zip(keys, numbered_names([f"{key}.x" for key in keys]), strict=True))
        rows = {} if "pose" in kinds else self._rows(folder, list(numbers.values()))
        form = (titled_form(folder.file(self.poses)) if rows else None) or self.pose_form

        def entry(key: str) -> Entry:
            files = dict(zip(kinds, files_of(folder, key, **kinds), strict=True))
            if "pose" in files:
                file = folder.path / files["pose"]
                line = Line(
                    str(file),
                    [word for line in read_trajectory(file, has_matrices=False) for word in line.words],
                )
            elif (found := rows.get(numbers[key])) is None:
                raise DataError(
                    f"{folder.path / files['colour']}: {self.poses} has no pose for it", Reason.MISSING_FILE
                )
            else:
                line = found
            camera = (
                read_camera(folder.path / files["intrinsics"], UNSTATED) if "intrinsics" in files else None
            )
            return Entry(files["colour"], files.get("depth"), line_pose(line, form), camera)

        return gather(((number, key) for key, number in numbers.items()), entry)

    def _rows(self, folder: Folder, numbers: Sequence[int]) -> dict[int, Line]:
        rows = read_trajectory(folder.file(self.poses))
        if self.pose_rows != "in_order":
            return by_row(rows, int(self.pose_rows == "from_1"))
        advice = "if the numbers in the files' names count its rows, set `pose_rows: from_0` or `from_1`"
        return in_order(numbers, rows, advice)


def _matches(folder: Folder, pattern: str) -> dict[str, str]:
    """By what the ``*`` stands for; a number without its leading zeros."""
    inside, _, name = pattern.rpartition("/")
    before, _, after = name.partition("*")
    found = folder.matching(f"{re.escape(before)}(.+){re.escape(after)}", inside)
    return {(key.lstrip("0") or "0") if key.isdecimal() else key: path for key, path in found.items()}
