"""Replica as rendered for NICE-SLAM: ``results/frame000012.jpg``, ``depth000012.png`` and ``traj.txt``."""

from dali_mm.core.scene import SceneFacts
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.files.folder import DEPTH, IMAGE, Folder
from dali_mm.sources.scenes.files.numbered import list_with_trajectory, numbered, read_trajectory
from dali_mm.sources.scenes.layout import Layout, published_camera
from dali_mm.sources.scenes.listing import Listing

_CAMERA = Camera(600, 600, 599.5, 339.5, Size(1200, 680))


def _list_frames(folder: Folder) -> Listing:
    colours, depths = (
        numbered(folder, pattern, "results") for pattern in (f"frame#{IMAGE}", f"depth#{DEPTH}")
    )
    lines = read_trajectory(folder.file("traj.txt"))
    return list_with_trajectory(folder, colours, depths, dict(enumerate(lines)), "matrix")


LAYOUT = Layout(
    dataset="replica",
    fits=lambda folder: folder.has(r"traj\.txt") and folder.has("results"),
    list_frames=_list_frames,
    camera=lambda folder, size: published_camera(_CAMERA, size),
    convention=Convention(depth_scale=6553.5),
    facts=SceneFacts(is_metric=True, is_synthetic=True),
)
