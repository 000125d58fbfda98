"""Reads NeRF's ``transforms.json`` format, with the extensions of nerfstudio and Instant-NGP."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.geometry.lens import Lens
from dali_mm.media.header import probe
from dali_mm.sources.scenes.files.folder import IMAGE_SUFFIXES, Folder, find_or_downscaled, natural_sort_key
from dali_mm.sources.scenes.files.matrices import checked_camera, checked_pose, checked_size
from dali_mm.sources.scenes.files.numbers import number_in, read_json
from dali_mm.sources.scenes.files.unread import stated_depth_scale, unread_file_keys
from dali_mm.sources.scenes.listing import Entry, Listing, build_listing, frame_numbers
from dali_mm.sources.selection.scene_choice import slashed
from dali_mm.sources.selection.splits import named_for_split

CONVENTION = Convention(axes="opengl", pixel_centre=0.5)
"""How a ``transforms.json`` stores poses and intrinsics."""

_PINHOLES = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "FULL_OPENCV")
_TERMS = ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2")
_LISTED_TERMS = ("k1", "k2", "k3", "k4", "p1", "p2")
_READ_KEYS = {
    *("frames", "test_frames", "file_path", "depth_file_path", "depth_path", "mask_path", "transform_matrix"),
    *("camera_model", "is_fisheye", "w", "h", "fl_x", "fl_y", "cx", "cy", "camera_angle_x", "camera_angle_y"),
    *(
        *_TERMS,
        "distortion_params",
        "applied_scale",
        "is_bad",
        "train_filenames",
        "val_filenames",
        "test_filenames",
    ),
}

_largest_shift = lru_cache(Lens.largest_shift)
_COLOUR_KEYS, _DEPTH_KEYS = ("file_path",), ("depth_file_path", "depth_path")


def list_transforms(
    folder: Folder,
    file: str,
    lists: Sequence[str] = ("frames",),
    amend: Callable[[dict[str, Any], str], dict[str, Any]] = lambda frame, where: frame,
    split: str | None = None,
) -> Listing:
    """Lists the frames in a JSON file. A frame's values override those at the top level of the file.

    ``lists`` names the lists of frames to read. ``amend`` takes a frame's values and its place in the file,
    and returns the values with their paths relative to the folder. It may raise ``DataError`` to leave the
    frame out. With ``split``, only the frames that the file lists for that split are read.
    """
    path = folder.file(file)
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("frames"), list):
        raise DataError(f"{path}: must be an object with a list of 'frames'", Reason.BAD_FILE)
    frames = {
        f"{path}, {key}[{index}]": document | frame if isinstance(frame, dict) else {}
        for key in lists
        if isinstance(document.get(key), list)
        for index, frame in enumerate(document[key])
    }
    names = {where: path_in(frame, _COLOUR_KEYS) or "" for where, frame in frames.items()}
    order = sorted(frames, key=lambda where: natural_sort_key(names[where]))
    numbered = list(zip(frame_numbers([names[where] for where in order]), order, strict=True))
    if split is not None:
        lists_by_split = frame_lists(document)
        wanted = set().union(*map(lists_by_split.__getitem__, named_for_split(lists_by_split, split)))
        if unknown := wanted - set(map(slashed, names.values())):
            raise DataError(f"{path}: the split {split!r} lists {min(unknown):.200}, which is no frame")
        numbered = [(number, where) for number, where in numbered if slashed(names[where]) in wanted]

    def entry(where: str) -> Entry:
        if not names[where] or "transform_matrix" not in frames[where]:
            raise DataError(
                f"{where}: a frame needs {_COLOUR_KEYS[0]!r} and 'transform_matrix'", Reason.BAD_FILE
            )
        frame = amend(frames[where], where)
        colour = find_or_downscaled(folder, path_in(frame, _COLOUR_KEYS) or "", IMAGE_SUFFIXES)
        depth, mask = (path_in(frame, path_keys) for path_keys in (_DEPTH_KEYS, ["mask_path"]))
        camera, lens, shift = frame_camera(frame, where, lambda: probe(Blob(str(folder.path / colour))).size)
        # nerfstudio has multiplied the poses by this, but not the depth.
        pose, applied_scale = (
            checked_pose(frame["transform_matrix"], where),
            number_in(frame, "applied_scale", where, 1),
        )
        if not 1e-6 <= applied_scale <= 1e6:
            raise DataError(f"{where}: applied_scale is {applied_scale:g}", Reason.BAD_FILE)
        pose[:3, 3] /= applied_scale
        if mask:
            # Without a depth map, a mask is needed only for sparse depth, so it may be missing.
            mask = find_or_downscaled(folder, mask) if depth else folder.get(mask)
        return Entry(
            colour=colour,
            depth=find_or_downscaled(folder, depth) if depth else None,
            pose=pose,
            camera=camera,
            depth_scale=(stated_depth_scale(frame, where) or 1000) / 1000,
            masks=(mask,) if mask else (),
            distortion=shift,
            lens=lens,
        )

    return build_listing(numbered, entry, unread_file_keys(path, frames.values(), _READ_KEYS))


def frame_lists(document: Any) -> dict[str, set[str]]:
    """Returns the frames under each of nerfstudio's keys such as ``train_filenames``, by the split's name."""
    return {
        key.removesuffix("_filenames"): {slashed(str(name)) for name in names}
        for key, names in (document.items() if isinstance(document, dict) else ())
        if key.endswith("_filenames") and names and isinstance(names, list)
    }


def frame_camera(
    frame: Mapping[str, Any], where: str, stored_size: Callable[[], Size]
) -> tuple[Camera, Lens | None, float]:
    """Returns a frame's camera, its lens, and the largest distance in pixels by which the lens moves a point.

    ``stored_size`` is called only if the frame does not state its size.
    """
    model = str(frame.get("camera_model") or "OPENCV").upper()
    if model not in (*_PINHOLES, "OPENCV_FISHEYE"):
        raise DataError(
            f"{where}: no pinhole camera can approximate the camera model {model:.40}", Reason.UNSUPPORTED
        )
    number = partial(number_in, frame, where=where)
    size = checked_size(number("w"), number("h"), where) if frame.get("w") else stored_size()

    def focal(axis: str, side: int, default: float | None) -> float:
        if frame.get(f"fl_{axis}") is not None or frame.get(f"camera_angle_{axis}") is None:
            return number(f"fl_{axis}", default=default)
        return side / 2 / (math.tan(number(f"camera_angle_{axis}") / 2) or math.inf)

    fx = focal("x", size.width, None)
    centre = number("cx", default=size.width / 2), number("cy", default=size.height / 2)
    camera = checked_camera([fx, focal("y", size.height, fx), *centre], size, where)
    terms = {name: number(name, default=0) for name in _TERMS}
    if (listed := frame.get("distortion_params")) is not None:
        if not (isinstance(listed, list) and len(listed) == len(_LISTED_TERMS)):
            raise DataError(
                f"{where}: distortion_params must be [{', '.join(_LISTED_TERMS)}]", Reason.BAD_FILE
            )
        named = dict(zip(_LISTED_TERMS, listed, strict=True))
        terms = {name: number_in(named, name, where) for name in named}
    is_fisheye = model == "OPENCV_FISHEYE" or bool(frame.get("is_fisheye"))
    lens = Lens.from_terms(terms, where, "fisheye" if is_fisheye else "pinhole")
    return camera, lens, _largest_shift(lens, camera) if lens else 0.0


def path_in(frame: Mapping[str, Any], keys: Sequence[str]) -> str | None:
    """Returns the first non-empty string that a frame has under one of ``keys``, or None."""
    return next((frame[key] for key in keys if frame.get(key) and isinstance(frame[key], str)), None)
