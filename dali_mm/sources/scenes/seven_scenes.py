"""7-Scenes and 3DMatch: ``frame-000012.color.png``, ``.depth.png`` and ``.pose.txt``."""

import re
from pathlib import Path

from dali_mm.core.media import DepthCoding
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.matrices import read_camera
from dali_mm.sources.scenes.layout import Layout, Listing
from dali_mm.sources.scenes.numbered import list_numbered, numbered
from dali_mm.storage.files import list_folder

_KINECT_SIZE = Size(640, 480)
_KINECT_DEPTH_FOCAL = 585.0
_KINECT_COLOUR_FOCAL = 525.0
_REGISTERED = r"frame-#\.depth\.proj\.png"


def _list_frames(folder: Path) -> Listing:
    entries = list_folder(folder)
    colours = numbered(entries, r"frame-#\.color\.(?:jpe?g|png)")
    depths = numbered(entries, _REGISTERED) or numbered(entries, r"frame-#\.depth\.png")
    return list_numbered(folder, colours, depths, numbered(entries, r"frame-#\.pose\.txt"))


def _depth_camera(folder: Path, size: Size) -> Camera:
    """3DMatch keeps the intrinsics above its sequences; 7-Scenes keeps none, and has only one camera."""
    registered = bool(numbered(list_folder(folder), _REGISTERED))
    if not (registered and size == _KINECT_SIZE):
        for path in (folder / "camera-intrinsics.txt", folder.parent / "camera-intrinsics.txt"):
            if path.exists():
                return read_camera(path, size)
    if size != _KINECT_SIZE:
        raise DataError(
            f"{folder}: no camera-intrinsics.txt here or one folder up; add it, or set `intrinsics`",
            Reason.MISSING_FILE,
        )
    focal = _KINECT_COLOUR_FOCAL if registered else _KINECT_DEPTH_FOCAL
    return Camera(focal, focal, 320, 240, size)


SEVEN_SCENES = Layout(
    dataset="7scenes",
    telltale=re.compile(r"frame-\d+\.(color|depth|pose)\..*", re.IGNORECASE),
    coding=DepthCoding(invalid=(65535,)),
    list_frames=_list_frames,
    depth_camera=_depth_camera,
)
