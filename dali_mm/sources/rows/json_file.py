"""JSON Lines and JSON arrays, read through an index of the byte at which each row starts."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.errors import DataError
from dali_mm.sources.rows.starts import row_starts
from dali_mm.storage.files import is_utf16, open_blob, read_blob
from dali_mm.storage.locations import Location, stamp_of
from dali_mm.util.compiled import kernel
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import parse_json

_CHUNK_BYTES = _END_BYTES = 1 << 20
_SPACE, _TAB, _RETURN, _NEWLINE, _QUOTE, _BACKSLASH, _COMMA = b' \t\r\n"\\,'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


class JsonFile:
    def __init__(self, path: Location) -> None:
        self.path = path
        self._blob = Blob(str(path))
        size, *_ = stamp = stamp_of(path)
        with open_blob(self._blob) as file:
            head, _, tail = file.read(_END_BYTES), file.seek(max(0, size - _END_BYTES)), file.read()
        if is_utf16(head):
            raise DataError(f"{path}: the file is UTF-16; save it as UTF-8")
        self._first_byte = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        # Lines are split by line, so that a damaged one costs only itself. The rest is split by brackets.
        first = (head[self._first_byte :].lstrip().splitlines() or [b""])[0].rstrip()
        last = (tail.rstrip().splitlines() or [b""])[-1]
        self._is_lines = _is_whole_row(last) or not (first.startswith(b"[") or first == b"{")
        self._is_array = not self._is_lines and first.startswith(b"[")
        self._starts = row_starts(path, stamp, self._scan)
        self.blocks: Sequence[int] = [len(self._starts) - 1]

    def row(self, number: int) -> Any:
        start, end = self._starts[number : number + 2].tolist()
        Limit.ROW_BYTES.check(end - start, "the row", "bytes")
        return parse_json(read_blob(self._blob, start, end - start).rstrip().removesuffix(b","), "the row")

    def _scan(self) -> Iterator[NDArray[np.int64]]:
        """Each row's start, and last the end of the last row."""
        state, found = np.zeros(4, np.int64), np.empty(_CHUNK_BYTES, np.int64)
        with open_blob(self._blob) as file:
            offset, rows = file.seek(self._first_byte), 0
            while chunk := file.read(_CHUNK_BYTES):
                data = np.frombuffer(chunk, np.uint8)
                if self._is_lines:
                    count = _find_lines(data, state, found)
                else:
                    count = _find_values(data, int(self._is_array), state, found)
                Limit.INDEX_ENTRIES.check((rows := rows + count) - self._is_array, self.path, "rows or more")
                yield found[:count] + offset
                offset += len(chunk)
        depth, in_string, _, closed = state.tolist()
        if not self._is_lines and (depth or in_string or closed > 1):
            raise DataError(f"{self.path}: not valid JSON: it is cut short, or its brackets do not match")
        if not self._is_array:
            yield np.array([offset])


def _is_whole_row(line: bytes) -> bool:
    try:
        return line.startswith(b"{") and isinstance(parse_json(line, "a line"), dict)
    except DataError:
        return False


@kernel
def _find_lines(data: NDArray[np.uint8], state: NDArray[np.int64], found: NDArray[np.int64]) -> int:
    """Writes where each line that is not blank begins. ``state`` carries over to the next chunk."""
    count, in_line = 0, state[0]
    for at in range(len(data)):
        if data[at] == _NEWLINE or data[at] == _RETURN:
            in_line = 0
        elif not in_line and data[at] != _SPACE and data[at] != _TAB:
            found[count], in_line = at, 1
            count += 1
    state[0] = in_line
    return count


@kernel
def _find_values(
    data: NDArray[np.uint8], level: int, state: NDArray[np.int64], found: NDArray[np.int64]
) -> int:
    """Writes where each value inside ``level`` brackets begins, and where the array around them closes.

    ``state`` holds the depth, 1 inside a string and 2 after a backslash there, whether a value is open, and
    1 once the array has closed or 2 if more follows it.
    """
    count = 0
    depth, in_string, in_value, closed = state[0], state[1], state[2], state[3]
    for at in range(len(data)):
        byte = data[at]
        if in_string:
            in_string = 1 if in_string == 2 else 2 if byte == _BACKSLASH else 0 if byte == _QUOTE else 1
        elif byte <= _SPACE:
            continue
        elif closed:
            closed = 2
        elif byte in (_CLOSE_LIST, _CLOSE_OBJECT):
            depth -= 1
            if depth == level:
                in_value = 0
            elif depth < level:
                found[count], closed = at, 1
                count += 1
        elif depth == level and byte == _COMMA:
            in_value = 0
        else:
            if depth == level and not in_value:
                found[count], in_value = at, 1
                count += 1
            in_string = 1 if byte == _QUOTE else 0
            depth += byte in (_OPEN_LIST, _OPEN_OBJECT)
    state[0], state[1], state[2], state[3] = depth, in_string, in_value, closed
    return count
