"""G2VLM's flat folders: ``00012.jpg``, ``00012.png`` and ``00012.txt`` beside ``depth_intrinsic.txt``."""

from dali_mm.core.depth import DepthCoding
from dali_mm.core.scene import SceneFacts
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.matrices import read_camera
from dali_mm.sources.scenes.files.numbered import list_numbered, numbered
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing


def _list_frames(folder: Folder) -> Listing:
    return list_numbered(
        folder, *(numbered(folder, pattern) for pattern in (r"#\.jpe?g", r"#\.png", r"#\.txt"))
    )


LAYOUT = Layout(
    dataset="scannet",
    fits=lambda folder: folder.has(r"depth_intrinsic\.txt|\d{5}\.txt") and folder.has(r"\d+\.jpe?g"),
    list_frames=_list_frames,
    camera=lambda folder, size: read_camera(folder.file("depth_intrinsic.txt"), size),
    coding=DepthCoding(far=80),
    facts=SceneFacts(is_metric=True),
)
