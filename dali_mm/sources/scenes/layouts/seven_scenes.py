"""7-Scenes and 3DMatch: ``frame-000012.color.png``, ``.depth.png`` and ``.pose.txt``."""

import re
from dataclasses import replace
from functools import partial

from dali_mm.core.depth import DepthCoding, Registration
from dali_mm.core.scene import SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.scenes.files.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.files.matrices import checked_camera, read_camera
from dali_mm.sources.scenes.files.numbered import list_numbered, numbered
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.listing_cache import with_cache
from dali_mm.sources.scenes.options import FolderOptions
from dali_mm.sources.selection.splits import named_for_split
from dali_mm.storage.files import read_text

_KINECT_SIZE = Size(640, 480)
_KINECT_DEPTH_FOCAL = 585.0
_KINECT_COLOUR_FOCAL = 525.0
_KINECT_BASELINE = 0.0256
"""In metres, from the LIRIS laboratory's calibration of a Kinect. That also has a slight rotation, which does
not fit the Kinect of 7-Scenes: it would leave colour 7 pixels off depth, and not 1."""
_REGISTERED = r"frame-#\.depth\.proj\.png"


def _list_frames(folder: Folder) -> Listing:
    colours = numbered(folder, rf"frame-#\.color{IMAGE}")
    depths = numbered(folder, _REGISTERED) or numbered(folder, rf"frame-#\.depth{DEPTH}")
    return list_numbered(folder, colours, depths, numbered(folder, r"frame-#\.pose\.txt"))


def _camera_in_info(kind: str, folder: Folder, size: Size) -> Camera | None:
    """Returns the ``Color`` or ``Depth`` camera in ``info.txt``, or None if there is none.

    Scans from BundleFusion's tools have the same file names as 7-Scenes, and keep their cameras in that file.
    """
    if file := folder.get("info.txt", "_info.txt", "../info.txt"):
        match = re.search(rf"m_calibration{kind}Intrinsic\s*=(.*)", read_text(folder.path / file))
        return checked_camera(match[1].split(), size, str(folder.path / file)) if match else None
    return None


def _camera(folder: Folder, size: Size) -> Camera:
    """Returns the camera of the depth maps.

    3DMatch keeps an intrinsics file in the folder above its sequences. 7-Scenes has no such file, but all its
    scenes use the same Kinect. Depth that is registered to colour has the colour camera's focal length.
    """
    is_registered = bool(numbered(folder, _REGISTERED))
    file = folder.get("camera-intrinsics.txt", "../camera-intrinsics.txt")
    if file and not (is_registered and size == _KINECT_SIZE):
        return read_camera(folder.path / file, size)
    if not is_registered and (camera := _camera_in_info("Depth", folder, size)):
        return camera
    if size != _KINECT_SIZE:
        raise DataError(
            f"{folder.path}: there is no camera-intrinsics.txt in this folder or its parent; "
            "add one, or set `intrinsics`",
            Reason.MISSING_FILE,
        )
    focal = _KINECT_COLOUR_FOCAL if is_registered else _KINECT_DEPTH_FOCAL
    return Camera(focal, focal, 320, 240, size)


def _registration(camera: Camera) -> Registration | None:
    """Returns the Kinect's colour camera for 7-Scenes' raw depth, which its focal length gives away."""
    if camera != Camera(_KINECT_DEPTH_FOCAL, _KINECT_DEPTH_FOCAL, 320, 240, _KINECT_SIZE):
        return None
    return Registration(
        camera, replace(camera, fx=_KINECT_COLOUR_FOCAL, fy=_KINECT_COLOUR_FOCAL), _KINECT_BASELINE
    )


def _is_in_split(split: str, folder: Folder, options: FolderOptions) -> bool | None:
    """A line such as ``sequence3`` in ``TrainSplit.txt`` names the folder ``seq-03`` beside that file."""
    files = folder.matching(r"(.+)Split\.txt", "..")
    number = re.fullmatch(r"seq-(\d+)", folder.name)
    if not (files and number):
        return None
    texts = (read_text(folder.path / files[name]) for name in named_for_split(files, split))
    return any(int(listed) == int(number[1]) for text in texts for listed in re.findall(r"\d{1,9}", text))


LAYOUT = Layout(
    dataset="7scenes",
    fits=lambda folder: folder.has(r"frame-\d+\.(color|depth|pose)\..*"),
    list_frames=with_cache(_list_frames),
    camera=_camera,
    colour_camera=partial(_camera_in_info, "Color"),
    is_in_split=_is_in_split,
    registration=_registration,
    coding=DepthCoding(invalid=(65535,)),
    facts=SceneFacts(is_metric=True),
)
