"""Scenes in which a frame is numbered files: colour, depth, and its own pose or a row of a trajectory."""

from collections.abc import Mapping, Sequence
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from dali_mm.errors import DataError, Reason
from dali_mm.sources.matrices import MATRIX_FORMS, POSE_WORDS, checked_pose, pose_in_form
from dali_mm.sources.number_files import Line, is_number, is_whole, read_lines, read_numbers
from dali_mm.sources.scenes.folder import Folder
from dali_mm.sources.scenes.listing import Entry, Listing, file_reader, files_of, gather

Numbered = Mapping[Any, str]


def numbered(folder: Folder, pattern: str, inside: str = "") -> Numbered:
    """The files whose names match, by the number that stands at the pattern's ``#``."""
    found = folder.matching(pattern.replace("#", "([0-9]{1,18})"), inside)
    return {int(number): path for number, path in found.items()}


def list_numbered(folder: Folder, colours: Numbered, depths: Numbered, poses: Numbered) -> Listing:
    """A scene without any depth file has none; in any other, a frame needs its own."""
    read_pose = file_reader(folder, poses.values(), lambda file: checked_pose(read_numbers(file), file), 16)
    kinds = {"colour": colours, "pose": poses} | ({"depth": depths} if depths else {})

    def entry(number: int) -> Entry:
        colour, pose, *depth = files_of(folder, number, **kinds)
        return Entry(colour, next(iter(depth), None), read_pose(pose))

    return gather(((number, number) for number in sorted({*colours, *depths, *poses})), entry)


def list_along(
    folder: Folder, colours: Numbered, depths: Numbered, rows: Mapping[int, Line], form: str
) -> Listing:
    """``rows`` has the pose of each frame number."""
    kinds = {"colour": colours} | ({"depth": depths} if depths else {})

    def entry(number: int) -> Entry:
        if number not in colours and number not in depths:
            raise DataError(f"{rows[number].where}: frame {number} has no files", Reason.UNPAIRED)
        colour, *depth = files_of(folder, number, **kinds)
        if number not in rows:
            raise DataError(f"{folder.path / colour}: the trajectory has no pose for it", Reason.MISSING_FILE)
        return Entry(colour, next(iter(depth), None), line_pose(rows[number], form))

    return gather(((number, number) for number in sorted({*colours, *depths, *rows})), entry)


def line_pose(line: Line, form: str) -> Any:
    """Words that the form passes over need not be numbers."""
    names = form.split()
    if form not in MATRIX_FORMS and len(names) == len(line.words):
        line = line._replace(
            words=["0" if n == "_" else word for n, word in zip(names, line.words, strict=True)]
        )
    return pose_in_form(line.numbers, form, line.where)


def read_trajectory(path: Path, *, has_matrices: bool = True) -> list[Line]:
    """A line for each pose, whether the file gives it one or several. Titles above them are dropped."""
    lines = list(dropwhile(_is_title, read_lines(path)))
    if not lines:
        raise DataError(f"{path}: holds no numbers", Reason.BAD_FILE)
    lengths = [len(line.words) for line in lines]
    if not has_matrices or max(lengths) > 4:
        return lines
    # Redwood's logs have a line of three numbers above each matrix.
    skipped = lengths[0] == 3
    height = 4 if skipped or any(_is_last_row(line) for line in lines[3::4]) else 3
    pattern = [3] * skipped + [4] * height
    for index, line in enumerate(lines):
        if len(line.words) != pattern[index % len(pattern)]:
            raise DataError(f"{line.where}: the rows of its matrices are out of step", Reason.BAD_FILE)
    blocks = (lines[at : at + len(pattern)] for at in range(0, len(lines), len(pattern)))
    return [
        Line(
            block[0].where,
            [word for line in block[skipped:] for word in line.words],
            int(block[0].words[0]) if skipped and is_whole(block[0].words[0]) else None,
        )
        for block in blocks
    ]


def by_row(rows: Sequence[Line], first: int = 0) -> dict[int, Line]:
    """By the frame numbers that a log states, if it does, since it may leave frames out."""
    stated = {row.frame + first: row for row in rows if row.frame is not None}
    return stated if len(stated) == len(rows) and min(stated) == first else dict(enumerate(rows, first))


def titled_form(path: Path) -> str | None:
    """The order of a pose's numbers, if the file's columns are named."""
    for line in takewhile(_is_title, read_lines(path)):
        words = [{"x": "tx", "y": "ty", "z": "tz"}.get(word.lower(), word.lower()) for word in line.words]
        if all(words.count(word) == 1 for word in POSE_WORDS):
            return " ".join(word if word in POSE_WORDS else "_" for word in words)
    return None


def in_order(numbers: Sequence[int], rows: Sequence[Line], advice: str) -> dict[int, Line]:
    """The n-th row for the n-th frame. With one of either missing, all later poses would be wrong."""
    if len(numbers) != len(rows):
        file = rows[0].where.removesuffix("[0]").rsplit(", line", 1)[0]
        raise DataError(f"{file} has {len(rows)} poses for {len(numbers)} frames; {advice}", Reason.BAD_FILE)
    return dict(zip(numbers, rows, strict=True))


def _is_title(line: Line) -> bool:
    return not any(map(is_number, line.words))


def _is_last_row(line: Line) -> bool:
    return all(map(is_number, line.words)) and line.numbers == [0, 0, 0, 1]
