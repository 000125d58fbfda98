"""Tells from a scene's name which place it shows. Datasets record one place many times."""

import re
from collections.abc import Iterable

_RECORDING = "|".join(
    (
        "dslr|iphone",  # ScanNet++
        "lowres_depth|highres_depth",  # ARKitScenes
        r"cam(?:era)?_\d+|left|right",  # The cameras of Hypersim, Virtual KITTI, Waymo and Dynamic Replica
        r"clone|fog|morning|overcast|rain|sunset|\d+-deg-(?:left|right)",  # Virtual KITTI
        r"(?:data_)?(?:easy|hard)(?:/p\d+)?|p\d{3,4}",  # TartanAir
        r"seq-\d+",  # 7-Scenes and 3DMatch
        r"dense\d*",  # MegaDepth, MapFree and DL3DV
    )
)
_RECORDINGS_AT_END = re.compile(f"(?:(?:^|/)(?:{_RECORDING}))+$")
_NAMED_PLACES = (
    re.compile(r"(?:^|/)(scene\d{4})_\d\d$"),  # ScanNet's rescans
    re.compile(r"(?:^|/)(ai_\d{3}_\d{3})_cam_\d+$"),  # Hypersim, in one folder level
    re.compile(r"(?:^|/)(\d{4,5})[/_]\d$"),  # MegaDepth's models and UnrealStereo4K's cameras
    re.compile(r"(?:^|/)([0-9a-f]{6}-\d+_obj)[^/]*$"),  # Dynamic Replica
    re.compile(r"(?:^|/)rgbd_dataset_(freiburg\d)_[^/]*$"),  # TUM has a room or hall for each camera.
)


def place_of(scene: str) -> str:
    """Returns the place that a scene shows, or an empty string for a row that names no scene."""
    name = _RECORDINGS_AT_END.sub("", scene.lower())
    match = next(filter(None, (pattern.search(name) for pattern in _NAMED_PLACES)), None)
    # If nothing is left, the source's own folder is the place.
    return match[1] if match else name or (scene and ".")


class PlaceSet:
    """Places that another source may name from a folder further up or down."""

    def __init__(self, places: Iterable[str]) -> None:
        self._whole = set(places) - {"", "."}
        self._endings = {ending for place in self._whole for ending in _endings(place)}

    def __contains__(self, place: str) -> bool:
        return place in self._endings or not self._whole.isdisjoint(_endings(place))


def _endings(place: str) -> list[str]:
    parts = place.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
