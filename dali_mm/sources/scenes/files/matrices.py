"""Reads and validates poses and intrinsics from text files and from rows."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats, Size
from dali_mm.geometry.poses import rotation_matrix
from dali_mm.sources.scenes.files.numbers import number_in, read_json, read_numbers

MATRIX_FORMS = ("matrix", "matrix_by_columns")
"""The forms of a pose that is written as a matrix, row by row or column by column."""
POSE_WORDS = ("tx", "ty", "tz", "qw", "qx", "qy", "qz")
"""The names of the numbers in a pose that is written as a translation and a quaternion."""
TUM_FORM = "tx ty tz qx qy qz qw"
"""The order of the numbers of a pose in a TUM trajectory file."""
LARGEST_IN_POSE = 1e30
"""The bound on the magnitude of a pose's numbers. It keeps them finite in float32, also after depth is
unprojected."""


def pose_in_form(numbers: list[float], form: str, name: str) -> Floats:
    """Returns the validated 4x4 pose that ``numbers`` describe. ``name`` begins any error message.

    ``form`` is one of ``MATRIX_FORMS``, or has one word for each number, such as ``tx ty tz qx qy qz qw``. A
    number whose word is not in ``POSE_WORDS`` is ignored.
    """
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
    """Returns a 4x4 pose from 12 or 16 numbers, or raises ``DataError`` if they are not a valid pose."""
    numbers = _flat(values, name)
    if len(numbers) not in (12, 16):
        raise DataError(f"{name}: a pose has 16 numbers (or 12), not {len(numbers)}", Reason.BAD_FILE)
    if not all(abs(number) < LARGEST_IN_POSE for number in numbers):
        raise DataError(f"{name}: the pose is not finite", Reason.NON_FINITE_POSE)
    last_row = numbers[12:] or [0, 0, 0, 1]
    if math.dist(last_row, (0, 0, 0, 1)) > 1e-4:
        raise DataError(f"{name}: a pose's last row must be 0 0 0 1, not {last_row}", Reason.BAD_FILE)
    pose = np.array([*numbers[:12], 0, 0, 0, 1], np.float64).reshape(4, 4)
    # For a rotation R, even a scaled or mirrored one, R.T @ R is a multiple of the identity.
    gram = pose[:3, :3].T @ pose[:3, :3]
    deviation = abs(gram - gram[0, 0] * np.eye(3)).max()
    tolerance = 0.1 * gram[0, 0]
    if not (deviation < tolerance and tolerance > 1e-7):
        raise DataError(f"{name}: the pose's top left is no rotation matrix", Reason.BAD_FILE)
    return pose


def checked_camera(values: Any, size: Size, name: str) -> Camera:
    """Returns the camera for an image of ``size``, or raises ``DataError`` if the intrinsics are invalid.

    ``values`` is a 3x3 matrix, a 3x4 or 4x4 matrix whose top left is used, or the numbers fx, fy, cx and cy.
    """
    numbers = _flat(values, name)
    if len(numbers) == 4:
        numbers = [numbers[0], 0, numbers[2], 0, numbers[1], numbers[3], 0, 0, 1]
    columns = {9: 3, 12: 4, 16: 4}.get(len(numbers))
    if columns is None:
        raise DataError(
            f"{name}: intrinsics must be 3x3, 4x4 or fx fy cx cy, not {len(numbers)} numbers", Reason.BAD_FILE
        )
    matrix = np.array(numbers).reshape(-1, columns)[:3, :3]
    expected_zeros = (matrix[0, 1], matrix[1, 0], matrix[2, 0], matrix[2, 1], matrix[2, 2] - 1)
    if not (
        np.all(abs(matrix) < 1e9)
        and min(abs(matrix[0, 0]), abs(matrix[1, 1])) > 1e-3
        and max(map(abs, expected_zeros)) < 1e-3
    ):
        raise DataError(
            f"{name}: intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with fx and fy other than 0, "
            f"not {matrix.tolist()}",
            Reason.BAD_FILE,
        )
    return Camera.from_matrix(matrix, size)


def read_camera(path: Path, size: Size) -> Camera:
    """Reads a camera's intrinsics from a text, NumPy or JSON file.

    A JSON file such as Open3D's may state the image size that it describes. Any other file is assumed to
    describe an image of ``size``.
    """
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
    """Returns the image size rounded to whole pixels, or raises ``DataError`` if it is out of range."""
    if not (1 <= width < 2**31 and 1 <= height < 2**31):
        raise DataError(f"{name}: {width:g}x{height:g} is not a valid image size", Reason.BAD_FILE)
    return Size(round(width), round(height))


def _flat(values: Any, name: str) -> list[float]:
    try:
        return list(np.array(values, np.float64).ravel().tolist())
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"{name}: not a matrix of numbers: {values!r:.60}") from None
