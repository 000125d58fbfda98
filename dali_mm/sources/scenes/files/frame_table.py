"""Reads tables whose rows start with, or otherwise hold, the number of their frame and of their camera."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import dropwhile

from dali_mm.errors import DataError, Reason
from dali_mm.sources.scenes.files.matrices import MATRIX_FORMS
from dali_mm.sources.scenes.files.numbers import Line, is_number

FrameKey = Decimal | str
"""What identifies a frame or a camera. Numbers are compared by value, so ``007`` equals ``7.0``."""

_OTHER_COLUMNS = ("frame", "camera", "_")


def frame_key(word: str) -> FrameKey:
    """Returns the key of a word in a table, or of the part of a file's name that identifies its frame."""
    is_plain_number = is_number(word) and "_" not in word and abs(float(word)) < 1e30
    return Decimal(word) if is_plain_number else word


class RowForm:
    """The meaning of each column of a table, written as words such as ``frame camera matrix``.

    ``frame`` and ``camera`` identify the row, and ``_`` is any column to ignore. ``matrix`` and
    ``matrix_by_columns`` stand for all the columns that the other words leave. Any other word names a value.
    """

    def __init__(self, form: str, subject: str = "pose") -> None:
        """``subject`` says what a row holds, for error messages."""
        self._form, self._words, self._subject = form, form.split(), subject
        self.has_frames, self.has_cameras = "frame" in self._words, "camera" in self._words
        self.value_words = [word for word in self._words if word not in _OTHER_COLUMNS]

    def with_titles(self, titles: str | None) -> "RowForm":
        """Returns the form that a file's own column titles give, if it has any.

        Such titles name only values, so this form's ``frame`` and ``camera`` columns are kept.
        """
        if titles is None:
            return self
        words = titles.split()
        for position, word in enumerate(self._words):
            if word in ("frame", "camera") and words[position : position + 1] == ["_"]:
                words[position] = word
        return RowForm(" ".join(words))

    def values(self, line: Line) -> Line:
        """Returns the line with only its values. Raises ``DataError`` if its length does not fit the form."""
        columns = zip(self._titles(line), line.words, strict=True)
        return line._replace(words=[word for title, word in columns if title not in _OTHER_COLUMNS])

    def of_camera(self, lines: Sequence[Line], camera: int | str | None) -> list[Line]:
        """Returns the rows of one camera, without any titles above them.

        ``camera`` may be None if the table has only one camera.
        """
        if not (self.has_frames or self.has_cameras):
            return list(lines)
        rows = list(dropwhile(self._is_title, lines)) or list(lines)
        if not (self.has_cameras and rows):
            return rows
        keys = [self._key(row, "camera") for row in rows]
        wanted = keys[0] if camera is None else frame_key(str(camera))
        if wanted not in keys or (camera is None and len(set(keys)) > 1):
            names = ", ".join(map(str, dict.fromkeys(keys)))
            raise DataError(
                f"{rows[0].where}: the table has the cameras {names:.80}; set `camera` to one of them",
                Reason.BAD_FILE,
            )
        return [row for row, key in zip(rows, keys, strict=True) if key == wanted]

    def by_frame(self, rows: Sequence[Line]) -> dict[FrameKey, Line]:
        """Returns the rows by their ``frame`` column. Raises ``DataError`` if a frame has several."""
        by_key: dict[FrameKey, Line] = {}
        for row in rows:
            key = self._key(row, "frame")
            if by_key.setdefault(key, row).words != row.words:
                raise DataError(
                    f"{row.where}: frame {key!s:.40} has a second row. If the table holds several cameras, "
                    "name their column with the word `camera`",
                    Reason.BAD_FILE,
                )
        return by_key

    def _titles(self, line: Line) -> list[str]:
        """Returns the form's word for each column of a line."""
        matrix_length = len(line.words) - len(self._words) + 1
        titles = [
            title for word in self._words for title in [word] * (matrix_length if word in MATRIX_FORMS else 1)
        ]
        if len(titles) != len(line.words):
            raise DataError(
                f"{line.where}: {len(line.words)} numbers, where a {self._subject} is `{self._form}`",
                Reason.BAD_FILE,
            )
        return titles

    def _key(self, line: Line, title: str) -> FrameKey:
        return frame_key(line.words[self._titles(line).index(title)])

    def _is_title(self, line: Line) -> bool:
        try:
            return not all(map(is_number, self.values(line).words))
        except DataError:
            return True
