"""7-Scenes and 3DMatch: ``frame-000012.color.png``, ``.depth.png`` and ``.pose.txt``."""

from dali_mm.core.media import DepthCoding
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.matrices import read_camera
from dali_mm.sources.scenes.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.numbered import list_numbered, numbered

_KINECT_SIZE = Size(640, 480)
_KINECT_DEPTH_FOCAL = 585.0
_KINECT_COLOUR_FOCAL = 525.0
_REGISTERED = r"frame-#\.depth\.proj\.png"


def _list_frames(folder: Folder) -> Listing:
    colours = numbered(folder, rf"frame-#\.color{IMAGE}")
    depths = numbered(folder, _REGISTERED) or numbered(folder, rf"frame-#\.depth{DEPTH}")
    return list_numbered(folder, colours, depths, numbered(folder, r"frame-#\.pose\.txt"))


def _camera(folder: Folder, size: Size) -> Camera:
    """3DMatch keeps the intrinsics above its sequences; 7-Scenes keeps none, and has only one camera."""
    registered = bool(numbered(folder, _REGISTERED))
    found = folder.get("camera-intrinsics.txt", "../camera-intrinsics.txt")
    if found and not (registered and size == _KINECT_SIZE):
        return read_camera(folder.path / found, size)
    if size != _KINECT_SIZE:
        raise DataError(
            f"{folder.path}: no camera-intrinsics.txt here or one folder up; add it, or set `intrinsics`",
            Reason.MISSING_FILE,
        )
    focal = _KINECT_COLOUR_FOCAL if registered else _KINECT_DEPTH_FOCAL
    return Camera(focal, focal, 320, 240, size)


LAYOUT = Layout(
    dataset="7scenes",
    fits=lambda folder: folder.has(r"frame-\d+\.(color|depth|pose)\..*"),
    list_frames=_list_frames,
    camera=_camera,
    coding=DepthCoding(invalid=(65535,)),
)
