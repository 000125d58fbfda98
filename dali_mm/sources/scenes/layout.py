"""The interface that each layout of a scene folder implements."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from dali_mm.core.depth import DepthCoding, MaskRule, Registration
from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.notice import Notice
from dali_mm.core.scene import Covisibility, SceneFacts
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.listing import Listing
from dali_mm.sources.scenes.options import FolderOptions


def file_in_folder(folder: Path, path: str) -> Blob:
    """Returns the file at a path of a scene's listing."""
    return Blob(os.path.join(folder, path))


@dataclass(frozen=True, slots=True)
class Layout:
    """How to recognise and read the scene folders of one dataset or tool."""

    dataset: str
    """The dataset's name. It is the first part of each view's name, which G2VLM's loss reads."""
    fits: Callable[[Folder], object]
    """Returns a true value if a folder is a scene of this layout, judged by file names alone."""
    list_frames: Callable[[Folder], Listing]
    """Returns the frames of a scene."""
    camera: Callable[[Folder, Size], Camera | None] = lambda folder, size: None
    """Returns the camera that all frames share, or None if the listing has the cameras. The size is that of
    the depth maps, or that of the colour images in a scene without depth."""
    colour_camera: Callable[[Folder, Size], Camera | Notice | None] = lambda folder, size: None
    """Returns the camera of the colour images, or None if they have the same field of view as ``camera``.
    A notice says why a stated one is not used."""
    registration: Callable[[Camera], Registration | None] = lambda camera: None
    """Given the camera of the depth maps, says where the colour camera sits, if that is elsewhere. Depth and
    poses are then moved there."""
    convention: Convention = Convention()  # noqa: RUF009
    coding: DepthCoding = DepthCoding()  # noqa: RUF009
    float_scale: float = 1.0
    """Replaces the convention's ``depth_scale`` when depth is stored as floats."""
    of_split: Callable[[str], "Layout | None"] = lambda split: None
    """Returns a layout that reads only the frames of a split, if the dataset's own files define splits.
    Otherwise it returns None."""
    is_in_split: Callable[[str, Folder, FolderOptions], bool | None] = lambda split, folder, options: None
    """Returns whether a scene belongs to a split by its dataset's usual division, or None if there is none.
    A user's own list of scenes takes precedence."""
    mixes_splits: Callable[[Folder], bool] = lambda folder: False
    """Returns whether ``list_frames`` gives both the training frames and the test frames of a scene."""
    place: Callable[[Path], str | None] | None = None
    """Returns the place that a scene shows, for a dataset whose names do not tell."""
    is_depth_stretched: bool = False
    """Whether depth maps cover the colour image's field of view at an unrelated aspect ratio."""
    normal_axes: str | None = None
    """The camera axes in which normals are stored, if they are not those of the poses."""
    colour_ref: Callable[[ImageRef], ImageRef] = lambda colour: colour
    """Completes the reference to a frame's colour image, if decoding needs more than its file."""
    blob: Callable[[Path, str], Blob] = file_in_folder
    """Returns the file that a path in the listing stands for, given the scene's folder."""
    model_folders: tuple[str, ...] = ()
    """The subfolders that may hold a COLMAP model of the frames, from which ``sparse_depth`` is taken."""
    mask_rules: tuple[MaskRule, ...] = ()
    """How to read each of a frame's masks, in order. For any further mask, light pixels mark valid depth."""
    facts: SceneFacts = SceneFacts()  # noqa: RUF009
    notices: tuple[Notice, ...] = ()
    """What to report for each scene. A listing can have notices too."""
    covisibility: Callable[[Path, Listing], Covisibility | None] = lambda folder, listing: None
    """Reads the covisibility of all frames of a listing, if the dataset comes with it."""
    parts: Callable[[Folder, FolderOptions], Mapping[str, "Layout"]] | None = None
    """If a folder may hold several scenes, such as one for each camera, returns the layout of each by its
    name. An empty mapping means that the folder is one scene. It is called for every folder when the source
    opens, so it should judge by few file names."""
    of_part: Callable[[str], "Layout"] | None = None
    """Returns the layout of one of the ``parts`` by its name, if a folder may hold thousands of them."""
    for_scene: Callable[["Layout", Folder, FolderOptions], "Layout"] = lambda layout, folder, options: layout
    """Returns the layout adapted to what one scene's files and the source's keys say. It is called when the
    scene is first read, before its frames are listed."""


def published_camera(camera: Camera, size: Size) -> Camera | None:
    """Returns a dataset's published camera if it fits images of ``size``, or else None.

    The camera also fits resized images, but not images with another aspect ratio.
    """
    expected_height = size.width * camera.size.height / camera.size.width
    return camera if abs(expected_height - size.height) <= 1 else None
