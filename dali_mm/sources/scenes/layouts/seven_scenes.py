"""7-Scenes and 3DMatch: ``frame-000012.color.png``, ``.depth.png`` and ``.pose.txt``."""

import re
from functools import partial

from dali_mm.core.media import DepthCoding
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.matrices import checked_camera, read_camera
from dali_mm.sources.scenes.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.numbered import list_numbered, numbered
from dali_mm.storage.files import read_text

_KINECT_SIZE = Size(640, 480)
_KINECT_DEPTH_FOCAL = 585.0
_KINECT_COLOUR_FOCAL = 525.0
_REGISTERED = r"frame-#\.depth\.proj\.png"


def _list_frames(folder: Folder) -> Listing:
    colours = numbered(folder, rf"frame-#\.color{IMAGE}")
    depths = numbered(folder, _REGISTERED) or numbered(folder, rf"frame-#\.depth{DEPTH}")
    return list_numbered(folder, colours, depths, numbered(folder, r"frame-#\.pose\.txt"))


def _in_info(kind: str, folder: Folder, size: Size) -> Camera | None:
    """Scans from BundleFusion's tools have the same names, and their cameras in ``info.txt``."""
    if file := folder.get("info.txt", "_info.txt", "../info.txt"):
        found = re.search(rf"m_calibration{kind}Intrinsic\s*=(.*)", read_text(folder.path / file))
        return checked_camera(found[1].split(), size, str(folder.path / file)) if found else None
    return None


def _camera(folder: Folder, size: Size) -> Camera:
    """3DMatch keeps the intrinsics above its sequences; 7-Scenes keeps none, and has only one camera."""
    registered = bool(numbered(folder, _REGISTERED))
    found = folder.get("camera-intrinsics.txt", "../camera-intrinsics.txt")
    if found and not (registered and size == _KINECT_SIZE):
        return read_camera(folder.path / found, size)
    if not registered and (stated := _in_info("Depth", folder, size)):
        return stated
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
    colour_camera=partial(_in_info, "Color"),
    coding=DepthCoding(invalid=(65535,)),
)
