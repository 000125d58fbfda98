"""Reads TensorDict's memmap folders with only NumPy and JSON. The files are mapped read-only."""

import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.notice import Notice
from dali_mm.errors import DataError, Reason
from dali_mm.sources.scenes.files.numbers import read_json
from dali_mm.storage.mapping import mapped_bytes
from dali_mm.util.limits import Limit
from dali_mm.util.seeds import digest

META = "meta.json"
"""The file in which TensorDict lists the fields of a store."""
_SAMPLED_BYTES = 1 << 12
_MAX_DEPTH = 8


class Store:
    """A TensorDict memmap folder as a table of rows."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.notices: list[Notice] = []
        self._fields = dict(_open_fields(folder, "", self.notices))
        counts = {name: len(values) for name, values in self._fields.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            cause = f"all fields must have the same number of rows, at least 1, but they have {counts}"
            raise DataError(f"{folder / META}: {cause}", Reason.BAD_FILE)
        self.blocks = [max(counts.values())]
        Limit.INDEX_ENTRIES.check(len(self), folder, "rows")
        self.fingerprint = (
            f"{digest(*(_fingerprint_parts(*field) for field in sorted(self._fields.items()))):016x}"
        )

    def __len__(self) -> int:
        """Returns the number of rows."""
        return self.blocks[0]

    @contextmanager
    def row(self, number: int) -> Iterator[Mapping[str, Any]]:
        """Yields the row's fields by name. A ``DataError`` in the block gains the folder's name."""
        try:
            yield {name: values[number] for name, values in self._fields.items()}
        except DataError as error:
            raise DataError(f"{self._folder}: {error}", error.reason) from None


def _open_fields(folder: Path, prefix: str, notices: list[Notice]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields the name and the array of each field. The fields of a subfolder are named ``outer.inner``.

    Entries that are not tensors are skipped, because TensorDict stores them as pickles.
    """
    if not isinstance(entries := read_json(folder / META), dict):
        raise DataError(f"{folder / META}: not a JSON object", Reason.BAD_FILE)
    for name, entry in entries.items():
        if not isinstance(entry, dict) or not entry.keys() & {"type", "dtype", "shape"}:
            continue
        if "/" in name or name == ".." or prefix.count(".") > _MAX_DEPTH:
            raise DataError(f"{folder / META}: field {name!r} lies outside the store", Reason.BAD_FILE)
        if entry.get("type") == "TensorDict":
            yield from _open_fields(folder / name, f"{prefix}{name}.", notices)
        elif entry.get("dtype") == "torch.bfloat16":
            message = f"{folder / META}: field {name!r} is left out, since NumPy has no bfloat16."
            notices.append(Notice(f"unread key {name!r}", message))
        elif "type" not in entry:
            yield prefix + name, _map_field(folder, name, entry)


def _map_field(folder: Path, name: str, entry: Mapping[str, Any]) -> NDArray[Any]:
    try:
        dtype, shape = np.dtype(str(entry["dtype"]).removeprefix("torch.")), tuple(entry["shape"])
        if entry.get("is_nested") or dtype.kind not in "biuf" or min(shape) < 0:
            raise ValueError
        if not math.prod(map(operator.index, shape)):
            return np.empty(shape, dtype)
    except (KeyError, TypeError, ValueError, SyntaxError, OverflowError):
        cause = f"field {name!r} is not a plain array of numbers with a row axis: {entry!r:.200}"
        raise DataError(f"{folder / META}: {cause}", Reason.BAD_FILE) from None
    path = folder / f"{name}.memmap"
    expected = math.prod(shape) * dtype.itemsize
    try:
        if (size := path.stat().st_size) != expected:
            raise ValueError(f"it has {size} bytes, but shape {list(shape)} of {dtype} needs {expected}")
        return mapped_bytes(path).view(dtype).reshape(shape)
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{path}: field {name!r} cannot be read: {error}", Reason.BAD_FILE) from None


def _fingerprint_parts(name: str, values: NDArray[Any]) -> tuple[object, ...]:
    """Returns a field's name, shape, dtype, and first and last bytes, for the fingerprint."""
    flat = values.reshape(-1).view(np.uint8)
    return (
        name,
        values.shape,
        values.dtype.name,
        flat[:_SAMPLED_BYTES].tobytes(),
        flat[-_SAMPLED_BYTES:].tobytes(),
    )
