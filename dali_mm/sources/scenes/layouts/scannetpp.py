"""ScanNet++: ``dslr/`` with nerfstudio's file and ``iphone/`` with a COLMAP model. Each is a scene."""

import os
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from dali_mm.core.depth import MaskRule
from dali_mm.core.notice import Notice
from dali_mm.core.scene import SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.sources.scenes.files import colmap_folder, transforms
from dali_mm.sources.scenes.files.colmap_folder import FrameFiles, find_models, list_model
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.options import FolderOptions

_DSLR_FILE = "dslr/nerfstudio/transforms.json"
_DSLR_IMAGES = "dslr/resized_images"
_UNDISTORTED_FILE = "dslr/nerfstudio/transforms_undistorted.json"
# The download and the dataset's own toolbox use different names for the undistorted images and masks.
_UNDISTORTED_IMAGES = ("dslr/resized_undistorted_images", "dslr/undistorted_images")
_UNDISTORTED_MASKS = ("dslr/resized_undistorted_masks", "dslr/undistorted_anon_masks")


def _list_dslr(folder: Folder) -> Listing:
    """Lists the fisheye photos, or the undistorted ones if only those were downloaded."""
    if folder.get(_DSLR_IMAGES):
        file, images = _DSLR_FILE, _DSLR_IMAGES
        masks, depths = folder.get("dslr/resized_anon_masks"), folder.get("dslr/render_depth")
    else:
        file, images = _UNDISTORTED_FILE, folder.get(*_UNDISTORTED_IMAGES) or _DSLR_IMAGES
        masks, depths = folder.get(*_UNDISTORTED_MASKS), None  # Depth is rendered for the fisheye camera.

    def with_paths(frame: dict[str, Any], where: str) -> dict[str, Any]:
        name = frame["file_path"]
        if frame.get("is_bad"):
            raise DataError(f"{where}: the dataset marks {name:.80} with is_bad", Reason.FILTERED)
        # The benchmark's test scenes list their test frames, but come without those images.
        if ", test_frames[" in where and not folder.get(f"{images}/{name}"):
            raise DataError(f"{where}: the test frame {name:.80} has no image", Reason.UNPAIRED)
        return frame | {
            "file_path": f"{images}/{name}",
            "mask_path": masks and frame.get("mask_path") and f"{masks}/{frame['mask_path']}",
            "depth_path": depths and f"{depths}/{os.path.splitext(name)[0]}.png",
        }

    return transforms.list_transforms(folder, file, lists=("frames", "test_frames"), amend=with_paths)


def _list_iphone(folder: Folder) -> Listing:
    """Lists the video's frames that have a pose. Depth from the mesh is preferred to the phone's own."""
    depths, masks = folder.get("iphone/render_depth", "iphone/depth"), folder.get("iphone/rgb_masks")

    def files_of(name: str) -> FrameFiles:
        path = PurePosixPath(name)
        return FrameFiles(
            folder.find(f"iphone/rgb/{path.name}"),
            depths and folder.find(f"{depths}/{path.stem}.png"),
            (folder.find(f"{masks}/{path.stem}.png"),) if masks else (),
        )

    return list_model(folder, _iphone_models(folder), files_of)


def _iphone_models(folder: Folder) -> list[colmap_folder.Model]:
    return find_models(folder, ["iphone/colmap"])


def _cameras(folder: Folder, options: FolderOptions) -> dict[str, Layout]:
    layout, layouts = replace(LAYOUT, parts=None), {}
    if folder.get(_DSLR_IMAGES, *_UNDISTORTED_IMAGES):
        layouts["dslr"] = layout
    if folder.get("iphone/rgb") and _iphone_models(folder):
        layouts["iphone"] = replace(
            layout,
            list_frames=_list_iphone,
            convention=colmap_folder.CONVENTION,
            model_folders=("iphone/colmap",),
        )
    elif folder.get("iphone"):
        message = (
            f"{folder.path / 'iphone'} is not read, because it lacks rgb/ or colmap/. The ScanNet++ toolbox "
            "extracts rgb/ from the video."
        )
        if not layouts:
            raise DataError(message, Reason.MISSING_FILE)
        layouts["dslr"] = replace(layout, notices=(Notice("unread iPhone video", message),))
    return layouts


LAYOUT = Layout(
    dataset="scannetpp",
    fits=lambda folder: (
        folder.has("dslr|iphone") and folder.get(_DSLR_FILE, _UNDISTORTED_FILE, "iphone/colmap")
    ),
    list_frames=_list_dslr,
    convention=transforms.CONVENTION,
    mask_rules=(MaskRule(threshold=254),),
    facts=SceneFacts(is_metric=True),
    parts=_cameras,
    model_folders=("dslr/colmap",),
)
