"""Reads the numbers under a key of a JSON or NPZ file, or of a text file of lines ``key: numbers``."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Error, Reason
from dali_mm.geometry.camera import Floats
from dali_mm.storage.files import open_blob, read_text
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import parse_json

_KEYED_LINE = re.compile(r"^[ \t]*(\w+)[ \t]*:(.*)", re.MULTILINE)


class KeyedFile:
    """The content of a JSON or NPZ file."""

    def __init__(self, path: Path, content: Any) -> None:
        self._path, self._content = path, content

    @property
    def top_keys(self) -> list[str]:
        """The keys at the top level of the file."""
        return list(self._content) if isinstance(self._content, Mapping) else []

    def numbers(self, key: str) -> Floats:
        """Returns the array under a key. Raises ``DataError`` if there is none.

        In JSON, ``a.b`` is the key ``b`` inside ``a``. If ``a`` is a list, the values of ``b`` in all its
        entries are stacked.
        """
        if archive := getattr(self._content, "zip", None):
            # Only this array is read, since such a file may also hold gigabytes of annotations.
            size = sum(member.file_size for member in archive.infolist() if member.filename == f"{key}.npy")
            Limit.ROW_BYTES.check(size, f"{self._path}, {key}", "bytes, unpacked")
        value = self._lookup(self._content, key, key)
        try:
            return np.array(value, np.float64)
        except (TypeError, ValueError, OverflowError):
            raise DataError(f"{self._path}: {key!r} is not an array of numbers", Reason.BAD_FILE) from None

    def stacked(self, keys: Sequence[str]) -> Floats:
        """Returns the numbers under several keys side by side, along a new last axis."""
        arrays = [self.numbers(key) for key in keys]
        if len({array.shape for array in arrays}) > 1:
            raise DataError(f"{self._path}: the arrays {', '.join(keys)} differ in shape", Reason.BAD_FILE)
        return np.stack(arrays, axis=-1)

    def _lookup(self, value: Any, rest: str, key: str) -> Any:
        if isinstance(value, list) and value and all(isinstance(entry, Mapping) for entry in value):
            return [self._lookup(entry, rest, key) for entry in value]
        names = list(value) if isinstance(value, Mapping) else []
        if rest in names:
            return value[rest]
        first, _, rest = rest.partition(".")
        if first not in names:
            raise DataError(
                f"{self._path}: there is no key {key!r}, only {', '.join(names) or 'values':.200}",
                Reason.BAD_FILE,
            )
        return self._lookup(value[first], rest, key)


@contextmanager
def open_keyed(path: Path) -> Iterator[KeyedFile]:
    """Opens an NPZ archive, JSON or lines of ``key: numbers``, whatever the suffix. Pickles are refused."""
    with open_blob(Blob(str(path))) as file:
        if file.read(2) != b"PK":
            text = read_text(path)
            lines = {key: words.split() for key, words in _KEYED_LINE.findall(text.replace("\r", "\n"))}
            is_json = text.lstrip().startswith(("{", "[")) or not lines
            yield KeyedFile(path, parse_json(text, path, Reason.BAD_FILE) if is_json else lines)
            return
        file.seek(0)
        try:
            yield KeyedFile(path, np.load(file, allow_pickle=False))
        except Error:
            raise
        except Exception as error:  # NumPy and zipfile raise many types for a damaged file.
            cause = "it holds a pickle" if "pickle" in str(error) else error
            raise DataError(f"{path}: cannot be read as arrays: {cause}", Reason.BAD_FILE) from error
