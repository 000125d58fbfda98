"""ScanNet exports: ``color/N.jpg``, ``depth/N.png``, ``pose/N.txt`` and ``intrinsic/``."""

import re
from dataclasses import replace
from pathlib import Path

from dali_mm.core.media import DepthCoding
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.matrices import read_camera
from dali_mm.sources.scenes.layout import Layout, Listing
from dali_mm.sources.scenes.numbered import list_numbered, numbered
from dali_mm.storage.files import list_folder

_SENSOR_SIZES = (Size(640, 480), Size(1296, 968))


def _list_frames(folder: Path) -> Listing:
    patterns = {"color": r"#\.(?:jpe?g|png)", "depth": r"#\.png", "pose": r"#\.txt"}
    return list_numbered(folder, *(numbered(list_folder(folder / sub), p) for sub, p in patterns.items()))


def _fitted(camera: Camera) -> Camera | None:
    """The exporter can resize images and leave the intrinsics as they were. The principal point tells."""
    for size in (camera.size, *_SENSOR_SIZES):
        if abs(camera.cx / size.width - 0.5) < 0.06 and abs(camera.cy / size.height - 0.5) < 0.06:
            return replace(camera, size=size).resized(camera.size)
    return None


def _depth_camera(folder: Path, size: Size) -> Camera:
    camera = read_camera(folder / "intrinsic" / "intrinsic_depth.txt", size)
    return _fitted(camera) or camera


def _colour_camera(folder: Path, size: Size) -> Camera | None:
    try:
        return _fitted(read_camera(folder / "intrinsic" / "intrinsic_color.txt", size))
    except DataError as error:
        if error.reason is Reason.MISSING_FILE:
            return None
        raise


SCANNET = Layout(
    dataset="scannet",
    telltale=re.compile("pose|intrinsic"),
    coding=DepthCoding(far=80),
    list_frames=_list_frames,
    depth_camera=_depth_camera,
    colour_camera=_colour_camera,
)
