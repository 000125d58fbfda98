"""Poses and intrinsics, from text files and from rows."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.poses import rotation_matrix
from dali_mm.sources.number_files import number_in, read_json, read_numbers

MATRIX_FORMS = ("matrix", "matrix_by_columns")
POSE_WORDS = ("tx", "ty", "tz", "qw", "qx", "qy", "qz")
TUM_FORM = "tx ty tz qx qy qz qw"
LARGEST_IN_POSE = 1e30
"""Finite in float32, also once unprojected."""


def pose_in_form(numbers: list[float], form: str, name: str) -> Floats:
    """``form`` is a matrix's, or a word for each number. Those not among ``POSE_WORDS`` are passed over."""
    if form == "matrix_by_columns" and len(numbers) in (12, 16):
        return checked_pose(np.reshape(numbers, (4, -1)).T, name)
    if form in MATRIX_FORMS:
        return checked_pose(numbers, name)
    words = form.split()
    if len(numbers) != len(words):
        raise DataError(f"{name}: {len(numbers)} numbers, where a pose is `{form}`", Reason.BAD_FILE)
    *position, w, x, y, z = (numbers[words.index(word)] for word in POSE_WORDS)
    length = math.hypot(w, x, y, z)
    if not math.isfinite(length) or not length:
        raise DataError(f"{name}: the pose is not finite", Reason.NON_FINITE_POSE)
    if abs(length - 1) > 0.02:
        raise DataError(
            f"{name}: the quaternion has length {length:.3g}, not 1; is the order `{form}`?", Reason.BAD_FILE
        )
    return checked_pose(np.column_stack([rotation_matrix(w, x, y, z), position]), name)


def checked_pose(values: Any, name: str) -> Floats:
    """A 4x4 matrix from 12 or 16 numbers."""
    numbers = _flat(values, name)
    if len(numbers) not in (12, 16):
        raise DataError(f"{name}: a pose has 16 numbers (or 12), not {len(numbers)}", Reason.BAD_FILE)
    if not all(abs(number) < LARGEST_IN_POSE for number in numbers):
        raise DataError(f"{name}: the pose is not finite", Reason.NON_FINITE_POSE)
    last_row = numbers[12:] or [0, 0, 0, 1]
    if math.dist(last_row, (0, 0, 0, 1)) > 1e-4:
        raise DataError(f"{name}: a pose's last row is 0 0 0 1, not {last_row}", Reason.BAD_FILE)
    pose = np.array([*numbers[:12], 0, 0, 0, 1], np.float64).reshape(4, 4)
    # Of a rotation, also scaled or mirrored, a multiple of the identity.
    squares = pose[:3, :3].T @ pose[:3, :3]
    if not abs(squares - squares[0, 0] * np.eye(3)).max() < 0.1 * squares[0, 0] > 1e-7:
        raise DataError(f"{name}: the pose's top left is no rotation", Reason.BAD_FILE)
    return pose


def checked_camera(values: Any, size: Size, name: str) -> Camera:
    """From a 3x3 matrix, the top left of a 3x4 or 4x4 one, or fx, fy, cx and cy."""
    numbers = _flat(values, name)
    if len(numbers) == 4:
        numbers = [numbers[0], 0, numbers[2], 0, numbers[1], numbers[3], 0, 0, 1]
    columns = {9: 3, 12: 4, 16: 4}.get(len(numbers))
    if columns is None:
        raise DataError(
            f"{name}: intrinsics are 3x3, 4x4 or fx fy cx cy, not {len(numbers)} numbers", Reason.BAD_FILE
        )
    k = np.array(numbers).reshape(-1, columns)[:3, :3]
    zeros = (k[0, 1], k[1, 0], k[2, 0], k[2, 1], k[2, 2] - 1)
    if not (np.all(abs(k) < 1e9) and min(abs(k[0, 0]), abs(k[1, 1])) > 1e-3 and max(map(abs, zeros)) < 1e-3):
        raise DataError(
            f"{name}: intrinsics are [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx and fy other than 0, "
            f"not {k.tolist()}",
            Reason.BAD_FILE,
        )
    return Camera.from_matrix(k, size)


def read_camera(path: Path, size: Size) -> Camera:
    """Open3D's JSON states the size that it describes; any other file is taken to describe ``size``."""
    name = str(path)
    if path.suffix.lower() != ".json":
        return checked_camera(read_numbers(path), size, name)
    values = read_json(path)
    if not isinstance(values, dict):
        return checked_camera(values, size, name)
    if "width" in values:
        size = checked_size(number_in(values, "width", name), number_in(values, "height", name), name)
    if "intrinsic_matrix" not in values:
        return checked_camera([number_in(values, key, name) for key in ("fx", "fy", "cx", "cy")], size, name)
    numbers = _flat(values["intrinsic_matrix"], name)
    is_by_columns = len(numbers) == 9 and not (numbers[2] or numbers[5])
    return checked_camera(np.reshape(numbers, (3, 3)).T if is_by_columns else numbers, size, name)


def checked_size(width: float, height: float, name: str) -> Size:
    if not (1 <= width < 2**31 and 1 <= height < 2**31):
        raise DataError(f"{name}: {width:g}x{height:g} is no image's size", Reason.BAD_FILE)
    return Size(round(width), round(height))


def _flat(values: Any, name: str) -> list[float]:
    try:
        return list(np.array(values, np.float64).ravel().tolist())
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"{name}: not a matrix of numbers: {values!r:.60}") from None
