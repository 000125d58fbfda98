"""Encodes and decodes what a record says about a scene as a whole."""

from dataclasses import dataclass, replace
from typing import Any

from dali_mm.core.media import Extent
from dali_mm.core.sample import Sample
from dali_mm.core.scene import Covisibility, Frame, FrameLabel, Frames, Scene, SceneFacts
from dali_mm.geometry.camera import Floats
from dali_mm.sources.prepared.covisibility import read_matrix
from dali_mm.sources.undistorted import undistorted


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
    return [scene.name, scene.frames_without_depth, scene.distortion, scene.facts._asdict(), matrix]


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
