"""Reads small files of numbers: text with any common separator, NumPy arrays and JSON."""

import io
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Error, Reason
from dali_mm.storage.files import read_blob, read_text
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import parse_json

_COMMENT = re.compile(r"(?:^|\s)(?:#|//|%).*")
_SEPARATORS = str.maketrans(',;[]()"\u2212', "       -")
_WINDOWS_NOT_FINITE = re.compile(r"[-+]?(1\.#(INF|IND|QNAN|SNAN)\d*|nan\(\w+\))", re.IGNORECASE)
_IN_BRACKETS = re.compile(r"\(\d*\.\d+\)")
_UNIT = re.compile(r"\[[^\],]{0,12}\]|\([^),]{0,12}\)")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")


class Line(NamedTuple):
    """One line of a file of numbers, split into words."""

    where: str
    """The file and the line number, for error messages."""
    words: list[str]
    frame: int | None = None
    """The number of the frame that the line describes, if the file states it."""

    @property
    def numbers(self) -> list[float]:
        """Returns the words as numbers, or raises ``DataError`` if one of them is not a number."""
        return [_number(word, self.where) for word in self.words]


def read_lines(path: str | Path) -> list[Line]:
    """Returns the lines of a file, without comments and empty lines.

    In a ``.npy`` file, each entry along the array's first axis counts as one line.
    """
    if str(path).lower().endswith(".npy"):
        with arrays_in(path) as array:
            return array_lines(str(path), array)
    texts = [_COMMENT.sub("", text) for text in _WINDOWS_NOT_FINITE.sub("nan", read_text(path)).splitlines()]
    # A comma between digits is a decimal comma if the file has no decimal point or square bracket, and
    # another character separates the numbers.
    if not any("." in text or "[" in text for text in texts) and any(
        re.search(r"\d,\d+([eE][-+]?\d+)?\"?[ ;\t]+\"?[-+\u2212]?\d", text) for text in texts
    ):
        texts = [_DECIMAL_COMMA.sub(".", text) for text in texts]
    for number, text in enumerate(texts, 1):
        if bracketed := _IN_BRACKETS.search(text):
            raise DataError(
                f"{path}, line {number}: is {bracketed[0]} negative? Write it without brackets",
                Reason.BAD_FILE,
            )
    words_by_line = enumerate((text.translate(_SEPARATORS).split() for text in texts), 1)
    return [Line(f"{path}, line {number}", words) for number, words in words_by_line if words]


def array_lines(name: str, array: Any) -> list[Line]:
    """Returns a line for each entry along an array's first axis. Raises ``DataError`` if there is none."""
    values = np.asarray(array, np.float64)
    if not values.ndim or not values.size:
        raise DataError(f"{name}: holds no rows of numbers", Reason.BAD_FILE)
    rows = values.reshape(len(values), -1).tolist()
    return [Line(f"{name}[{index}]", list(map(repr, row))) for index, row in enumerate(rows)]


def comment_titles(path: str | Path) -> list[list[str]]:
    """Returns the words of each comment above a text file's first number, which may be column titles.

    A label such as ``Columns:`` and units such as ``[m]`` are left out.
    """
    titles = []
    for text in [] if str(path).lower().endswith(".npy") else read_text(path).splitlines():
        data = _COMMENT.sub("", text)
        if any(map(is_number, data.translate(_SEPARATORS).split())):
            break
        comment = _UNIT.sub("", text[len(data) :].lstrip("#/% \t").rpartition(":")[2])
        if words := comment.translate(_SEPARATORS).split():
            titles.append(words)
    return titles


def read_numbers(path: str | Path) -> list[float]:
    """Returns all the numbers in a text or ``.npy`` file as one flat list."""
    return [_number(word, str(path)) for line in read_lines(path) for word in line.words]


def is_whole(word: str) -> bool:
    """Returns whether ``word`` is a whole number without a sign, of at most 18 digits."""
    return word.isdecimal() and len(word) <= 18


def is_number(word: str) -> bool:
    """Returns whether ``float`` can parse ``word``."""
    try:
        float(word)
    except ValueError:
        return False
    return True


def read_json(path: str | Path) -> Any:
    """Returns the parsed content of a JSON file, or raises ``DataError`` if it is not valid JSON."""
    return parse_json(read_text(path), path, Reason.BAD_FILE)


def number_in(entries: Mapping[str, Any], key: str, where: str, default: float | None = None) -> float:
    """Returns ``entries[key]`` as a finite number, using ``default`` if the key is missing or null.

    Raises ``DataError`` if the result is not a finite number.
    """
    value = default if entries.get(key) is None else entries[key]
    if isinstance(value, bool) or not is_number(str(value)) or not math.isfinite(float(str(value))):
        raise DataError(f"{where}: {key!r} must be a number, not {value!r:.40}", Reason.BAD_FILE)
    return float(str(value))


@contextmanager
def arrays_in(path: str | Path) -> Iterator[Any]:
    """Yields what ``numpy.load`` returns for a file. Pickles are refused.

    An exception inside the ``with`` block, such as that for a missing array, also becomes a ``DataError``.
    """
    try:
        arrays = np.load(io.BytesIO(read_blob(Blob(str(path)))), allow_pickle=False)
        if archive := getattr(arrays, "zip", None):
            Limit.ROW_BYTES.check(
                sum(member.file_size for member in archive.infolist()), path, "bytes, unpacked"
            )
        yield arrays
    except Error:
        raise
    except Exception as error:  # NumPy and zipfile raise many types for a damaged file.
        cause = "it holds a pickle, or is not a NumPy file" if "pickle" in str(error) else error
        raise DataError(f"{path}: cannot be read as arrays: {cause}", Reason.BAD_FILE) from error


def _number(word: str, where: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise DataError(f"{where}: {word!r:.30} is not a number", Reason.BAD_FILE) from None
