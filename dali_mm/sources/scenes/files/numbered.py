"""Lists scenes whose frames are numbered files.

A frame has a colour image, perhaps a depth map, and either a pose file or a line in a trajectory file.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from dali_mm.errors import DataError, Reason
from dali_mm.sources.scenes.files.file_reader import FileReader
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.matrices import MATRIX_FORMS, POSE_WORDS, checked_pose, pose_in_form
from dali_mm.sources.scenes.files.numbers import (
    Line,
    comment_titles,
    is_number,
    is_whole,
    read_lines,
    read_numbers,
)
from dali_mm.sources.scenes.listing import Entry, Listing, build_listing, files_of

Numbered = Mapping[Any, str]
"""The paths of one kind of file, by frame number."""

_POSITION_TITLE = re.compile(r"(?:(?:t|p|pos|position|translation)(?:[_.](?:\w+_)?)?)?([xyz])", re.IGNORECASE)
_QUATERNION_TITLE = re.compile(r"(?:q|quat|quaternion|orientation)(?:[_.](?:\w+_)?)?([wxyz])", re.IGNORECASE)


def numbered(folder: Folder, pattern: str, subfolder: str = "") -> Numbered:
    """Returns ``folder.frames`` by their numbers."""
    return {int(number): path for number, path in folder.frames(pattern, subfolder).items()}


def list_numbered(folder: Folder, colours: Numbered, depths: Numbered, poses: Numbered) -> Listing:
    """Lists a scene that has one pose file for each frame.

    If the scene has any depth file, frames without one are left out. Otherwise the scene has no depth.
    """
    read_pose = FileReader(
        folder.path, poses.values(), lambda file: checked_pose(read_numbers(file), file), 16
    )
    folder.uncached_files += [path for path in poses.values() if not read_pose.cached(path)]
    kinds = {"colour": colours, "pose": poses}
    if depths:
        kinds["depth"] = depths

    def entry(number: int) -> Entry:
        colour, pose, *depth = files_of(folder, number, **kinds)
        return Entry(colour, depth[0] if depth else None, read_pose(pose), cached=read_pose.cached(pose))

    return build_listing(((number, number) for number in sorted({*colours, *depths, *poses})), entry)


def list_with_trajectory(
    folder: Folder, colours: Numbered, depths: Numbered, lines: Mapping[int, Line], form: str
) -> Listing:
    """Lists a scene whose poses are in one trajectory file.

    ``lines`` maps each frame number to the line with its pose, and ``form`` is a ``pose_form``.
    """
    kinds = {"colour": colours}
    if depths:
        kinds["depth"] = depths

    def entry(number: int) -> Entry:
        if number not in colours and number not in depths:
            raise DataError(f"{lines[number].where}: frame {number} has no files", Reason.UNPAIRED)
        colour, *depth = files_of(folder, number, **kinds)
        if number not in lines:
            raise DataError(
                f"{folder.path / colour}: the trajectory has no pose for this image", Reason.MISSING_FILE
            )
        return Entry(colour, depth[0] if depth else None, line_pose(lines[number], form))

    return build_listing(((number, number) for number in sorted({*colours, *depths, *lines})), entry)


def line_pose(line: Line, form: str) -> Any:
    """Returns the 4x4 pose in a line. Columns that ``form`` marks with ``_`` need not be numbers."""
    names = form.split()
    if form not in MATRIX_FORMS and len(names) == len(line.words):
        line = line._replace(
            words=["0" if name == "_" else word for name, word in zip(names, line.words, strict=True)]
        )
    return pose_in_form(line.numbers, form, line.where)


def read_trajectory(path: Path, *, has_matrices: bool = True) -> list[Line]:
    """Returns one ``Line`` for each pose in a trajectory file, skipping any header lines at its top.

    With ``has_matrices``, a matrix that is written over three or four lines is joined into one ``Line``.
    """
    lines = list(dropwhile(_is_title, read_lines(path)))
    if not lines:
        raise DataError(f"{path}: the file holds no numbers", Reason.BAD_FILE)
    lengths = [len(line.words) for line in lines]
    if not has_matrices or max(lengths) > 4:
        return lines
    # Redwood's logs have a line of three numbers above each matrix.
    header_lines = 1 if lengths[0] == 3 else 0
    height = 4 if header_lines or any(_is_last_row(line) for line in lines[3::4]) else 3
    block_lengths = [3] * header_lines + [4] * height
    for index, line in enumerate(lines):
        expected = block_lengths[index % len(block_lengths)]
        if len(line.words) != expected:
            raise DataError(
                f"{line.where}: expected {expected} numbers in this line of a pose matrix, "
                f"but found {len(line.words)}",
                Reason.BAD_FILE,
            )
    blocks = (lines[start : start + len(block_lengths)] for start in range(0, len(lines), len(block_lengths)))
    return [
        Line(
            block[0].where,
            [word for line in block[header_lines:] for word in line.words],
            int(block[0].words[0]) if header_lines and is_whole(block[0].words[0]) else None,
        )
        for block in blocks
    ]


def by_frame_number(lines: Sequence[Line], first: int = 0) -> dict[int, Line]:
    """Returns the lines of a trajectory by frame number, where the first frame has the number ``first``.

    The frame numbers that a log file states are used if it has them, because a log may leave frames out.
    Otherwise the lines are numbered consecutively.
    """
    by_number = {line.frame + first: line for line in lines if line.frame is not None}
    return (
        by_number
        if len(by_number) == len(lines) and min(by_number) == first
        else dict(enumerate(lines, first))
    )


def pose_form_from_header(path: Path) -> str | None:
    """Returns the ``pose_form`` given by the column titles in a file's header, or None if it has none.

    A comment may be any text, so it counts as titles only if it has one word for each column.
    """
    lines = read_lines(path)
    headers = [line.words for line in takewhile(_is_title, lines)]
    columns = len(lines[len(headers)].words) if len(lines) > len(headers) else 0
    headers += [words for words in reversed(comment_titles(path)) if len(words) == columns]
    for titles in headers:
        words = [_pose_word(title) for title in titles]
        if all(words.count(word) == 1 for word in POSE_WORDS):
            return " ".join(words)
    return None


def _pose_word(title: str) -> str:
    """Returns the word of a ``pose_form`` for a column's title, such as ``qw`` for ``q_RS_w``, or ``_``."""
    if match := _POSITION_TITLE.fullmatch(title):
        return f"t{match[1].lower()}"
    match = _QUATERNION_TITLE.fullmatch(title)
    return f"q{match[1].lower()}" if match else "_"


def pair_in_order(numbers: Sequence[int], lines: Sequence[Line], advice: str) -> dict[int, Line]:
    """Pairs the n-th line of a trajectory with the n-th frame number.

    Raises ``DataError``, ending with ``advice``, if the counts differ, because one missing line or frame
    would give every later frame the wrong pose.
    """
    if len(numbers) != len(lines):
        file = lines[0].where.removesuffix("[0]").rsplit(", line", 1)[0]
        raise DataError(f"{file} has {len(lines)} poses for {len(numbers)} frames; {advice}", Reason.BAD_FILE)
    return dict(zip(numbers, lines, strict=True))


def _is_title(line: Line) -> bool:
    return not any(map(is_number, line.words))


def _is_last_row(line: Line) -> bool:
    return all(map(is_number, line.words)) and line.numbers == [0, 0, 0, 1]
