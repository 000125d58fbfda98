"""ScanNet exports: ``color/N.jpg``, ``depth/N.png``, ``pose/N.txt`` and ``intrinsic/``."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from dali_mm.core.media import DepthCoding
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.matrices import read_camera
from dali_mm.sources.scenes.layout import Layout, Listing
from dali_mm.sources.scenes.numbered import list_numbered, numbered
from dali_mm.storage.files import list_folder

_SENSOR_SIZES = (Size(640, 480), Size(1296, 968))
# How far the principal point is from the middle, as a part of the side.
_CENTRED, _PLAUSIBLE = 0.02, 0.1

_log = logging.getLogger("dali_mm")


def _list_frames(folder: Path) -> Listing:
    patterns = {"color": r"#\.(?:jpe?g|png)", "depth": r"#\.png", "pose": r"#\.txt"}
    return list_numbered(folder, *(numbered(list_folder(folder / sub), p) for sub, p in patterns.items()))


def _off_centre(camera: Camera) -> float:
    width, height = camera.size
    return max(abs((camera.cx + 0.5) / width - 0.5), abs((camera.cy + 0.5) / height - 0.5))


def _read_fitted(path: Path, size: Size) -> Camera:
    """The exporter can resize images and leave the intrinsics as they were. The principal point tells."""
    camera = read_camera(path, size)
    best = min([camera, *(replace(camera, size=sensor) for sensor in _SENSOR_SIZES)], key=_off_centre)
    return best.resized(size) if _off_centre(best) < _CENTRED else camera


def _colour_camera(folder: Path, size: Size) -> Camera | None:
    path = folder / "intrinsic" / "intrinsic_color.txt"
    if not path.exists():
        return None
    camera = _read_fitted(path, size)
    if _off_centre(camera) < _PLAUSIBLE:
        return camera
    _log.warning("%s does not fit %s images; colour is taken to have the depth's field of view", path, size)
    return None


SCANNET = Layout(
    dataset="scannet",
    telltale=re.compile("pose|intrinsic"),
    coding=DepthCoding(far=80),
    list_frames=_list_frames,
    depth_camera=lambda folder, size: _read_fitted(folder / "intrinsic" / "intrinsic_depth.txt", size),
    colour_camera=_colour_camera,
)
