"""Reports the keys and files of a scene that nothing reads, and finds a stated unit of depth."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dali_mm.core.notice import Notice
from dali_mm.errors import DataError, Reason
from dali_mm.sources.rows.keys import is_empty
from dali_mm.sources.scenes.files.numbers import number_in, read_json
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.posed import is_depth_scale

_METRES_PER_UNIT_KEYS = ("integer_depth_scale", "depth_unit_scale_factor")
_HARMLESS_KEYS = {
    *("id", "name", "colmap_im_id", "time", "timestamp", "sharpness", "has_mask", "ply_file_path"),
    # These move or bound the whole world, which changes no view.
    *("applied_transform", "orientation_override", "aabb_scale", "aabb_range", "scale", "offset", "rotation"),
    # Open3D's recorder writes these.
    *("device_name", "serial_number", "color_format", "depth_format", "fps", "stream_length_usec"),
}
_CAMERA_KEYS = ("width", "height", "intrinsic_matrix", "fx", "fy", "cx", "cy")
_MAX_NOTICES = 8


def stated_depth_scale(values: Mapping[str, Any], where: str) -> float | None:
    """Returns the stored units of depth in a metre, or None if the file does not say."""
    for key in ("depth_scale", *_METRES_PER_UNIT_KEYS):
        if number := number_in(values, key, where, 0):
            # Open3D's depth_scale counts the units in a metre, and RealSense's the metres in a unit.
            scale = 1 / number if key in _METRES_PER_UNIT_KEYS or number < 1 else number
            if not is_depth_scale(scale):
                raise DataError(f"{where}: {key} is {number:g}, which is no unit of depth", Reason.BAD_FILE)
            return scale
    return None


def unread_file_keys(path: Path, objects: Iterable[Mapping[str, Any]], read: Collection[str]) -> list[Notice]:
    """Returns a notice for each key of the objects that holds something, and is neither read nor harmless."""
    known = {*read, *_HARMLESS_KEYS, "depth_scale", *_METRES_PER_UNIT_KEYS}
    keys = {key for values in objects for key in values.keys() - known if not is_empty(values[key])}
    return [
        Notice(f"unread key {key!r:.60}", f"The key {key!r:.60} of {path} is not read, and changes no batch.")
        for key in sorted(keys)[:_MAX_NOTICES]
    ]


def with_camera_file(layout: Layout, path: Path | None, read: Collection[str] = ()) -> Layout:
    """Returns the layout with the unit of depth that a camera's JSON file states, and its unread keys."""
    values = read_json(path) if path and path.suffix.lower() == ".json" else None
    if not (path and isinstance(values, dict)):
        return layout
    notices = (*layout.notices, *unread_file_keys(path, [values], (*_CAMERA_KEYS, *read)))
    scale = stated_depth_scale(values, str(path)) or layout.convention.depth_scale
    return replace(layout, notices=notices, convention=replace(layout.convention, depth_scale=scale))


def unread_modalities(scene: Path, names: Iterable[str]) -> tuple[Notice, ...]:
    """Returns a notice for each kind of data that a scene offers and that is not read."""
    return tuple(
        Notice(
            f"unread modality {name!r:.60}",
            f"{scene} offers {name!r:.60}, which is not read and does not affect the batches.",
        )
        for name in sorted(set(names))[:_MAX_NOTICES]
    )


def missing_masks(scene: Path, dataset: str, names: Iterable[str]) -> tuple[Notice, ...]:
    """Returns a notice for each mask that the dataset's depth needs and that the scene lacks."""
    return tuple(
        Notice(
            f"missing mask {name!r}",
            f"{scene} has no {name!r}, with which the depth of {dataset} is usually masked. Sky or wrong "
            "depth may reach the batches.",
        )
        for name in names
    )
