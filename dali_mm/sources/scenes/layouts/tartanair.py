"""TartanAir: ``image_left/000012_left.png``, ``depth_left/000012_left_depth.npy`` and ``pose_left.txt``."""

from collections.abc import Sequence
from functools import partial

from dali_mm.core.media import DepthCoding
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.matrices import (
    TUM_FORM,
)
from dali_mm.sources.scenes.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.layout import Layout, usual_camera
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.numbered import list_along, numbered, read_trajectory

SKY = 1000
CONVENTION = Convention(axes="ned")

_SIDES = ("left", "right")


def side_of(folder: Folder, sides: Sequence[str]) -> str | None:
    """The first of a rig's cameras that has both poses and images."""
    return next((s for s in sides if folder.has(rf"pose_{s}\.txt") and folder.has(f"image_{s}")), None)


def list_side(sides: Sequence[str], folder: Folder) -> Listing:
    side = side_of(folder, sides)
    colours = numbered(folder, f"#_{side}{IMAGE}", f"image_{side}")
    depths = numbered(folder, f"#_{side}_depth{DEPTH}", f"depth_{side}")
    rows = read_trajectory(folder.file(f"pose_{side}.txt"))
    return list_along(folder, colours, depths, dict(enumerate(rows)), TUM_FORM)


LAYOUT = Layout(
    dataset="tartanair",
    fits=lambda folder: side_of(folder, _SIDES),
    list_frames=partial(list_side, _SIDES),
    camera=lambda folder, size: usual_camera(Camera(320, 320, 320, 240, Size(640, 480)), size),
    convention=CONVENTION,
    coding=DepthCoding(far=SKY),
)
