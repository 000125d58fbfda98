"""Reads NeRF's ``transforms.json`` format, with the extensions of nerfstudio, Instant-NGP and WAI."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.distortion import largest_shift
from dali_mm.media.header import probe
from dali_mm.sources.matrices import checked_camera, checked_pose, checked_size
from dali_mm.sources.number_files import number_in, read_json
from dali_mm.sources.scenes.folder import IMAGE_SUFFIXES, Folder, natural_sort_key
from dali_mm.sources.scenes.listing import (
    Entry,
    Listing,
    build_listing,
    frame_numbers,
)

_PINHOLES = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "FULL_OPENCV")
_TERMS = ("k1", "k2", "k3", "k4", "p1", "p2")

Keys = Callable[[Mapping[str, Any]], tuple[Sequence[str], Sequence[str]]]
"""A function that takes the parsed file and returns two lists: the keys that may hold a frame's colour path,
and the keys that may hold its depth path."""


def list_transforms(folder: Folder, file: str, keys: Keys) -> Listing:
    """Lists the frames in a JSON file. A frame's values override those at the top level of the file."""
    path = folder.file(file)
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
        raise DataError(f"{path}: must be an object with a list of 'frames'", Reason.BAD_FILE)
    colour_keys, depth_keys = keys(document)
    frames = [document | frame if isinstance(frame, dict) else {} for frame in document["frames"]]
    names = [_path_in(frame, colour_keys) or "" for frame in frames]
    order = sorted(range(len(frames)), key=lambda index: natural_sort_key(names[index]))
    distortion_of = cache(
        lambda camera, terms, fisheye: largest_shift(camera, dict(terms), is_fisheye=fisheye)
    )

    def entry(index: int) -> Entry:
        frame, where = frames[index], f"{path}, frames[{index}]"
        if not names[index] or "transform_matrix" not in frame:
            raise DataError(
                f"{where}: a frame needs {colour_keys[0]!r} and 'transform_matrix'", Reason.BAD_FILE
            )
        model = str(frame.get("camera_model") or "OPENCV").upper()
        if model not in (*_PINHOLES, "OPENCV_FISHEYE"):
            raise DataError(
                f"{where}: no pinhole camera can approximate the camera model {model:.40}", Reason.UNSUPPORTED
            )
        colour = folder.find(names[index], IMAGE_SUFFIXES)
        depth, mask = (_path_in(frame, path_keys) for path_keys in (depth_keys, ["mask_path"]))
        camera = _camera(frame, where, lambda: probe(Blob(str(folder.path / colour))).size)
        terms = tuple((name, number_in(frame, name, where, 0)) for name in _TERMS)
        metres_per_unit = number_in(frame, "integer_depth_scale", where, 0)  # Instant-NGP writes this key.
        return Entry(
            colour=colour,
            depth=folder.find(depth) if depth else None,
            pose=checked_pose(frame["transform_matrix"], where),
            camera=camera,
            depth_scale=0.001 / metres_per_unit if metres_per_unit > 0 else 1,
            masks=(folder.find(mask),) if mask and depth else (),
            distortion=distortion_of(
                camera, terms, model == "OPENCV_FISHEYE" or bool(frame.get("is_fisheye"))
            ),
        )

    return build_listing(zip(frame_numbers([names[index] for index in order]), order, strict=True), entry)


def _path_in(frame: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    """Returns the first non-empty string that a frame has under one of ``keys``, or None."""
    return next((frame[key] for key in keys if frame.get(key) and isinstance(frame[key], str)), None)


def _camera(frame: Mapping[str, Any], where: str, stored_size: Callable[[], Size]) -> Camera:
    """Returns a frame's camera. ``stored_size`` is called only if the frame does not state its size."""
    number = partial(number_in, frame, where=where)
    size = checked_size(number("w"), number("h"), where) if frame.get("w") else stored_size()

    def focal(axis: str, side: int, default: float | None) -> float:
        if frame.get(f"fl_{axis}") is not None or frame.get(f"camera_angle_{axis}") is None:
            return number(f"fl_{axis}", default=default)
        return side / 2 / (math.tan(number(f"camera_angle_{axis}") / 2) or math.inf)

    fx = focal("x", size.width, None)
    centre = number("cx", default=size.width / 2), number("cy", default=size.height / 2)
    return checked_camera([fx, focal("y", size.height, fx), *centre], size, where)
