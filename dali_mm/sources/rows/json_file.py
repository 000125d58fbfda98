"""Reads JSON Lines and JSON arrays through an index of the byte offset at which each row starts."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.errors import DataError
from dali_mm.sources.rows.starts import cached_for_file
from dali_mm.sources.rows.stray_quotes import StrayQuotes, position_of
from dali_mm.storage.files import is_utf16, open_blob, read_blob
from dali_mm.storage.locations import Location, stamp_of
from dali_mm.util.compiled import kernel
from dali_mm.util.limits import Limit
from dali_mm.util.parsing import parse_json

_CHUNK_BYTES = _END_BYTES = 1 << 20
_SPACE, _TAB, _RETURN, _NEWLINE, _QUOTE, _BACKSLASH, _COMMA, _COLON = b' \t\r\n"\\,:'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


class JsonFile:
    """A file of JSON Lines, of one JSON array, or of consecutive JSON objects. The contents decide which."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self._blob = Blob(str(path))
        stamp = stamp_of(path)
        size = stamp[0]
        with open_blob(self._blob) as file:
            head = file.read(_END_BYTES)
            file.seek(max(0, size - _END_BYTES))
            tail = file.read()
        if is_utf16(head):
            raise DataError(f"{path}: the file is UTF-16; save it as UTF-8")
        self._first_byte = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        # JSON Lines are split at line ends, so that a damaged line loses only its own row.
        # Other files are split by matching brackets.
        first_line = (head[self._first_byte :].lstrip().splitlines() or [b""])[0].rstrip()
        last_line = (tail.rstrip().splitlines() or [b""])[-1]
        self._is_lines = _is_whole_row(last_line) or not (first_line.startswith(b"[") or first_line == b"{")
        self._is_array = not self._is_lines and first_line.startswith(b"[")
        self._holds_strings = head[self._first_byte :].lstrip().removeprefix(b"[").lstrip().startswith(b'"')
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
        state = np.zeros(4, np.int64)
        offsets = np.empty(_CHUNK_BYTES, np.int64)
        faults = np.empty((0 if self._is_lines else _CHUNK_BYTES, 2), np.int32)
        quotes = StrayQuotes(self._blob, self._holds_strings)
        with open_blob(self._blob) as file:
            offset = last_start = file.seek(self._first_byte)
            rows = 0
            while chunk := file.read(_CHUNK_BYTES):
                data = np.frombuffer(chunk, np.uint8)
                if self._is_lines:
                    count = _find_lines(data, state, offsets)
                else:
                    count, fault_count = _find_values(data, int(self._is_array), state, offsets, faults)
                    quotes.check(chunk, offset, faults[:fault_count].tolist(), rows)
                rows += count
                last_start = offset + int(offsets[count - 1]) if count else last_start
                # In an array, one of the offsets is that of the closing bracket.
                Limit.INDEX_ENTRIES.check(rows - 1 if self._is_array else rows, self.path, "rows or more")
                yield offsets[:count] + offset
                offset += len(chunk)
        depth, in_string, _, closed = state.tolist()
        if not self._is_lines and (depth or in_string in (1, 2) or closed > 1):
            quotes.check_last(rows)
            raise DataError(
                f"{self.path}: not valid JSON: it is cut short, or its brackets do not match; "
                f"no row can be told apart after {position_of(self._blob, last_start)}"
            )
        if not self._is_array:
            yield np.array([offset])


def _is_whole_row(line: bytes) -> bool:
    try:
        return line.startswith(b"{") and isinstance(parse_json(line, "a line"), dict)
    except DataError:
        return False


@kernel
def _find_lines(data: NDArray[np.uint8], state: NDArray[np.int64], offsets: NDArray[np.int64]) -> int:
    """Writes the offset of each non-blank line into ``offsets``, and returns how many there are.

    ``state[0]`` is 1 while a line is open, and carries over to the next chunk.
    """
    count, in_line = 0, state[0]
    for offset in range(len(data)):
        if data[offset] == _NEWLINE or data[offset] == _RETURN:
            in_line = 0
        elif not in_line and data[offset] != _SPACE and data[offset] != _TAB:
            offsets[count] = offset
            in_line = 1
            count += 1
    state[0] = in_line
    return count


@kernel
def _find_values(
    data: NDArray[np.uint8],
    level: int,
    state: NDArray[np.int64],
    offsets: NDArray[np.int64],
    faults: NDArray[np.int32],
) -> tuple[int, int]:
    """Writes the offset of each value at bracket depth ``level`` into ``offsets``.

    The offset of the bracket that closes the enclosing array is written too. For each line end in a string,
    and each byte that cannot follow the string before it, ``faults`` gets the byte's offset and the number of
    offsets so far. Returns the numbers of offsets and of faults.

    ``state`` carries four numbers over to the next chunk. The first is the bracket depth. The second is 1
    inside a string, 2 after a backslash in a string and 3 just after a string. The third is 1 while a value
    is open. The fourth is 1 once the array has closed, and 2 if anything follows it.
    """
    count = fault_count = 0
    depth, in_string, in_value, closed = state[0], state[1], state[2], state[3]
    for offset in range(len(data)):
        byte = data[offset]
        is_fault = byte == _NEWLINE and in_string == 1
        if in_string == 3 and byte > _SPACE:
            in_string = 0
            is_fault = byte not in (_COMMA, _COLON, _CLOSE_LIST, _CLOSE_OBJECT)
        if is_fault:
            faults[fault_count, 0], faults[fault_count, 1] = offset, count
            fault_count += 1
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
    return count, fault_count
