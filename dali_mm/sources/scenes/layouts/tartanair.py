"""TartanAir: ``image_left/000012_left.png``, ``depth_left/000012_left_depth.npy`` and ``pose_left.txt``."""

from collections.abc import Sequence
from functools import partial

from dali_mm.core.depth import DepthCoding
from dali_mm.core.scene import SceneFacts
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.files.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.files.matrices import (
    TUM_FORM,
)
from dali_mm.sources.scenes.files.numbered import list_with_trajectory, numbered, read_trajectory
from dali_mm.sources.scenes.layout import Layout, published_camera
from dali_mm.sources.scenes.listing import Listing

SKY_DEPTH = 1000
"""The depth, in metres, from which a pixel counts as sky and is masked."""
CONVENTION = Convention(axes="ned")
"""TartanAir's poses use north-east-down axes: x forward, y right and z down."""

_SIDES = ("left", "right")


def side_of(folder: Folder, sides: Sequence[str]) -> str | None:
    """Returns the first of the rig's cameras, named by ``sides``, that has both poses and images."""
    return next(
        (side for side in sides if folder.has(rf"pose_{side}\.txt") and folder.has(f"image_{side}")), None
    )


def list_side(sides: Sequence[str], folder: Folder) -> Listing:
    """Lists the frames of the camera that ``side_of`` chooses."""
    side = side_of(folder, sides)
    colours = numbered(folder, f"#_{side}{IMAGE}", f"image_{side}")
    depths = numbered(folder, f"#_{side}_depth{DEPTH}", f"depth_{side}")
    lines = read_trajectory(folder.file(f"pose_{side}.txt"))
    return list_with_trajectory(folder, colours, depths, dict(enumerate(lines)), TUM_FORM)


LAYOUT = Layout(
    dataset="tartanair",
    fits=lambda folder: side_of(folder, _SIDES),
    list_frames=partial(list_side, _SIDES),
    camera=lambda folder, size: published_camera(Camera(320, 320, 320, 240, Size(640, 480)), size),
    convention=CONVENTION,
    facts=SceneFacts(is_metric=True, is_synthetic=True),
    coding=DepthCoding(sky=SKY_DEPTH),
)
