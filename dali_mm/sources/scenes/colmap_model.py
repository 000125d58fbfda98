"""The cameras and images of a COLMAP model, in text or binary."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera
from dali_mm.geometry.distortion import largest_shift
from dali_mm.sources.matrices import checked_camera, checked_size
from dali_mm.sources.number_files import Line, is_number, read_lines
from dali_mm.storage.files import open_blob, read_text

# In the order of their ids.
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
}
_LONGEST_NAME = 4096
_POINT_BYTES = 24


class Lens(NamedTuple):
    camera: Camera
    distortion: float


class Photo(NamedTuple):
    name: str
    camera: int
    pose: list[float]
    """qw qx qy qz tx ty tz"""


def read_lenses(path: Path) -> dict[int, Lens]:
    if path.suffix.lower() == ".txt":
        lines = read_lines(path)
        with _damage(path):
            rows = [(int(w[0]), w[1], Line(where, w[2:]).numbers) for where, w, _ in lines]
            return {id_: _lens(f"{path}, camera {id_}", model, *numbers) for id_, model, numbers in rows}
    lenses = {}
    with open_blob(Blob(str(path))) as file, _damage(path):
        for _ in range(*_unpack(file, "<Q")):
            id_, model, width, height = _unpack(file, "<IIQQ")
            name = list(_MODELS)[model] if model < len(_MODELS) else f"number {model}"
            values = _unpack(file, f"<{len(_MODELS.get(name, '').split())}d")
            lenses[id_] = _lens(f"{path}, camera {id_}", name, width, height, *values)
    return lenses


def read_photos(path: Path) -> list[Photo]:
    photos = []
    if path.suffix.lower() == ".txt":
        with _damage(path):
            # Tools drop the empty line of an image without points, so lines are told by their content.
            for line in read_text(path).splitlines():
                words = line.split(maxsplit=9)
                if (
                    len(words) == 10
                    and not words[0].startswith("#")
                    and not is_number(words[9].rsplit(maxsplit=1)[-1])
                ):
                    photos.append(
                        Photo(words[9].strip(), int(words[8]), [float(word) for word in words[1:8]])
                    )
                elif words and not words[0].startswith("#") and len(line.split()) % 3:
                    raise ValueError(f"{line!r:.60} is neither an image nor its points")
        return photos
    with open_blob(Blob(str(path))) as file, _damage(path):
        end = file.seek(0, os.SEEK_END)
        file.seek(0)
        for _ in range(*_unpack(file, "<Q")):
            _, *pose, camera = _unpack(file, "<I7dI")
            start, ahead = file.tell(), file.read(_LONGEST_NAME)
            name = ahead[: ahead.index(b"\0")]
            file.seek(start + len(name) + 1)
            (points,) = _unpack(file, "<Q")
            if file.tell() + points * _POINT_BYTES > end:
                raise ValueError("it is cut short")
            file.seek(points * _POINT_BYTES, os.SEEK_CUR)
            photos.append(Photo(os.fsdecode(name), camera, pose))
    return photos


def _lens(where: str, model: str, width: float, height: float, *values: float) -> Lens:
    if model not in _MODELS:
        raise DataError(f"{where}: no pinhole camera can stand for the model {model:.40}", Reason.UNSUPPORTED)
    if len(values) != len(names := _MODELS[model].split()):
        raise DataError(f"{where}: {model} has {len(names)} parameters, not {len(values)}", Reason.BAD_FILE)
    named = dict(zip(names, values, strict=True))
    k = [named.pop(key, named.get("f")) for key in ("fx", "fy", "cx", "cy")]
    named.pop("f", None)
    camera = checked_camera(k, checked_size(width, height, where), where)
    return Lens(camera, largest_shift(camera, named, is_fisheye="FISHEYE" in model))


def _unpack(file: Any, layout: str) -> tuple[Any, ...]:
    data = file.read(struct.calcsize(layout))
    if len(data) < struct.calcsize(layout):
        raise ValueError("it is cut short")
    return struct.unpack(layout, data)


@contextmanager
def _damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, TypeError) as error:
        raise DataError(f"{path}: not as COLMAP writes it: {error}", Reason.BAD_FILE) from None
