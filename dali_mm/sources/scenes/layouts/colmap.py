"""COLMAP: ``images/``, a model in ``sparse/0/`` or the like, and perhaps dense depth in ``stereo/``."""

import os

from dali_mm.errors import DataError, Reason
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.matrices import (
    pose_in_form,
)
from dali_mm.sources.scenes.colmap_model import Photo, read_lenses, read_photos
from dali_mm.sources.scenes.folder import Folder, by_numbers
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Entry, Listing, gather, numbered_names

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
    """Its files of cameras and of images."""
    for inside in _MODEL_FOLDERS:
        for suffix in ("bin", "txt"):
            cameras, images = (
                folder.get(os.path.join(inside, f"{n}.{suffix}")) for n in ("cameras", "images")
            )
            if cameras and images:
                return cameras, images
    return None


def _list_frames(folder: Folder) -> Listing:
    cameras, images = (folder.path / file for file in _model_of(folder) or ())
    lenses, photos = (
        read_lenses(cameras),
        sorted(read_photos(images), key=lambda photo: by_numbers(photo.name)),
    )
    has_depth = any((folder.path / (folder.get(_DEPTH_MAPS) or _DEPTH_MAPS)).rglob("*.[bB][iI][nN]"))

    def entry(photo: Photo) -> Entry:
        where = f"{images}, {photo.name}"
        if photo.camera not in lenses:
            raise DataError(f"{where}: {cameras.name} has no camera {photo.camera}", Reason.BAD_FILE)
        geometric, photometric = (
            f"{_DEPTH_MAPS}/{photo.name}.{kind}.bin" for kind in ("geometric", "photometric")
        )
        return Entry(
            colour=folder.find(f"images/{photo.name}"),
            depth=folder.get(geometric, photometric) or folder.find(geometric) if has_depth else None,
            pose=pose_in_form(photo.pose, "qw qx qy qz tx ty tz", where),
            camera=lenses[photo.camera].camera,
            distortion=lenses[photo.camera].distortion,
        )

    return gather(zip(numbered_names([photo.name for photo in photos]), photos, strict=True), entry)


LAYOUT = Layout(
    dataset="colmap",
    fits=lambda folder: folder.has("images") and _model_of(folder),
    list_frames=_list_frames,
    convention=Convention("world_to_camera", pixel_centre=0.5),
)
