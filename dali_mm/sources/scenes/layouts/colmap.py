"""COLMAP: ``images/``, a model in a folder such as ``sparse/0/``, and optional depth in ``stereo/``."""

from dali_mm.core.scene import SceneFacts
from dali_mm.sources.scenes.files.colmap_folder import (
    CONVENTION,
    MODEL_FOLDERS,
    FrameFiles,
    find_models,
    list_model,
)
from dali_mm.sources.scenes.files.folder import IMAGE_SUFFIXES, Folder, find_or_downscaled
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.storage.tree import names_below

_DEPTH_MAPS = "stereo/depth_maps"


def _list_frames(folder: Folder) -> Listing:
    names = names_below(folder.path / (folder.get(_DEPTH_MAPS) or _DEPTH_MAPS))
    has_depth = any(name.lower().endswith(".bin") for name in names)

    def files_of(name: str) -> FrameFiles:
        colour = find_or_downscaled(folder, f"images/{name}", IMAGE_SUFFIXES)
        if not has_depth:
            return FrameFiles(colour, None)
        geometric, photometric = (f"{_DEPTH_MAPS}/{name}.{kind}.bin" for kind in ("geometric", "photometric"))
        # If neither depth map exists, ``find`` raises the error that names the missing file.
        return FrameFiles(colour, folder.get(geometric, photometric) or folder.find(geometric))

    return list_model(folder, find_models(folder), files_of)


LAYOUT = Layout(
    dataset="colmap",
    fits=lambda folder: folder.has("images(_[0-9]{1,2})?") and find_models(folder),
    list_frames=_list_frames,
    convention=CONVENTION,
    facts=SceneFacts(is_ordered=False),
    model_folders=MODEL_FOLDERS,
)
