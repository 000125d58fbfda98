"""Reads the cameras, images and points of a COLMAP model, in its text or binary format."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Floats
from dali_mm.geometry.lens import Lens, LensModel
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_size
from dali_mm.sources.scenes.files.numbers import Line, is_number, read_lines
from dali_mm.storage.files import open_blob, read_blob, read_text

POSE_FORM = "qw qx qy qz tx ty tz"
"""The order of the numbers in an image's pose."""

# The parameters of each camera model. The models are in the order of COLMAP's model ids.
_MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 k4 k5 k6",
    "FOV": "fx fy cx cy omega",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 sx1 sy1",
    "RAD_TAN_THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 k3 k4 k5 k6 p2 p1 sx1 sx2 sy1 sy2",
    "SIMPLE_DIVISION": "f cx cy k1",
    "DIVISION": "fx fy cx cy k1",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": "fx fy cx cy alpha beta",
}
_LENSES: dict[str, LensModel] = {
    "RAD_TAN": "fisheye624",
    "FISHEYE": "fisheye",
    "FOV": "fov",
    "DIVISION": "division",
    "EUCM": "eucm",
}
"""The lens of a camera model, by the first of these words that its name has."""
_MAX_NAME_BYTES = 4096
_KEYPOINT = np.dtype([("x", "<f8"), ("y", "<f8"), ("id", "<i8")])
# A 3D point's id and position, its colour and error, and the length of the track that follows.
_POINT_HEAD = struct.Struct("<q3d11xQ")
_TRACK_ENTRY_BYTES = 8


class ColmapCamera(NamedTuple):
    """A COLMAP camera, as a pinhole camera and a lens."""

    camera: Camera
    lens: Lens | None
    distortion: float
    """The largest distance, in pixels, by which the lens distortion moves a point of the image."""


class ColmapImage(NamedTuple):
    """An image of a COLMAP model, with the id of its camera and its pose."""

    name: str
    camera_id: int
    pose: list[float]
    """The world-to-camera pose, as qw, qx, qy, qz, tx, ty and tz."""
    keypoints: NDArray[Any] = np.empty(0, _KEYPOINT)
    """The ``x`` and ``y`` of each keypoint in pixels, and the ``id`` of its 3D point or else -1."""


def read_cameras(path: Path) -> dict[int, ColmapCamera]:
    """Returns the cameras in ``cameras.txt`` or ``cameras.bin``, by their ids."""
    if path.suffix.lower() == ".txt":
        lines = read_lines(path)
        with _parse_errors(path):
            records = [(int(words[0]), words[1], Line(where, words[2:]).numbers) for where, words, _ in lines]
            return {
                camera_id: _colmap_camera(f"{path}, camera {camera_id}", model, *numbers)
                for camera_id, model, numbers in records
            }
    cameras = {}
    with open_blob(Blob(str(path))) as file, _parse_errors(path):
        for _ in range(*_unpack(file, "<Q")):
            camera_id, model, width, height = _unpack(file, "<IIQQ")
            name = list(_MODELS)[model] if model < len(_MODELS) else f"number {model}"
            values = _unpack(file, f"<{len(_MODELS.get(name, '').split())}d")
            cameras[camera_id] = _colmap_camera(f"{path}, camera {camera_id}", name, width, height, *values)
    return cameras


def read_images(path: Path, *, with_keypoints: bool = False) -> list[ColmapImage]:
    """Returns the images in ``images.txt`` or ``images.bin``. Their keypoints are read only on request."""
    read = _read_text_images if path.suffix.lower() == ".txt" else _read_binary_images
    with _parse_errors(path):
        return read(path, with_keypoints)


def read_points(path: Path) -> tuple[NDArray[np.int64], Floats]:
    """Returns the sorted ids [N] and the positions [N, 3] in ``points3D.txt`` or ``points3D.bin``."""
    ids, positions = [], []
    with _parse_errors(path):
        if path.suffix.lower() == ".txt":
            for line in read_text(path).splitlines():
                if line.strip() and not line.lstrip().startswith("#"):
                    point_id, x, y, z, _ = line.split(maxsplit=4)
                    ids.append(int(point_id))
                    positions.append((float(x), float(y), float(z)))
        else:
            data, offset = read_blob(Blob(str(path))), 8
            for _ in range(*struct.unpack_from("<Q", data)):
                point_id, *position, track_length = _POINT_HEAD.unpack_from(data, offset)
                offset += _POINT_HEAD.size + track_length * _TRACK_ENTRY_BYTES
                ids.append(int(point_id))
                positions.append(tuple(position))
        order = np.argsort(ids)
        return np.array(ids, np.int64)[order], np.array(positions, np.float64).reshape(-1, 3)[order]


def _read_text_images(path: Path, with_keypoints: bool) -> list[ColmapImage]:
    images = []
    # Each image has a second line for its keypoints. Some tools drop that line when it is empty, so the two
    # kinds of line are told apart by their content.
    for line in read_text(path).splitlines():
        words = line.split(maxsplit=9)
        if not words or words[0].startswith("#"):
            continue
        if len(words) == 10 and not is_number(words[9].rsplit(maxsplit=1)[-1]):
            images.append(ColmapImage(words[9].strip(), int(words[8]), [float(word) for word in words[1:8]]))
        elif len(line.split()) % 3:
            raise ValueError(f"{line!r:.60} is neither an image nor a list of points")
        elif with_keypoints:
            numbers = np.array(line.split(), np.float64).reshape(-1, 3)
            keypoints = np.empty(len(numbers), _KEYPOINT)
            keypoints["x"], keypoints["y"] = numbers.T[:2]
            keypoints["id"] = np.where(abs(numbers[:, 2]) < 2**62, numbers[:, 2], -1)
            images[-1] = images[-1]._replace(keypoints=keypoints)
    return images


def _read_binary_images(path: Path, with_keypoints: bool) -> list[ColmapImage]:
    images = []
    with open_blob(Blob(str(path))) as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(0)
        for _ in range(*_unpack(file, "<Q")):
            _, *pose, camera_id = _unpack(file, "<I7dI")
            start = file.tell()
            chunk = file.read(_MAX_NAME_BYTES)
            name = chunk[: chunk.index(b"\0")]
            file.seek(start + len(name) + 1)
            length = _unpack(file, "<Q")[0] * _KEYPOINT.itemsize
            next_image = file.tell() + length
            if next_image > end:
                raise ValueError("the file is cut short")
            keypoints = np.frombuffer(file.read(length) if with_keypoints else b"", _KEYPOINT)
            images.append(ColmapImage(os.fsdecode(name), camera_id, pose, keypoints))
            file.seek(next_image)
    return images


def _colmap_camera(where: str, model: str, width: float, height: float, *values: float) -> ColmapCamera:
    if model not in _MODELS:
        raise DataError(
            f"{where}: no pinhole camera can approximate the camera model {model:.40}", Reason.UNSUPPORTED
        )
    names = _MODELS[model].split()
    if len(values) != len(names):
        raise DataError(f"{where}: {model} has {len(names)} parameters, not {len(values)}", Reason.BAD_FILE)
    parameters = dict(zip(names, values, strict=True))
    intrinsics = [parameters.pop(key, parameters.get("f")) for key in ("fx", "fy", "cx", "cy")]
    parameters.pop("f", None)
    camera = checked_camera(intrinsics, checked_size(width, height, where), where)
    lens = Lens.from_terms(
        parameters, where, next((_LENSES[word] for word in _LENSES if word in model), "pinhole")
    )
    return ColmapCamera(camera, lens, lens.largest_shift(camera) if lens else 0.0)


def _unpack(file: Any, struct_format: str) -> tuple[Any, ...]:
    data = file.read(struct.calcsize(struct_format))
    if len(data) < struct.calcsize(struct_format):
        raise ValueError("the file is cut short")
    return struct.unpack(struct_format, data)


@contextmanager
def _parse_errors(path: Path) -> Iterator[None]:
    """Turns a parsing error into a ``DataError`` that names the file."""
    try:
        yield
    except (ValueError, IndexError, TypeError, OverflowError, struct.error) as error:
        raise DataError(f"{path}: not a valid COLMAP model file: {error}", Reason.BAD_FILE) from None
