"""Small files of numbers, as people save them: text with any usual separator, NumPy arrays and JSON."""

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
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")


class Line(NamedTuple):
    where: str
    """Its file and number."""
    words: list[str]
    frame: int | None = None
    """Where the file says which frame it is for."""

    @property
    def numbers(self) -> list[float]:
        return [_number(word, self.where) for word in self.words]


def read_lines(path: str | Path) -> list[Line]:
    """Those that hold anything but a comment. Each of an array's first axis is a line."""
    if str(path).lower().endswith(".npy"):
        with arrays_in(path) as array:
            rows = np.asarray(array, np.float64).reshape(len(array), -1).tolist()
        return [Line(f"{path}[{index}]", list(map(repr, row))) for index, row in enumerate(rows)]
    texts = [_COMMENT.sub("", text) for text in _WINDOWS_NOT_FINITE.sub("nan", read_text(path)).splitlines()]
    # Commas between digits are decimal if no number has a point and something else parts the numbers.
    if not any("." in text or "[" in text for text in texts) and any(
        re.search(r"\d,\d+([eE][-+]?\d+)?\"?[ ;\t]+\"?[-+\u2212]?\d", text) for text in texts
    ):
        texts = [_DECIMAL_COMMA.sub(".", text) for text in texts]
    for number, text in enumerate(texts, 1):
        if found := _IN_BRACKETS.search(text):
            raise DataError(
                f"{path}, line {number}: is {found[0]} negative? Write it without brackets", Reason.BAD_FILE
            )
    split = enumerate((text.translate(_SEPARATORS).split() for text in texts), 1)
    return [Line(f"{path}, line {number}", words) for number, words in split if words]


def read_numbers(path: str | Path) -> list[float]:
    return [_number(word, str(path)) for line in read_lines(path) for word in line.words]


def is_whole(word: str) -> bool:
    return word.isdecimal() and len(word) <= 18


def is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def read_json(path: str | Path) -> Any:
    return parse_json(read_text(path), path, Reason.BAD_FILE)


def number_in(entries: Mapping[str, Any], key: str, where: str, default: float | None = None) -> float:
    value = default if entries.get(key) is None else entries[key]
    if isinstance(value, bool) or not is_number(str(value)) or not math.isfinite(float(str(value))):
        raise DataError(f"{where}: {key!r} must be a number, not {value!r:.40}", Reason.BAD_FILE)
    return float(str(value))


@contextmanager
def arrays_in(path: str | Path) -> Iterator[Any]:
    """What ``numpy.load`` gives. Pickles are refused, and so is an array that the block asks for in vain."""
    try:
        arrays = np.load(io.BytesIO(read_blob(Blob(str(path)))), allow_pickle=False)
        if archive := getattr(arrays, "zip", None):
            Limit.ROW_BYTES.check(sum(one.file_size for one in archive.infolist()), path, "bytes, unpacked")
        yield arrays
    except Error:
        raise
    except Exception as error:  # NumPy and zipfile raise many types for a damaged file.
        cause = "it holds a pickle, or is not NumPy's" if "pickle" in str(error) else error
        raise DataError(f"{path}: cannot be read as arrays: {cause}", Reason.BAD_FILE) from error


def _number(word: str, where: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise DataError(f"{where}: {word!r:.30} is not a number", Reason.BAD_FILE) from None
