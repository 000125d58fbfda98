"""DL3DV-10K: nerfstudio's files in a folder whose name is a hash of 64 hexadecimal digits."""

import re

from dali_mm.core.scene import SceneFacts
from dali_mm.sources.scenes.files.colmap_folder import MODEL_FOLDERS
from dali_mm.sources.scenes.files.transforms import CONVENTION, list_transforms
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.layouts.nerf import mixes_splits, of_split

_HASH = re.compile("[0-9a-f]{64}")

LAYOUT: Layout = Layout(
    dataset="dl3dv",
    fits=lambda folder: _HASH.fullmatch(folder.name) and folder.has(r"transforms\.json"),
    list_frames=lambda folder: list_transforms(folder, "transforms.json"),
    convention=CONVENTION,
    float_scale=1000,
    of_split=lambda split: of_split(LAYOUT, split),
    mixes_splits=mixes_splits,
    facts=SceneFacts(is_ordered=True),
    model_folders=MODEL_FOLDERS,
)
