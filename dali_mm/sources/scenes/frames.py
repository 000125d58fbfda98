"""A scene's folder, opened: its usable frames and their cameras."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob, DepthCoding, DepthRef, ImageRef
from dali_mm.core.sample import Frame
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Floats, Size, as_pose
from dali_mm.media.header import probe
from dali_mm.sources.scenes.layout import Listing

_SIZE_VOTES = 3
_SIZE_TRIES = 32


@dataclass(frozen=True, slots=True)
class FolderFrames:
    """The frames of ``listing`` at the indexes ``kept``."""

    name: str
    folder: Path
    listing: Listing
    kept: NDArray[np.intp]
    colour_camera: Camera
    depth_camera: Camera
    coding: DepthCoding

    @property
    def poses(self) -> Floats:
        return self.listing.poses[self.kept].astype(np.float64)

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, place: int) -> Frame:
        index = self.kept[place]
        return Frame(
            name=f"{self.name}/{self.listing.numbers[index]}",
            colour=ImageRef(_blob(self.folder, self.listing.colours[index]), self.colour_camera.size),
            depth=DepthRef(
                _blob(self.folder, self.listing.depths[index]), self.depth_camera.size, self.coding
            ),
            camera=self.depth_camera,
            colour_camera=self.colour_camera,
            depth_camera=self.depth_camera,
            pose=as_pose(self.listing.poses[index]),
        )


def usual_size(folder: Path, names: NDArray[np.bytes_]) -> Size:
    """The size of a scene's images, by a vote, so that one odd or damaged file does not decide it."""
    votes: Counter[Size] = Counter()
    errors = []
    for index in np.unique(np.linspace(0, len(names) - 1, _SIZE_TRIES).astype(int)).tolist():
        try:
            votes[probe(_blob(folder, names[index])).size] += 1
        except DataError as error:
            errors.append(error)
        if votes and max(votes.values()) == _SIZE_VOTES:
            break
    if not votes:
        raise errors[0]
    return votes.most_common(1)[0][0]


def _blob(folder: Path, name: bytes) -> Blob:
    return Blob(os.path.join(folder, os.fsdecode(name)))
