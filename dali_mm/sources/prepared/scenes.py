"""Encodes and decodes what a record says about a scene as a whole."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dali_mm.core.media import Blob, Extent
from dali_mm.core.sample import Sample
from dali_mm.core.scene import Covisibility, Frame, FrameLabel, Frames, Scene, SceneFacts
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Floats
from dali_mm.sources.scenes.undistorted import undistorted
from dali_mm.storage.cache import cached_array
from dali_mm.storage.files import is_remote, read_blob


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    """The ``covisibility`` function of a scene whose matrix lies in a tar."""

    extent: Extent
    frames: int

    def __call__(self) -> Covisibility:
        """Returns the matrix."""
        return read_matrix(self.extent, self.frames)


def scene_entry(scene: Scene) -> list[Any]:
    """Returns the JSON values of a scene, apart from its frames. Version 1 has only the first three."""
    matrix = scene.covisibility.extent[1:] if isinstance(scene.covisibility, StoredMatrix) else None
    facts = scene.facts._asdict()
    if scene.facts.has_intrinsics:  # Earlier releases, which lack this fact, can then read the record.
        del facts["has_intrinsics"]
    return [scene.name, scene.frames_without_depth, scene.distortion, facts, matrix]


def read_scene(tar: str, entry: list[Any], frames: Frames) -> Scene:
    """Returns the scene that ``scene_entry`` described, whose matrix lies in ``tar``."""
    name, frames_without_depth, distortion, *since_version_2 = entry
    facts, matrix = since_version_2 or ({}, None)
    scene = Scene(frames, name, frames_without_depth, distortion, SceneFacts(**facts))
    if matrix is None:
        return scene
    return replace(scene, covisibility=StoredMatrix(Extent(tar, *map(int, matrix)), len(frames)))


def with_scene(sample: Sample, scene: Scene) -> Sample:
    """Returns the sample with this scene in place of its own."""
    turns = tuple(
        replace(turn, parts=tuple(scene if isinstance(part, Scene) else part for part in turn.parts))
        for turn in sample.turns
    )
    return replace(sample, turns=turns)


def undistorted_sample(sample: Sample) -> Sample:
    """Returns the sample with a scene whose frames are undistorted as they are read."""
    if not isinstance(scene := sample.geometry, Scene):
        return sample
    sample = replace(sample, notices=tuple(one for one in sample.notices if one.topic != "lens distortion"))
    return with_scene(sample, replace(scene, frames=_UndistortedFrames(scene.frames), distortion=0.0))


@dataclass(frozen=True, slots=True)
class _UndistortedFrames:
    frames: Frames

    @property
    def poses(self) -> Floats:
        return self.frames.poses

    def label(self, index: int) -> FrameLabel:
        return self.frames.label(index)

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int) -> Frame:
        return undistorted(self.frames[index])


def matrix_bytes(covisibility: Covisibility) -> bytes:
    """Returns the rows and columns of the scene's usable frames, as little-endian float32."""
    return covisibility.matrix[np.ix_(covisibility.indexes, covisibility.indexes)].astype("<f4").tobytes()


def read_matrix(extent: Extent, frames: int) -> Covisibility:
    """Returns the matrix at ``extent`` as a memory map. From an object store, it is first cached on disk."""
    blob, shape = Blob("a covisibility matrix", None, extent), (frames, frames)
    if extent.length != 4 * math.prod(shape):
        raise DataError(f"{extent.file}: its index is damaged: a matrix has the wrong size", Reason.BAD_FILE)
    if is_remote(blob):
        owner = f"covisibility at byte {extent.start} of {extent.file}"
        values = cached_array(owner, extent, "<f4", lambda: [np.frombuffer(read_blob(blob), "<f4")])
        return Covisibility(values.reshape(shape), np.arange(frames))
    try:
        return Covisibility(np.memmap(extent.file, "<f4", "r", extent.start, shape), np.arange(frames))
    except (OSError, ValueError) as error:
        raise DataError(f"{extent.file}: {blob.name} cannot be read: {error}", Reason.BAD_FILE) from None
