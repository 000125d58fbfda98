"""G2VLM's flat folders: ``00012.jpg``, ``00012.png`` and ``00012.txt`` beside ``depth_intrinsic.txt``."""

import re
from pathlib import Path

from dali_mm.core.media import DepthCoding
from dali_mm.sources.matrices import read_camera
from dali_mm.sources.scenes.layout import Layout, Listing
from dali_mm.sources.scenes.numbered import list_numbered, numbered
from dali_mm.storage.files import list_folder


def _list_frames(folder: Path) -> Listing:
    entries = list_folder(folder)
    return list_numbered(folder, *(numbered(entries, p) for p in (r"#\.jpe?g", r"#\.png", r"#\.txt")))


FLAT = Layout(
    dataset="scannet",
    telltale=re.compile(r"depth_intrinsic\.txt|\d{5}\.txt", re.IGNORECASE),
    coding=DepthCoding(far=80),
    list_frames=_list_frames,
    depth_camera=lambda folder, size: read_camera(folder / "depth_intrinsic.txt", size),
)
