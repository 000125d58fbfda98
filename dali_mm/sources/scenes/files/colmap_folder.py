"""Finds the COLMAP model in a scene's folder, and lists its images as frames."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dali_mm.core.notice import Notice
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.conventions import Convention
from dali_mm.sources.scenes.files.colmap_model import POSE_FORM, ColmapImage, read_cameras, read_images
from dali_mm.sources.scenes.files.folder import Folder, natural_sort_key
from dali_mm.sources.scenes.files.matrices import pose_in_form
from dali_mm.sources.scenes.listing import Entry, Listing, build_listing, frame_numbers

CONVENTION = Convention("world_to_camera", pixel_centre=0.5)
"""How a COLMAP model stores poses and intrinsics."""
MODEL_FOLDERS = (
    "sparse",
    "colmap/sparse",
    "colmap",
    "reconstruction",
    "model",
    "dslr_calibration_undistorted",
    "",
)
"""The subfolders of a scene in which a model is looked for, in order."""

_MAX_MODELS_NAMED = 5


class Model(NamedTuple):
    """The paths of a COLMAP model's files, relative to the scene's folder."""

    cameras: str
    images: str
    points: str | None

    @property
    def name(self) -> str:
        """The folder that holds the model."""
        return os.path.dirname(self.images) or "."


class FrameFiles(NamedTuple):
    """The files that belong to one image of a model."""

    colour: str
    depth: str | None
    masks: tuple[str, ...] = ()


def find_models(folder: Folder, subfolders: Sequence[str] = MODEL_FOLDERS) -> list[Model]:
    """Returns the models in the first of ``subfolders`` that has any, itself or in ``0/``, ``1/`` and so on.

    COLMAP writes several numbered models if it cannot join all images into one.
    """
    for parent in subfolders:
        numbered = folder.matching("[0-9]{1,4}", parent)
        paths = [*(numbered[number] for number in sorted(numbered, key=int)), parent]
        if models := [model for path in paths if (model := _model_in(folder, path))]:
            return models
    return []


def largest_model(folder: Folder, models: Sequence[Model]) -> tuple[Model, list[Notice]]:
    """Returns the first model with the most images, and a notice that names the others if there are any."""
    if len(models) == 1:
        return models[0], []
    counts = {}
    for model in models:
        try:
            counts[model] = len(read_images(folder.path / model.images))
        except DataError:
            counts[model] = -1
    largest, *others = sorted(models, key=lambda model: -counts[model])
    names = [
        f"{model.name} ({counts[model]:,} images)" if counts[model] >= 0 else f"{model.name} (damaged)"
        for model in (largest, *others[:_MAX_MODELS_NAMED])
    ]
    message = (
        f"{folder.path} has {len(models)} COLMAP models. The largest, {names[0]}, is read, and the others "
        f"are not: {', '.join(names[1:])}. To use another, give it a scene folder of its own."
    )
    return largest, [Notice("several COLMAP models", message)]


def list_model(folder: Folder, models: Sequence[Model], files_of: Callable[[str], FrameFiles]) -> Listing:
    """Lists the images of the largest model. ``files_of`` returns the files for an image's name."""
    model, notices = largest_model(folder, models)
    cameras_file, images_file = folder.path / model.cameras, folder.path / model.images
    cameras = read_cameras(cameras_file)
    images = sorted(read_images(images_file), key=lambda image: natural_sort_key(image.name))

    def entry(image: ColmapImage) -> Entry:
        where = f"{images_file}, {image.name}"
        if image.camera_id not in cameras:
            raise DataError(f"{where}: {cameras_file.name} has no camera {image.camera_id}", Reason.BAD_FILE)
        colour, depth, masks = files_of(image.name)
        camera, lens, distortion = cameras[image.camera_id]
        pose = pose_in_form(image.pose, POSE_FORM, where)
        return Entry(colour, depth, pose, camera, masks=masks, distortion=distortion, lens=lens)

    numbers = frame_numbers([image.name for image in images])
    return build_listing(zip(numbers, images, strict=True), entry, notices)


def _model_in(folder: Folder, subfolder: str) -> Model | None:
    for suffix in ("bin", "txt"):
        cameras, images, points = (
            folder.get(os.path.join(subfolder, f"{stem}.{suffix}"))
            for stem in ("cameras", "images", "points3D")
        )
        if cameras and images:
            return Model(cameras, images, points)
    return None
