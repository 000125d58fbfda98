"""Reads JSON Lines and JSON arrays through an index of the byte offset at which each row starts."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.errors import DataError
from dali_mm.sources.rows.file_caches import cached_for_file
from dali_mm.storage.files import open_blob, read_blob, read_text
from dali_mm.storage.locations import Location, stamp_of
from dali_mm.util.compiled import kernel
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import check_nesting, parse_json

_CHUNK_BYTES = _END_BYTES = 1 << 20
_NOT_BETWEEN_VALUES = re.compile(r"[^\s,]")
_SPACE, _NEWLINE, _QUOTE, _BACKSLASH, _COMMA, _COLON = b' \n"\\,:'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


class JsonFile:
    """A file of JSON Lines, of one JSON array, or of consecutive JSON objects. The contents decide which."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._blob, stamp = Blob(str(path)), stamp_of(path)
        if json.detect_encoding(read_blob(self._blob, 0, 4)) in ("utf-16", "utf-32"):
            self._blob = Blob(str(path), read_text(path).encode())  # Rows are found by their bytes in UTF-8.
        with open_blob(self._blob) as file:
            head = file.read(_END_BYTES)
            file.seek(max(0, file.seek(0, io.SEEK_END) - _END_BYTES))
            tail = file.read()
        self._first_byte = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        # JSON Lines are split at line ends, so that a damaged line loses only its own row.
        # Other files are split by matching brackets.
        first_line = (head[self._first_byte :].lstrip().splitlines() or [b""])[0].rstrip()
        last_line = (tail.rstrip().splitlines() or [b""])[-1]
        self._is_lines = _is_whole_row(last_line) or not (first_line.startswith(b"[") or first_line == b"{")
        self._is_array = not self._is_lines and first_line.startswith(b"[")
        self._starts = cached_for_file(path, stamp, self._scan)
        self.blocks: Sequence[int] = [len(self._starts) - 1]

    def row(self, number: int) -> Any:
        """Reads and parses the row with this number."""
        start, end = self._starts[number : number + 2].tolist()
        Limit.ROW_BYTES.check(end - start, "the row", "bytes")
        return parse_json(read_blob(self._blob, start, end - start).rstrip().removesuffix(b","), "the row")

    def offset_of(self, number: int) -> int:
        """Returns the offset of the first byte of the row with this number."""
        return int(self._starts[number])

    def _scan(self) -> Iterator[NDArray[np.int64]]:
        """Yields the start offset of each row, in chunks, followed by the end offset of the last row."""
        rows = -1
        with open_blob(self._blob) as file:
            file.seek(self._first_byte)
            chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
            for offsets in (_line_starts if self._is_lines else self._value_starts)(chunks):
                Limit.INDEX_ENTRIES.check(rows := rows + len(offsets), self.path, "rows or more")
                yield offsets + self._first_byte

    def _value_starts(self, chunks: Iterator[bytes]) -> Iterator[NDArray[np.int64]]:
        state, offsets, start = np.zeros(4, np.int64), np.empty(_CHUNK_BYTES, np.int64), 0
        for chunk in chunks:
            if (
                count := _find_values(np.frombuffer(chunk, np.uint8), int(self._is_array), state, offsets)
            ) < 0:
                raise self._syntax_error()
            yield offsets[:count] + start
            start += len(chunk)
        depth, in_string, _, closed = state.tolist()
        if depth or in_string in (1, 2) or closed > 1:
            raise self._syntax_error()
        if not self._is_array:  # An array ends at its closing bracket.
            yield np.array([start])

    def _syntax_error(self) -> DataError:
        """Returns the parser's own account of why the rows cannot be told apart."""
        check_nesting(text := read_text(self.path), self.path)
        decoder, end = json.JSONDecoder(object_pairs_hook=len), 0
        try:
            while value := _NOT_BETWEEN_VALUES.search(text, end):
                _, end = decoder.raw_decode(text, value.start())
        except ValueError as error:
            return DataError(f"{self.path}: not valid JSON, or cut short: {error}")
        return DataError(f"{self.path}: not valid JSON: more follows the end of its array")


def _is_whole_row(line: bytes) -> bool:
    try:
        return line.startswith(b"{") and isinstance(parse_json(line, "a line"), dict)
    except DataError:
        return False


def _line_starts(chunks: Iterator[bytes]) -> Iterator[NDArray[np.int64]]:
    """Yields the offset of each line that is not blank, and then that of the end."""
    start, is_in_row = 0, False
    for chunk in chunks:
        lines = chunk.splitlines(keepends=True)
        has_text = ~np.fromiter(map(bytes.isspace, lines), bool)
        offsets = np.cumsum([start, *map(len, lines)])[:-1][has_text]
        yield offsets[1:] if is_in_row and has_text[0] else offsets
        is_in_row = chunk[-1:] not in b"\r\n" and (has_text[-1] or (is_in_row and len(lines) == 1))
        start += len(chunk)
    yield np.array([start])


@kernel
def _find_values(
    data: NDArray[np.uint8], level: int, state: NDArray[np.int64], offsets: NDArray[np.int64]
) -> int:
    """Writes the offset of each value at bracket depth ``level`` into ``offsets``, and returns their number.

    The offset of the bracket that closes the enclosing array is written too. It returns -1 at a line end in a
    string, or a byte that cannot follow one, because a stray quote can hide the borders between rows.

    ``state`` carries four numbers over to the next chunk. The first is the bracket depth. The second is 1
    inside a string, 2 after a backslash in a string and 3 just after a string. The third is 1 while a value
    is open. The fourth is 1 once the array has closed, and 2 if anything follows it.
    """
    count = 0
    depth, in_string, in_value, closed = state[0], state[1], state[2], state[3]
    for offset in range(len(data)):
        byte = data[offset]
        if byte == _NEWLINE and in_string == 1:
            return -1
        if in_string == 3 and byte > _SPACE:
            in_string = 0
            if byte not in (_COMMA, _COLON, _CLOSE_LIST, _CLOSE_OBJECT):
                return -1
        if in_string:
            if in_string == 2:
                in_string = 1
            elif byte == _BACKSLASH:
                in_string = 2
            elif byte == _QUOTE:
                in_string = 3
        elif byte <= _SPACE:
            continue
        elif closed:
            closed = 2
        elif byte in (_CLOSE_LIST, _CLOSE_OBJECT):
            depth -= 1
            if depth == level:
                in_value = 0
            elif depth < level:
                offsets[count] = offset
                closed = 1
                count += 1
        elif depth == level and byte == _COMMA:
            in_value = 0
        else:
            if depth == level and not in_value:
                offsets[count] = offset
                in_value = 1
                count += 1
            in_string = 1 if byte == _QUOTE else 0
            if byte in (_OPEN_LIST, _OPEN_OBJECT):
                depth += 1
    state[0], state[1], state[2], state[3] = depth, in_string, in_value, closed
    return count
