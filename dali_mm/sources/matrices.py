"""Poses and intrinsics, from text files and from rows."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.storage.files import read_text

_COMMENT = re.compile(r"(?m)(?:^|\s)(?:#|//|%).*$")
_SEPARATORS = str.maketrans(",;[]\u2212", "    -")
_WINDOWS_NOT_FINITE = re.compile(r"[-+]?(1\.#(INF|IND|QNAN|SNAN)\d*|nan\(\w+\))", re.IGNORECASE)


def read_numbers(path: str | Path) -> list[float]:
    """Separated by blanks, commas or brackets, with comments allowed."""
    words = _COMMENT.sub("", read_text(path)).translate(_SEPARATORS).split()
    return [_number(word, path) for word in words]


def _number(word: str, path: str | Path) -> float:
    try:
        return float(word)
    except ValueError:
        if _WINDOWS_NOT_FINITE.fullmatch(word):
            return math.nan
        raise DataError(f"{path}: {word!r:.30} is not a number", Reason.BAD_FILE) from None


def checked_pose(values: Any, name: str) -> Floats:
    """A 4x4 matrix from 12 or 16 numbers."""
    numbers = _flat(values, name)
    if len(numbers) not in (12, 16):
        raise DataError(f"{name}: a pose has 16 numbers (or 12), not {len(numbers)}", Reason.BAD_FILE)
    if not all(abs(number) < 1e30 for number in numbers):  # Also finite in float32, and once unprojected.
        raise DataError(f"{name}: the pose is not finite", Reason.NON_FINITE_POSE)
    last_row = numbers[12:] or [0, 0, 0, 1]
    if math.dist(last_row, (0, 0, 0, 1)) > 1e-4:
        raise DataError(f"{name}: a pose's last row is 0 0 0 1, not {last_row}", Reason.BAD_FILE)
    pose = np.array([*numbers[:12], 0, 0, 0, 1], np.float64).reshape(4, 4)
    if abs(np.linalg.det(pose)) < 1e-9:
        raise DataError(f"{name}: the pose's top left is no rotation", Reason.BAD_FILE)
    return pose


def checked_camera(values: Any, size: Size, name: str) -> Camera:
    """From a 3x3 matrix, or the top left of a 3x4 or 4x4 one."""
    numbers = _flat(values, name)
    columns = {9: 3, 12: 4, 16: 4}.get(len(numbers))
    if columns is None:
        raise DataError(f"{name}: intrinsics are 3x3 or 4x4, not {len(numbers)} numbers", Reason.BAD_FILE)
    k = np.array(numbers).reshape(-1, columns)[:3, :3]
    zeros = (k[0, 1], k[1, 0], k[2, 0], k[2, 1], k[2, 2] - 1)
    if not (np.all(abs(k) < 1e9) and min(k[0, 0], k[1, 1]) > 1e-3 and max(map(abs, zeros)) < 1e-3):
        raise DataError(
            f"{name}: intrinsics are [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx and fy above 0, "
            f"not {k.tolist()}",
            Reason.BAD_FILE,
        )
    return Camera.from_matrix(k, size)


def read_camera(path: Path, size: Size) -> Camera:
    return checked_camera(read_numbers(path), size, str(path))


def _flat(values: Any, name: str) -> list[float]:
    try:
        return list(np.array(values, np.float64).ravel().tolist())
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"{name}: not a matrix of numbers: {values!r:.60}") from None
