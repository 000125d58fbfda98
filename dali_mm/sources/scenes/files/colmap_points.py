"""Gives frames sparse depth from the 3D points of a COLMAP model."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.core.notice import Notice
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Floats
from dali_mm.media.sparse_depth import POINT, Points
from dali_mm.sources.scenes.files.colmap_folder import Model, find_models, largest_model
from dali_mm.sources.scenes.files.colmap_model import (
    POSE_FORM,
    ColmapCamera,
    ColmapImage,
    read_cameras,
    read_images,
    read_points,
)
from dali_mm.sources.scenes.files.folder import Folder
from dali_mm.sources.scenes.files.matrices import pose_in_form
from dali_mm.sources.scenes.layout import Layout
from dali_mm.sources.scenes.listing import Listing
from dali_mm.storage.cache import cached_array, file_stamp

_ROW = np.dtype([("image", "<u4"), ("point", POINT)])
_MAPPED_TABLES = 32
"""The number of cached tables that are kept mapped."""


@dataclass(frozen=True, slots=True)
class SparseDepth:
    """The points that each frame of a listing has observed.

    A point lies at the keypoint that COLMAP detected, and not at its own projection. So it sits on the
    feature in the image, and a wrong pose makes the views disagree.
    """

    folder: Path
    model: Model
    stamp: object
    rows: NDArray[np.intp]
    """For each frame, the first row of its points in the model's table and the row after its last."""
    scale: float
    """The length, in the unit of the frames' poses, of one unit of the model."""

    @classmethod
    def open(
        cls, folder: Folder, subfolders: Sequence[str], listing: Listing, poses: Floats
    ) -> "SparseDepth":
        """Matches the frames of a listing with the images of the COLMAP model in one of ``subfolders``.

        ``poses`` are the frames' camera-to-world poses. Raises ``DataError`` with ``Reason.NO_DEPTH`` if no
        model has points for these frames, and with another reason if the model is damaged.
        """
        models = find_models(folder, subfolders)
        model = largest_model(folder, models)[0] if models else None
        if model is None or model.points is None:
            raise DataError(f"{folder.path} has no COLMAP model with a points3D file", Reason.NO_DEPTH)
        images_file = folder.path / model.images
        images, cameras = read_images(images_file), read_cameras(folder.path / model.cameras)
        matches = {
            frame: image
            for frame, image in enumerate(_matching_images(listing, images))
            if image is not None and _has_camera(listing, frame, cameras.get(images[image].camera_id))
        }
        if not matches:
            raise DataError(
                f"no image in {images_file} has the name and the camera of a frame of the scene",
                Reason.NO_DEPTH,
            )
        stamp = tuple(file_stamp(folder.path / file) for file in model if file)
        image_of_row = _table(folder.path, model, stamp)["image"]
        rows = np.zeros((len(poses), 2), np.intp)
        rows[list(matches)] = np.searchsorted(
            image_of_row, [(image, image + 1) for image in matches.values()]
        )
        frames = [frame for frame in matches if rows[frame, 1] > rows[frame, 0]]
        if not frames:
            raise DataError(f"the images in {images_file} have observed no 3D point", Reason.NO_DEPTH)
        # A tool that converts a model may also rescale it, as Instant-NGP's does.
        centres = np.linalg.inv([_pose(images[matches[frame]]) for frame in frames])[:, :3, 3]
        spread, model_spread = (
            np.linalg.norm(points.std(axis=0)) for points in (poses[frames, :3, 3], centres)
        )
        return cls(
            folder.path, model, stamp, rows, float(spread / model_spread) if model_spread > 1e-9 else 1.0
        )

    @property
    def has_points(self) -> NDArray[np.bool_]:
        """Whether each frame has observed any point."""
        return np.asarray(self.rows[:, 1] > self.rows[:, 0])

    def blob(self, frame: int, colour: Blob) -> Blob | None:
        """Returns the encoded points of a frame, or None if it has none. They are named after ``colour``."""
        start, end = self.rows[frame]
        points: Points = _table(self.folder, self.model, self.stamp)["point"][start:end].copy()
        points["z"] *= self.scale
        return Blob(f"{colour.name}.points", points.tobytes()) if len(points) else None


def with_sparse_depth(folder: Folder, layout: Layout, listing: Listing) -> tuple[Listing, SparseDepth | None]:
    """Returns the listing without its depth maps, and the sparse depth that replaces them.

    If the scene has no points, the listing keeps its depth maps and gets a notice.
    """
    poses = layout.convention.poses(listing.poses.astype(np.float64))
    try:
        sparse_depth = SparseDepth.open(folder, layout.model_folders, listing, poses)
    except DataError as error:
        if error.reason is not Reason.NO_DEPTH:
            raise
        notice = Notice("no sparse depth", f"`sparse_depth` has no effect on a scene: {error}.")
        return replace(listing, notices=(*listing.notices, notice)), None
    no_depths, unit_scales = np.zeros(len(poses), "S1"), np.ones_like(listing.depth_scales)
    return replace(listing, depths=no_depths, depth_scales=unit_scales), sparse_depth


def _matching_images(listing: Listing, images: Sequence[ColmapImage]) -> Iterator[int | None]:
    """Yields, for each frame, the index of the image whose name shares the longest ending with its path."""
    endings = [_endings(image.name) for image in images]
    counts = Counter(ending for names in endings for ending in names)
    indexes = {name: index for index, names in enumerate(endings) for name in names if counts[name] == 1}
    indexes |= {names[0]: index for index, names in enumerate(endings)}
    for path in listing.colours.tolist():
        yield next((indexes[name] for name in _endings(os.fsdecode(path)) if name in indexes), None)


def _endings(path: str) -> list[str]:
    """Returns the path without its suffix, and then without more and more of its folders."""
    parts = os.path.splitext(path.replace("\\", "/").casefold())[0].split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _has_camera(listing: Listing, frame: int, expected: ColmapCamera | None) -> bool:
    """Returns whether a frame can be the image that the model saw, and was not undistorted or cropped."""
    if expected is None:
        return False
    camera = listing.camera(frame).resized(expected.camera.size)
    has_lost_lens = listing.lenses[frame] is None and expected.distortion > 2
    return abs(camera.fx / expected.camera.fx - 1) < 0.01 and not has_lost_lens


def _pose(image: ColmapImage) -> Floats:
    return pose_in_form(image.pose, POSE_FORM, image.name)


@lru_cache(maxsize=_MAPPED_TABLES)
def _table(folder: Path, model: Model, stamp: object) -> NDArray[Any]:
    """Returns a row for each observation in the model, in the order of its images. It is cached on disk."""
    return cached_array(f"{folder / model.images}: points", stamp, _ROW, lambda: _observations(folder, model))


def _observations(folder: Path, model: Model) -> Iterator[NDArray[Any]]:
    cameras = read_cameras(folder / model.cameras)
    ids, positions = read_points(folder / str(model.points))
    if not len(ids):
        return
    for index, image in enumerate(read_images(folder / model.images, with_keypoints=True)):
        try:
            pose, (width, height) = _pose(image), cameras[image.camera_id].camera.size
        except (DataError, KeyError):
            continue  # The listing reports such an image.
        point_indexes = np.searchsorted(ids, image.keypoints["id"]).clip(max=len(ids) - 1)
        is_known = ids[point_indexes] == image.keypoints["id"]
        keypoints, point_indexes = image.keypoints[is_known], point_indexes[is_known]
        rows = np.empty(len(keypoints), _ROW)
        rows["image"], points = index, rows["point"]
        with np.errstate(all="ignore"):
            points["x"], points["y"] = keypoints["x"] / width, keypoints["y"] / height
            points["z"], points["id"] = positions[point_indexes] @ pose[2, :3] + pose[2, 3], point_indexes
        yield rows[points["z"] > 0]
