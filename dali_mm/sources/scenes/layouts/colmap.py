"""COLMAP: ``images/``, a model in a folder such as ``sparse/0/``, and optional depth in ``stereo/``."""

import os

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.matrices import (
    pose_in_form,
)
from dali_mm.sources.scenes.colmap_model import ColmapImage, read_cameras, read_images
from dali_mm.sources.scenes.folder import Folder, natural_sort_key
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, Listing, build_listing, frame_numbers

_MODEL_FOLDERS = (
    "sparse/0",
    "sparse",
    "colmap/sparse/0",
    "colmap",
    "reconstruction",
    "model",
    "dslr_calibration_undistorted",
    "",
)
_DEPTH_MAPS = "stereo/depth_maps"


def _model_of(folder: Folder) -> tuple[str, str] | None:
    """Returns the paths of the model's cameras file and images file, or None if there is no model."""
    for subfolder in _MODEL_FOLDERS:
        for suffix in ("bin", "txt"):
            cameras, images = (
                folder.get(os.path.join(subfolder, f"{stem}.{suffix}")) for stem in ("cameras", "images")
            )
            if cameras and images:
                return cameras, images
    return None


def _list_frames(folder: Folder) -> Listing:
    cameras_file, images_file = (folder.path / file for file in _model_of(folder) or ())
    cameras = read_cameras(cameras_file)
    images = sorted(read_images(images_file), key=lambda image: natural_sort_key(image.name))
    has_depth = any((folder.path / (folder.get(_DEPTH_MAPS) or _DEPTH_MAPS)).rglob("*.[bB][iI][nN]"))

    def entry(image: ColmapImage) -> Entry:
        where = f"{images_file}, {image.name}"
        if image.camera_id not in cameras:
            raise DataError(f"{where}: {cameras_file.name} has no camera {image.camera_id}", Reason.BAD_FILE)
        geometric, photometric = (
            f"{_DEPTH_MAPS}/{image.name}.{kind}.bin" for kind in ("geometric", "photometric")
        )
        colour = folder.find(f"images/{image.name}")
        depth = None
        if has_depth:
            # If neither depth map exists, ``find`` raises the error that names the missing file.
            depth = folder.get(geometric, photometric) or folder.find(geometric)
        return Entry(
            colour=colour,
            depth=depth,
            pose=pose_in_form(image.pose, "qw qx qy qz tx ty tz", where),
            camera=cameras[image.camera_id].camera,
            distortion=cameras[image.camera_id].distortion,
        )

    return build_listing(zip(frame_numbers([image.name for image in images]), images, strict=True), entry)


LAYOUT = Layout(
    dataset="colmap",
    fits=lambda folder: folder.has("images") and _model_of(folder),
    list_frames=_list_frames,
    convention=Convention("world_to_camera", pixel_centre=0.5),
)
