"""ScanNet exports: ``color/N.jpg``, ``depth/N.png``, ``pose/N.txt`` and ``intrinsic/``."""

from dataclasses import replace
from pathlib import Path

from dali_mm.core.depth import DepthCoding
from dali_mm.core.notice import Notice
from dali_mm.core.scene import SceneFacts
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.scenes.files.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.files.matrices import read_camera
from dali_mm.sources.scenes.files.numbered import list_numbered, numbered
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.listing_cache import with_cache

_SENSOR_SIZES = (Size(640, 480), Size(1296, 968))
# The limits on ``_off_centre`` below which a camera counts as centred, and as plausible.
_CENTRED, _PLAUSIBLE = 0.02, 0.1


def _list_frames(folder: Folder) -> Listing:
    patterns = {"color": f"#{IMAGE}", "depth": f"#{DEPTH}", "pose": r"#\.txt"}
    return list_numbered(
        folder, *(numbered(folder, pattern, subfolder) for subfolder, pattern in patterns.items())
    )


def _off_centre(camera: Camera) -> float:
    """Returns how far the principal point is from the image's centre, as a fraction of its side."""
    width, height = camera.size
    return max(abs((camera.cx + 0.5) / width - 0.5), abs((camera.cy + 0.5) / height - 0.5))


def _read_fitted(path: Path, size: Size) -> Camera:
    """Reads a camera, and rescales it to ``size`` if it describes the sensor's original resolution.

    ScanNet's exporter can resize images and leave the intrinsics unchanged. The resolution that they describe
    is taken to be the one that puts the principal point at the centre.
    """
    camera = read_camera(path, size)
    best = min([camera, *(replace(camera, size=sensor) for sensor in _SENSOR_SIZES)], key=_off_centre)
    return best.resized(size) if _off_centre(best) < _CENTRED else camera


def _colour_camera(folder: Folder, size: Size) -> Camera | Notice | None:
    if not (file := folder.get("intrinsic/intrinsic_color.txt")):
        return None
    path = folder.path / file
    camera = _read_fitted(path, size)
    if _off_centre(camera) < _PLAUSIBLE:
        return camera
    message = f"{path} does not fit {size} images; colour is taken to have the depth's field of view."
    return Notice("colour intrinsics that do not fit", message)


def _camera(folder: Folder, size: Size) -> Camera:
    has_depth = folder.has(f"[0-9]+{DEPTH}", "depth")
    return _read_fitted(folder.file(f"intrinsic/intrinsic_{'depth' if has_depth else 'color'}.txt"), size)


LAYOUT = Layout(
    dataset="scannet",
    fits=lambda folder: folder.has("color") and folder.has("pose|intrinsic"),
    list_frames=with_cache(_list_frames),
    camera=_camera,
    colour_camera=_colour_camera,
    coding=DepthCoding(far=80),
    facts=SceneFacts(is_metric=True),
)
